//! Where a model's vision encoder is, and its header.

use std::path::{Path, PathBuf};

use super::import;
use crate::store::{Error, Header, gguf};

/// Reads an mmproj GGUF, or the encoder in a Hugging Face folder, under an mmproj's names without their `v.`.
pub(super) fn open(path: &Path) -> Result<Header, Error> {
    let mut header = if path.is_dir() { import::read_encoder(path)? } else { gguf::read(path)? };
    if header.metadata.get::<usize>("clip.vision.embedding_length")?.is_none() {
        let problem = "holds no vision encoder; --mmproj takes an mmproj GGUF or a Hugging Face folder";
        return Err(Error::Unsupported(format!("{} {problem}", path.display())));
    }
    let renamed = |name: String| name.trim_start_matches("v.").replace("embd.weight.1", "embd.1.weight");
    header.tensors = header.tensors.into_iter().map(|(name, tensor)| (renamed(name), tensor)).collect();
    Ok(header)
}

/// The model's own folder if that has an encoder, or else an mmproj beside its file that gives `hidden` values a token.
pub fn find_encoder(model: &Path, hidden: usize) -> Option<PathBuf> {
    if model.is_dir() {
        return import::has_encoder(model).then(|| model.into());
    }
    let folder = model.parent()?;
    let name = model.file_name()?.to_string_lossy();
    // Repositories keep a split model in a folder of its own, and the encoder above it.
    let above = if name.contains("-00001-of-") { folder.parent() } else { None };
    [folder].into_iter().chain(above).find_map(|folder| {
        let files = std::fs::read_dir(folder).ok()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let fits = |path: &PathBuf| {
            let width = gguf::read(path).and_then(|header| header.metadata.get("clip.vision.projection_dim"));
            // A file that cannot be read is chosen, so that the user hears what is wrong with it.
            width.map_or(true, |width| width == Some(hidden))
        };
        mmproj_files(files, &name).into_iter().map(|file| folder.join(file)).find(fits)
    })
}

/// The mmproj files among these. Those named most like the model come first, and among them the 16-bit ones.
pub fn mmproj_files(files: impl IntoIterator<Item = String>, model: &str) -> Vec<String> {
    let words = |name: &str| Vec::from_iter(name.to_lowercase().split(['-', '.', '_', '/']).map(String::from));
    let is_mmproj = |file: &String| file.ends_with(".gguf") && file.to_lowercase().contains("mmproj");
    let mut files = Vec::from_iter(files.into_iter().filter(is_mmproj));
    let model = words(model);
    files.sort_by_cached_key(|file| {
        let words = words(file);
        let shared = words.iter().filter(|word| model.contains(word)).count();
        (std::cmp::Reverse(shared), !words.iter().any(|word| word.ends_with("f16")), file.clone())
    });
    files
}

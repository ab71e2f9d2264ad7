//! An MTP layer from a file of its own, for models that were published without theirs.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use super::{Family, Model, import};
use crate::protocol::engine::{EngineConfig, Speculation};
use crate::store::{Error, Header};

const MARKER: &str = ".nextn.eh_proj.weight";

/// Where a model's MTP layer is.
#[derive(Debug, Clone, PartialEq)]
pub enum MtpSource {
    /// Its family has none.
    Nowhere,
    Own,
    File(PathBuf),
    /// With what the user should hear: the model could be faster, and how.
    Lacking(String),
}

/// Looks in the model, and else for a file beside it that fits.
pub fn find_mtp(model: &Header, path: &Path) -> MtpSource {
    if !Family::of(model).is_ok_and(|family| family.mtp_head.is_some()) {
        return MtpSource::Nowhere;
    }
    if mtp_layer(model).is_some() {
        return MtpSource::Own;
    }
    let mut unfit = String::new();
    for file in files_beside(path) {
        let config =
            EngineConfig { speculation: Speculation::Mtp, mtp_file: Some(file.clone()), ..EngineConfig::new(path) };
        match Model::for_engine(model, &config) {
            Ok(_) => return MtpSource::File(file),
            Err(error) => unfit = format!(" ({} does not fit it: {error})", file.display()),
        }
    }
    MtpSource::Lacking(format!(
        "the model lacks the MTP layer that drafts tokens{unfit}; put its mtp-*.gguf beside it or name one \
         with --mtp (Flash-Next's are in the MTP folder of unsloth/Qwen3.8-Flash-Next-GGUF)"
    ))
}

fn files_beside(model: &Path) -> Vec<PathBuf> {
    let name = model.file_name().unwrap_or_default().to_string_lossy();
    let Some(own) = (if model.is_dir() { Some(model) } else { model.parent() }) else { return Vec::new() };
    // Repositories keep a split model in a folder of its own, and the layer in another.
    let above = if name.contains("-00001-of-") { own.parent() } else { None };
    let mut files = Vec::new();
    for folder in [own].into_iter().chain(above) {
        for place in [folder.into(), folder.join("MTP"), folder.join("mtp")] {
            let entries = std::fs::read_dir(&place).into_iter().flatten().flatten();
            let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
            files.extend(mtp_files(names, &name).into_iter().map(|file| place.join(file)));
        }
    }
    files
}

/// As llama.cpp's converter names them. A model that has its own layer often has "MTP" later in its name.
pub(crate) fn is_mtp_file(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    let Some(stem) = name.strip_suffix(".gguf").or(name.strip_suffix(".safetensors")) else { return false };
    stem.split(['-', '_', '.']).next() == Some("mtp")
}

/// The MTP files among these. Those named most like the model come first, and among them the small ones: a draft's
/// rounding never reaches the answer.
pub(crate) fn mtp_files(files: impl IntoIterator<Item = String>, model: &str) -> Vec<String> {
    let words = |name: &str| Vec::from_iter(name.to_lowercase().split(['-', '/']).map(String::from));
    let model = words(model);
    let mut files = Vec::from_iter(files.into_iter().filter(|file| is_mtp_file(file)));
    files.sort_by_cached_key(|file| {
        let words = words(file);
        let has = |start: &str| words.iter().any(|word| word.starts_with(start));
        let shared = words.iter().filter(|word| model.contains(word) && !word.ends_with(".gguf")).count();
        (Reverse(shared), !has("q4"), !has("q8"), !has("shared"), file.clone())
    });
    files
}

/// The number of the layer that drafts tokens, if there is one.
pub fn mtp_layer(header: &Header) -> Option<usize> {
    header.tensors.keys().filter_map(|name| name.strip_prefix("blk.")?.strip_suffix(MARKER)?.parse().ok()).min()
}

/// The same model, with the MTP layer of a GGUF or safetensors file in the place of any that it has.
pub fn with_mtp_from(model: &Header, path: &Path) -> Result<Header, Error> {
    let other = if path.extension().is_some_and(|extension| extension == "safetensors") {
        Header { tensors: import::read_mtp(path, model)?, ..Header::default() }
    } else {
        super::open(path)?
    };
    let Some(their_layer) = mtp_layer(&other) else {
        let path = path.display();
        return Err(Error::Unsupported(format!("--mtp {path} holds no MTP layer (no mtp.* or nextn.* tensors)")));
    };

    let architecture: &str = model.metadata.require("general.architecture")?;
    let blocks_key = format!("{architecture}.block_count");
    let mtp_key = format!("{architecture}.nextn_predict_layers");
    let depth = model.metadata.require::<u32>(&blocks_key)?.saturating_sub(model.metadata.get(&mtp_key)?.unwrap_or(0));
    let mut header = model.clone();
    header.metadata.set(blocks_key, depth.saturating_add(1));
    header.metadata.set(mtp_key, 1u32);

    let theirs = format!("blk.{their_layer}.");
    let ours = format!("blk.{depth}.");
    header.tensors.retain(|name, _| !name.starts_with(&ours));
    for (name, tensor) in other.tensors {
        if let Some(stem) = name.strip_prefix(&theirs) {
            header.tensors.insert(format!("{ours}{stem}"), tensor);
        }
    }
    Ok(header)
}

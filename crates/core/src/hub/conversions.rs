//! Strata's cache of the models that it has quantized. A file is named `LABEL-STAMP-FORMAT.gguf`.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::name::{self, user_cache};
use crate::model::{self, convert, target_format};
use crate::protocol::engine::Quantize;
use crate::store::{Error, Header};

/// Tells apart folders that have the same name. Earlier conversions lack it.
const SOURCE_KEY: &str = "strata.source";
const PRIVATE: u32 = 0o700;
const POLL: Duration = Duration::from_millis(100);

/// The parts of a file's name.
pub(super) struct Name<'a> {
    pub label: &'a str,
    pub format: &'a str,
    /// A draft is not whole.
    pub is_whole: bool,
}

impl<'a> Name<'a> {
    pub fn of(file: &'a Path) -> Option<Self> {
        let (stem, rest) = file.file_name()?.to_str()?.trim_start_matches('.').rsplit_once(".gguf")?;
        let [format, _stamp, label] = stem.rsplitn(3, '-').collect::<Vec<_>>()[..] else { return None };
        Some(Self { label, format, is_whole: rest.is_empty() })
    }
}

pub(super) fn folder() -> Result<PathBuf, name::Error> {
    Ok(user_cache()?.join("strata"))
}

/// The header to run a model from. A conversion that is asked for, and is missing or damaged, is made first.
/// `progress` hears what is being done, how many bytes of it are, and their total.
pub fn open(
    path: &Path,
    quantize: Option<&Quantize>,
    progress: &mut dyn FnMut(&str, u64, u64),
) -> Result<Header, Error> {
    let Some(quantize) = quantize else { return model::open(path) };
    let stage = format!("quantizing to {}", quantize.format);
    let folder = quantize.file.parent().expect("a conversion lies in the cache");
    fs::create_dir_all(folder.parent().unwrap_or(folder)).map_err(Error::io(folder))?;
    DirBuilder::new().recursive(true).mode(PRIVATE).create(folder).map_err(Error::io(folder))?;
    // Only its owner can close a folder, and one who shares it means to.
    let _not_ours = fs::set_permissions(folder, Permissions::from_mode(PRIVATE));
    if let Ok(header) = model::open(&quantize.file) {
        return Ok(header);
    }

    let turn = File::open(folder).map_err(Error::io(folder))?;
    while matches!(turn.try_lock(), Err(TryLockError::WouldBlock)) {
        progress(&stage, 0, 0);
        std::thread::sleep(POLL);
    }
    if let Ok(header) = model::open(&quantize.file) {
        return Ok(header);
    }
    let mut header = model::open(path)?;
    let format = target_format(&quantize.format)?;
    header.metadata.set(SOURCE_KEY, quantize.source.as_str());
    // First, because the disk may not hold two.
    for entry in fs::read_dir(folder).map_err(Error::io(folder))?.flatten() {
        if is_replaced(&entry.path(), quantize) {
            let _already_gone = fs::remove_file(entry.path());
        }
    }
    convert(&header, format, &quantize.file, &mut |done, total| progress(&stage, done, total))?;
    model::open(&quantize.file)
}

/// Whether a file is an outdated conversion of the same source, or what is left of one.
fn is_replaced(file: &Path, quantize: &Quantize) -> bool {
    let (Some(old), Some(new)) = (Name::of(file), Name::of(&quantize.file)) else { return false };
    if (old.label, old.format) != (new.label, new.format) {
        return false;
    }
    let Ok(header) = model::open(file) else { return true };
    match header.metadata.get::<&str>(SOURCE_KEY) {
        Ok(Some(source)) => source == quantize.source || !old.is_whole,
        // A repository's label is its own, but a folder's may be another's too.
        _ => Path::new(&quantize.source).is_relative(),
    }
}

//! The text files of a Hugging Face folder.

use std::io::ErrorKind;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::Error;

pub(super) fn read_text(path: &Path) -> Result<String, Error> {
    std::fs::read_to_string(path).map_err(Error::io(path))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    serde_json::from_str(read_text(path)?.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::Corrupt { path: path.into(), problem: error.to_string() })
}

/// `None` for a file that does not exist.
pub fn optional<T>(read: Result<T, Error>) -> Result<Option<T>, Error> {
    match read {
        Err(Error::Io { source, .. }) if source.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

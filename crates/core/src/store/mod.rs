//! Models on disk: finding, reading and converting them.

mod metadata;

pub use metadata::{Metadata, Value};

/// Why a model cannot be used, in words for the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {source}", path.display())]
    Io { path: std::path::PathBuf, source: std::io::Error },
    #[error("{}: {problem}; download the model again", path.display())]
    Corrupt { path: std::path::PathBuf, problem: String },
    #[error("the model's setting {key} is {found}, but must be {expected}")]
    Setting { key: String, found: String, expected: String },
    #[error("{0}")]
    Unsupported(String),
}

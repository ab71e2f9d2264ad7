//! The file formats of models and of cached prompts.

mod derived;
mod direct;
pub mod gguf;
mod header;
mod json;
mod metadata;
pub mod prompts;
mod raw;
pub(crate) mod safetensors;
mod source;
mod tensor;
pub(crate) mod vocab;

use std::path::{Path, PathBuf};

pub(crate) use direct::FileRange;
pub use header::Header;
pub(crate) use header::tensor_name;
pub(crate) use json::{optional, read_json};
pub(crate) use metadata::Setting;
pub use metadata::{Metadata, Value};
pub(crate) use raw::{Raw, RawType};
pub(crate) use safetensors::Checkpoint;
pub(crate) use source::{Sources, identity};
use strata_kernels::Format;
pub(crate) use tensor::Edit;
pub use tensor::Tensor;

/// Why a model cannot be used, in words for the user.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: std::io::Error },
    #[error("{}: {problem}; download the model again", path.display())]
    Corrupt { path: PathBuf, problem: String },
    #[error("{} was changed while it was in use; to replace a model, move the new file over the old one", .0.display())]
    Changed(PathBuf),
    #[error("the model's setting {key} is {found}, but must be {expected}")]
    Setting { key: String, found: String, expected: String },
    #[error("the model has no tensor {0}; its files are incomplete")]
    MissingTensor(String),
    #[error("tensor {name} has the shape {found:?}, but the model's settings ask for {expected:?}")]
    Shape { name: String, found: Vec<usize>, expected: Vec<usize> },
    #[error("{0}")]
    Unsupported(String),
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |source| Self::Io { path: path.into(), source }
    }

    pub(crate) fn weight_type(tensor: &str, found: String) -> Self {
        let known = Format::ALL.iter().map(|format| format.name()).collect::<Vec<_>>().join(", ");
        Self::Unsupported(format!("tensor {tensor} has the unsupported weight type {found}; Strata reads {known}"))
    }

    pub(crate) fn unapplied(key: &str, value: &dyn std::fmt::Display, advice: &str) -> Self {
        let value: String = value.to_string().chars().take(80).collect();
        let problem = "which may change its answers, and which Strata cannot apply";
        Self::Unsupported(format!("the model's setting {key} is {value}, {problem}; {advice}"))
    }

    pub(crate) fn unknown_tensor(name: &str) -> Self {
        Self::Unsupported(format!("the model has a tensor {name}, so it is a variant that Strata does not support"))
    }
}

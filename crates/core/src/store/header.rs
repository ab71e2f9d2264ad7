//! One description of a model, whichever way it is stored.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Error, Metadata, Tensor, checkpoint, gguf};

/// A model's settings and tensors under their GGUF names. Reading one touches no weights.
#[derive(Clone, Default)]
pub struct Header {
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, Tensor>,
    /// A Hugging Face folder keeps its tokenizer in files of its own.
    pub folder: Option<PathBuf>,
}

impl Header {
    /// Reads a Hugging Face folder, a GGUF file, or the first file of a split GGUF.
    pub fn read(path: &Path) -> Result<Self, Error> {
        if path.is_dir() { checkpoint::read(path) } else { gguf::read(path) }
    }
}

//! One description of a model, whichever way it is stored.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::{Metadata, Tensor};

/// A model's settings and tensors under their GGUF names. Reading one touches no weights.
#[derive(Clone, Default)]
pub struct Header {
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, Tensor>,
    /// A Hugging Face folder keeps its tokenizer in files of its own.
    pub folder: Option<PathBuf>,
}

/// GGUF's name for a tensor. One that is no weight, such as a bias, has its ending in `stem`.
pub(crate) fn tensor_name(layer: Option<usize>, stem: &str) -> String {
    let ending = if ["ssm_a", "ssm_d"].contains(&stem) || stem.ends_with(".bias") || stem.ends_with(".scale") {
        ""
    } else {
        ".weight"
    };
    match layer {
        Some(layer) => format!("blk.{layer}.{stem}{ending}"),
        None => format!("{stem}{ending}"),
    }
}

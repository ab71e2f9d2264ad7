//! Llama, Mistral and Mixtral.

use serde_json::json;

use super::decoder::{DecoderLayer, Mixer};
use super::import::{Config, Names};
use super::{AnyLayer, Family, Import};
use crate::layers::{AttentionOptions, Builder, MoeOptions};
use crate::store::{Error, Tensor};

pub const LLAMA: Family = Family { import_tensors, ..Family::new("llama", "llama", layer) };

pub const MIXTRAL: Family = Family { model_type: "mixtral", import_settings: Import::window, ..LLAMA };

pub const MISTRAL: Family = Family { model_type: "mistral", complete_config, ..MIXTRAL };

pub const MIXTRAL_TENSORS: Names = &[
    ("block_sparse_moe.gate", "ffn_gate_inp"),
    ("block_sparse_moe.experts.w1", "ffn_gate_exps"),
    ("block_sparse_moe.experts.w2", "ffn_down_exps"),
    ("block_sparse_moe.experts.w3", "ffn_up_exps"),
];

fn complete_config(config: &mut Config) -> Result<(), Error> {
    config.defaults(json!({"sliding_window": 4096}));
    Ok(())
}

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let options = AttentionOptions { interleaved_rope: true, slides: true, ..Default::default() };
    let attention = Mixer::attention(builder, options)?;
    DecoderLayer::pre_norm(builder, attention, "ffn_norm", MoeOptions::SWIGLU)
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    import.rename(&[MIXTRAL_TENSORS])?;
    interleave_queries_and_keys(import)
}

/// GGUF reorders the rows of each head, so that rope turns neighbouring elements.
pub fn interleave_queries_and_keys(import: &mut Import) -> Result<(), Error> {
    for stem in ["attn_q", "attn_k"] {
        import.arrange(stem, |config, tensor| Ok(interleave(&tensor, config.head_dim()?)))?;
    }
    Ok(())
}

fn interleave(tensor: &Tensor, dim: usize) -> Option<Tensor> {
    if dim % 2 == 1 || tensor.rows().checked_rem(dim) != Some(0) {
        return None;
    }
    let source = |row: usize| row / dim * dim + row % dim / 2 + row % 2 * (dim / 2);
    Some(tensor.select((0..tensor.rows()).map(|row| source(row)..source(row) + 1)))
}

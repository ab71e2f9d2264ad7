//! Llama and Mistral.

use super::decoder::{DecoderLayer, Mixer, output_norm};
use super::{AnyLayer, Family, Import};
use crate::layers::{Attention, AttentionOptions, Builder};
use crate::store::{Error, Tensor};

pub const LLAMA: Family = Family {
    gguf_name: "llama",
    model_type: "llama",
    import_settings: |_| Ok(()),
    import_tensors,
    layer,
    head: output_norm,
    mtp_head: None,
};

pub const MISTRAL: Family = Family { model_type: "mistral", import_settings: import_window, ..LLAMA };

/// What transformers takes if the config does not even say null.
const MISTRAL_WINDOW: u32 = 4096;

fn import_window(import: &mut Import) -> Result<(), Error> {
    if !import.config.has("sliding_window") {
        import.config.set("sliding_window", MISTRAL_WINDOW);
    }
    Ok(())
}

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let attention = Attention::new(builder, AttentionOptions { interleaved_rope: true, ..Default::default() })?;
    DecoderLayer::pre_norm(builder, Mixer::Attention(attention), "ffn_norm")
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    import.rename(&[])?;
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

//! Qwen3: Llama with normed queries and keys.

use super::decoder::{DecoderLayer, Mixer, output_norm};
use super::{AnyLayer, Family, Import};
use crate::layers::{Attention, AttentionOptions, Builder};
use crate::store::Error;

pub const DENSE: Family = Family {
    gguf_name: "qwen3",
    model_type: "qwen3",
    import_settings: |_| Ok(()),
    import_tensors: |import| import.rename(&[]),
    layer,
    head: output_norm,
    mtp_head: None,
};

pub const MOE: Family = Family { gguf_name: "qwen3moe", model_type: "qwen3_moe", import_settings, ..DENSE };

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let attention = Attention::new(builder, AttentionOptions { qk_norm: true, ..Default::default() })?;
    DecoderLayer::pre_norm(builder, Mixer::Attention(attention), "ffn_norm")
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    // transformers' default for this family is not GGUF's.
    let normalize = import.config.get("norm_topk_prob")?.unwrap_or(false);
    import.set("expert_weights_norm", normalize);
    Ok(())
}

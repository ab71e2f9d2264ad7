//! Qwen3: Llama with normed queries and keys.

use super::decoder::{DecoderLayer, Mixer};
use super::{AnyLayer, Family, Import};
use crate::layers::{AttentionOptions, Builder, MoeOptions, QkNorm};
use crate::store::Error;

pub const DENSE: Family = Family::new("qwen3", "qwen3", layer);

pub const MOE: Family = Family { gguf_name: "qwen3moe", model_type: "qwen3_moe", import_settings, ..DENSE };

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let attention =
        Mixer::attention(builder, AttentionOptions { qk_norm: Some(QkNorm::EachHead), ..Default::default() })?;
    DecoderLayer::pre_norm(builder, attention, "ffn_norm", MoeOptions::SWIGLU)
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    // transformers' default for this family is not GGUF's.
    let normalize = import.config.get("norm_topk_prob")?.unwrap_or(false);
    import.set("expert_weights_norm", normalize);
    Ok(())
}

//! Qwen3: Llama with normed queries and keys.

use super::{Architecture, Layer, Mixer, final_norm};
use crate::layers::{Attention, AttentionOptions, Wiring};
use crate::store::Error;

pub const DENSE: Architecture =
    Architecture { name: "qwen3", model_type: "qwen3", adjacent_rope: false, layer, head: final_norm, mtp_head: None };
pub const MOE: Architecture = Architecture { name: "qwen3moe", model_type: "qwen3_moe", ..DENSE };

fn layer(w: &mut Wiring) -> Result<Layer, Error> {
    let attention = Attention::new(w, AttentionOptions { head_norms: true, ..Default::default() })?;
    Layer::plain(w, Mixer::Attention(attention), "ffn_norm")
}

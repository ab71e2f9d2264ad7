//! Llama, and Granite's mixture of experts, which differs only in its settings.

use super::{Architecture, Layer, Mixer, final_norm};
use crate::layers::{Attention, AttentionOptions, Wiring};
use crate::store::Error;

pub const LLAMA: Architecture =
    Architecture { name: "llama", model_type: "llama", adjacent_rope: true, layer, head: final_norm, mtp_head: None };
pub const GRANITE_MOE: Architecture = Architecture { name: "granitemoe", model_type: "granitemoe", ..LLAMA };

fn layer(w: &mut Wiring) -> Result<Layer, Error> {
    let attention = Attention::new(w, AttentionOptions { adjacent_rope: LLAMA.adjacent_rope, ..Default::default() })?;
    Layer::plain(w, Mixer::Attention(attention), "ffn_norm")
}

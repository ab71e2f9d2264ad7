//! Qwen3.5 and Qwen3.6: mostly DeltaNet, with gated attention in every few layers.

use strata_kernels::Activation;

use super::{Architecture, Layer, Mixer, final_norm};
use crate::layers::{Attention, AttentionOptions, DeltaNet, Residual, Wiring};
use crate::store::Error;

pub const MOE: Architecture = Architecture {
    name: "qwen35moe",
    model_type: "qwen3_5_moe",
    adjacent_rope: false,
    layer,
    head: final_norm,
    mtp_head: Some(|w| Residual::plain(w, "nextn.shared_head_norm")),
};

fn layer(w: &mut Wiring) -> Result<Layer, Error> {
    let mixer = if DeltaNet::is_next(w)? {
        Mixer::DeltaNet(DeltaNet::new(w, Activation::Silu)?)
    } else {
        Mixer::Attention(Attention::new(w, AttentionOptions { head_norms: true, gated: true, ..Default::default() })?)
    };
    Layer::plain(w, mixer, "post_attention_norm")
}

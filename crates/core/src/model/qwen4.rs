//! Qwen3.8-Flash-Next: Qwen3.5 with several residual streams, sparse attention and an n-gram table.

use strata_kernels::Activation;

use super::{Architecture, Layer, Mixer};
use crate::layers::{Attention, AttentionOptions, DeltaNet, FeedForward, NGrams, Residual, Wiring};
use crate::store::Error;

pub const EXP: Architecture = Architecture {
    name: "qwen4exp",
    model_type: "qwen4_exp",
    adjacent_rope: false,
    layer,
    head: |w| Residual::streams(w, "output_hc"),
    mtp_head: Some(|w| Residual::streams(w, "nextn.hc_head")),
};

fn layer(w: &mut Wiring) -> Result<Layer, Error> {
    let mixer = if DeltaNet::is_next(w)? {
        Mixer::DeltaNet(DeltaNet::new(w, Activation::Sigmoid)?)
    } else {
        let options = AttentionOptions { adjacent_rope: false, head_norms: true, gated: true, sparse: true };
        Mixer::Attention(Attention::new(w, options)?)
    };
    Ok(Layer {
        ngrams: NGrams::new(w)?,
        mixer: (Residual::streams(w, "hc_attn")?, mixer),
        feed_forward: (Residual::streams(w, "hc_ffn")?, FeedForward::new(w)?),
    })
}

//! The usual layer: something that lets a token see those before it, then a feed-forward block.

use strata_kernels::Device;

use super::{AnyLayer, Layer};
use crate::layers::{Attention, Builder, DeltaNet, ForwardContext, Mlp, Moe, NGrams, Residual};
use crate::store::Error;

pub struct DecoderLayer {
    pub ngrams: Option<NGrams>,
    pub mixer_residual: Residual,
    pub mixer: Mixer,
    pub ffn_residual: Residual,
    pub ffn: FeedForward,
}

pub enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

pub enum FeedForward {
    Dense(Mlp),
    Moe(Moe),
}

impl DecoderLayer {
    /// With a norm before each of its two blocks.
    pub fn pre_norm(builder: &mut Builder, mixer: Mixer, ffn_norm: &str) -> Result<Box<dyn AnyLayer>, Error> {
        Ok(Box::new(Self {
            ngrams: None,
            mixer_residual: Residual::pre_norm(builder, "attn_norm")?,
            mixer,
            ffn_residual: Residual::pre_norm(builder, ffn_norm)?,
            ffn: FeedForward::new(builder)?,
        }))
    }
}

impl<D: Device> Layer<D> for DecoderLayer {
    fn forward(&self, cx: &ForwardContext<D>, x: &mut D::Buffer) {
        if let Some(ngrams) = &self.ngrams {
            ngrams.forward(cx, x);
        }
        self.mixer_residual.apply(cx, x, |normed| match &self.mixer {
            Mixer::Attention(attention) => attention.forward(cx, normed),
            Mixer::DeltaNet(deltanet) => deltanet.forward(cx, normed),
        });
        self.ffn_residual.apply(cx, x, |normed| match &self.ffn {
            FeedForward::Dense(mlp) => mlp.forward(cx, normed),
            FeedForward::Moe(moe) => moe.forward(cx, normed),
        });
    }
}

impl FeedForward {
    /// Experts if the model has them, unless this one layer is dense.
    pub fn new(builder: &mut Builder) -> Result<Self, Error> {
        if builder.get("expert_count")?.unwrap_or(0usize) > 0 && builder.find("ffn_gate").is_none() {
            return Ok(Self::Moe(Moe::new(builder)?));
        }
        let width = builder.size("feed_forward_length")?;
        Ok(Self::Dense(Mlp::new(builder, "", width)?))
    }
}

/// The usual head.
pub fn output_norm(builder: &mut Builder) -> Result<Residual, Error> {
    Residual::pre_norm(builder, "output_norm")
}

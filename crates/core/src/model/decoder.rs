//! The usual layer: something that lets a token see those before it, then a feed-forward block.

use strata_kernels::Device;

use super::{AnyLayer, Layer, Scales};
use crate::layers::{
    Attention, AttentionOptions, Builder, CompressedAttention, DeltaNet, ForwardContext, Kda, Mamba, Mla, Mlp, Moe,
    MoeOptions, NGrams, Residual,
};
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
    Mla(Mla),
    Compressed(CompressedAttention),
    DeltaNet(DeltaNet),
    Kda(Kda),
    Mamba(Mamba),
}

pub enum FeedForward {
    Dense(Mlp),
    Moe(Moe),
}

impl DecoderLayer {
    /// With a norm before each of its two blocks.
    pub fn pre_norm(
        builder: &mut Builder,
        mixer: Mixer,
        ffn_norm: &str,
        ffn: MoeOptions,
    ) -> Result<Box<dyn AnyLayer>, Error> {
        Ok(Box::new(Self {
            ngrams: None,
            mixer_residual: Residual::pre_norm(builder, "attn_norm")?,
            mixer,
            ffn_residual: Residual::pre_norm(builder, ffn_norm)?,
            ffn: FeedForward::new(builder, ffn)?,
        }))
    }
}

impl<D: Device> Layer<D> for DecoderLayer {
    fn forward(&self, cx: &ForwardContext<D>, x: &mut D::Buffer) {
        if let Some(ngrams) = &self.ngrams {
            ngrams.forward(cx, x);
        }
        self.mixer_residual.apply(cx, x, |normed| self.mixer.forward(cx, normed));
        self.ffn_residual.apply(cx, x, |normed| self.ffn.forward(cx, normed));
    }
}

impl Mixer {
    pub fn attention(builder: &mut Builder, options: AttentionOptions) -> Result<Self, Error> {
        Attention::new(builder, options).map(Self::Attention)
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        match self {
            Self::Attention(attention) => attention.forward(cx, x),
            Self::Mla(attention) => attention.forward(cx, x),
            Self::Compressed(attention) => attention.forward(cx, x),
            Self::DeltaNet(deltanet) => deltanet.forward(cx, x),
            Self::Kda(kda) => kda.forward(cx, x),
            Self::Mamba(mamba) => mamba.forward(cx, x),
        }
    }
}

impl FeedForward {
    /// Experts if the model has them, unless this one layer is dense.
    pub fn new(builder: &mut Builder, options: MoeOptions) -> Result<Self, Error> {
        let is_dense = builder.layer < builder.get("leading_dense_block_count")? || builder.find("ffn_gate").is_some();
        if builder.get("expert_count")?.unwrap_or(0usize) > 0 && !is_dense {
            return Ok(Self::Moe(Moe::new(builder, options)?));
        }
        let width = builder.size("feed_forward_length")?;
        Ok(Self::Dense(Mlp::new(builder, "", width, options.dense_activation)?))
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        match self {
            Self::Dense(mlp) => mlp.forward(cx, x),
            Self::Moe(moe) => moe.forward(cx, x),
        }
    }
}

/// Whether the current layer has a sliding window. Unless the model says otherwise, all but the last of each `period` do.
pub fn slides(builder: &Builder, period: usize) -> Result<bool, Error> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    if let Ok(Some(slides)) = builder.of_layer(PATTERN) {
        return Ok(slides);
    }
    Ok(!(builder.layer.unwrap_or(0) + 1).is_multiple_of(builder.size_or(PATTERN, period)?))
}

/// The usual head.
pub fn output_norm(builder: &mut Builder) -> Result<Residual, Error> {
    Residual::pre_norm(builder, "output_norm")
}

pub fn scales(builder: &Builder) -> Result<Scales, Error> {
    let embedding = builder.get("embedding_scale")?.unwrap_or(1.0);
    Ok(Scales { embedding, logit_divisor: builder.get("logit_scale")?.unwrap_or(1.0), logit_cap: None })
}

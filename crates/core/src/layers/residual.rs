//! How a block reads the residual stream and adds to it.

use strata_kernels::check::Operation;
use strata_kernels::{Device, Function, MIXED_STREAMS};

use super::streams::StreamWeights;
use super::{Builder, ForwardContext, MatrixId, RmsNorm};
use crate::store::Error;

pub enum Residual {
    /// `x += factor * block(rms_norm(x))`
    PreNorm { norm: RmsNorm, factor: f32 },
    /// `x += after(block(norm(x)))`
    Sandwich { norm: RmsNorm, after: RmsNorm },
    /// Streams that are summed by weights for the block, and mixed after it. A head without weights takes their mean.
    Mixed { weights: Option<StreamWeights>, norm: RmsNorm },
    /// Several streams, read through low-rank gates. A head only reads, so it has no `inject`.
    HyperConnection { norm: RmsNorm, down: MatrixId, up: MatrixId, inject: Option<MatrixId>, streams: usize },
}

impl Residual {
    pub fn pre_norm(builder: &mut Builder, norm: &str) -> Result<Self, Error> {
        let norm = builder.rms_norm(norm, builder.hidden, 1)?;
        Ok(Self::PreNorm { norm, factor: builder.get("residual_scale")?.unwrap_or(1.0) })
    }

    pub fn sandwich(builder: &mut Builder, norm: &str, after: &str) -> Result<Self, Error> {
        let norm = builder.rms_norm(norm, builder.hidden, 1)?;
        Ok(Self::Sandwich { norm, after: builder.rms_norm(after, builder.hidden, 1)? })
    }

    pub fn mixed(builder: &mut Builder, weights: Option<StreamWeights>, norm: &str) -> Result<Self, Error> {
        Ok(Self::Mixed { weights, norm: builder.rms_norm(norm, builder.hidden, 1)? })
    }

    /// For a layer's block. `prefix` starts the names of its tensors.
    pub fn hyper_connection(builder: &mut Builder, prefix: &str) -> Result<Self, Error> {
        Self::streams(builder, prefix, true)
    }

    pub fn hyper_connection_head(builder: &mut Builder, prefix: &str) -> Result<Self, Error> {
        Self::streams(builder, prefix, false)
    }

    fn streams(builder: &mut Builder, prefix: &str, injects: bool) -> Result<Self, Error> {
        let streams = builder.size("hyper_connection.count")?;
        let rank = builder.size("hyper_connection.low_rank")?;
        let width = streams * builder.hidden;
        let name = |part: &str| format!("{prefix}_{part}");
        let mut inject = None;
        let down;
        if injects {
            let parts = [(&*name("down"), rank), (&*name("inject"), streams)];
            let [first, second] = builder.matrices(&name("down_inject"), parts, width)?;
            down = first;
            inject = Some(second);
        } else {
            down = builder.matrix(&name("down"), rank, width)?;
        }
        builder.uses(Operation::HyperConnection { width: builder.hidden });
        builder.scratch(5 * width / 2 + rank + streams);
        let norm = builder.rms_norm(&name("norm"), builder.hidden, streams)?;
        let up = builder.matrix(&name("up"), width, rank)?;
        Ok(Self::HyperConnection { norm, down, up, inject, streams })
    }

    pub fn stream_count(&self) -> usize {
        match self {
            Self::PreNorm { .. } | Self::Sandwich { .. } => 1,
            Self::Mixed { .. } => MIXED_STREAMS,
            Self::HyperConnection { streams, .. } => *streams,
        }
    }

    /// The block's input, and the gates for its output.
    pub fn read<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> (D::Buffer, Option<D::Buffer>) {
        match *self {
            Self::PreNorm { norm, .. } | Self::Sandwich { norm, .. } => (cx.rms_norm(norm, x), None),
            Self::Mixed { weights, norm } => {
                let weights = match weights {
                    Some(weights) => weights.forward(cx, x),
                    None => cx.device.input(MIXED_STREAMS, &|_, weights| weights.fill((MIXED_STREAMS as f32).recip())),
                };
                (cx.rms_norm(norm, &cx.device.read_streams(x, &weights)), Some(weights))
            }
            Self::HyperConnection { norm, down, up, inject, streams } => {
                let [normed, mut low] = cx.normed_linear(down, norm, x);
                cx.device.apply(&mut low, Function::Silu((streams as f32).recip()));
                let input = cx.device.mix_streams(&normed, &cx.linear(up, &low), streams);
                (input, inject.map(|inject| cx.linear(inject, &normed)))
            }
        }
    }

    /// What a head hands on to an MTP layer: a single stream after its norm, or several as they are.
    pub fn hidden_state<D: Device>(&self, cx: &ForwardContext<D>, x: D::Buffer) -> D::Buffer {
        match *self {
            Self::PreNorm { norm, .. } | Self::Sandwich { norm, .. } => cx.rms_norm(norm, &x),
            Self::Mixed { .. } | Self::HyperConnection { .. } => x,
        }
    }

    pub fn apply<D: Device>(
        &self,
        cx: &ForwardContext<D>,
        x: &mut D::Buffer,
        block: impl FnOnce(&D::Buffer) -> D::Buffer,
    ) {
        let (input, gates) = self.read(cx, x);
        let output = block(&input);
        match self {
            Self::PreNorm { factor, .. } => cx.device.add(x, &output, *factor),
            Self::Sandwich { after, .. } => cx.device.add(x, &cx.rms_norm(*after, &output), 1.0),
            Self::Mixed { .. } => cx.device.write_streams(x, &output, &gates.expect("a layer's streams have weights")),
            Self::HyperConnection { .. } => cx.device.inject(x, &output, &gates.expect("a layer's streams have gates")),
        }
    }
}

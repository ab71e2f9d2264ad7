//! A short causal convolution of each channel, whose latest inputs are part of the recurrent state.

use strata_kernels::check::Operation;
use strata_kernels::{CacheId, CacheSpec, Convolution, Device};

use super::{Builder, ForwardContext, VectorId};

pub struct CausalConv1d {
    weights: VectorId,
    state: CacheId,
    convolution: Convolution,
}

impl CausalConv1d {
    pub fn new(builder: &mut Builder, weights: VectorId, channels: usize, convolution: Convolution) -> Self {
        builder.uses(Operation::Convolution(convolution));
        builder.manifest.journal_floats += channels;
        let state = builder.cache(CacheSpec::State { floats: convolution.history().saturating_mul(channels) });
        Self { weights, state, convolution }
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        cx.device.causal_conv1d(self.state, x, cx.vector(self.weights), self.convolution)
    }
}

//! Weighs four residual streams anew for each token, as DeepSeek-V4 does.

use strata_kernels::check::Operation;
use strata_kernels::{Device, MIXED_STREAMS, STREAM_WEIGHTS, Sinkhorn};

use super::{Builder, ForwardContext, MatrixId, RmsNorm, VectorId};
use crate::store::Error;

#[derive(Clone, Copy)]
pub struct StreamWeights {
    norm: RmsNorm,
    logits: MatrixId,
    scales_bases: [VectorId; 2],
    sinkhorn: Sinkhorn,
}

impl StreamWeights {
    /// `prefix` starts the names of its tensors. A head only reads the streams.
    pub fn new(builder: &mut Builder, prefix: &str, is_head: bool) -> Result<Self, Error> {
        builder.size_where("hyper_connection.count", "4 for Strata to run it", |count| count == MIXED_STREAMS)?;
        let rounds =
            builder.size_where("hyper_connection.sinkhorn_iterations", "at most 1000", |rounds| rounds <= 1000)?;
        let sinkhorn = Sinkhorn { rounds, epsilon: builder.require("hyper_connection.epsilon")? };
        let width = MIXED_STREAMS * builder.hidden;
        let [kinds, weights] = if is_head { [1, MIXED_STREAMS] } else { [3, STREAM_WEIGHTS] };
        builder.uses(Operation::MixedStreams { width: builder.hidden, sinkhorn });
        builder.scratch(5 * width / 2);
        let scales = builder.vector(&format!("{prefix}_scale"), &[kinds])?;
        Ok(Self {
            norm: builder.unweighted_norm(width)?,
            logits: builder.matrix(&format!("{prefix}_fn"), weights, width)?,
            scales_bases: [scales, builder.vector(&format!("{prefix}_base"), &[weights])?],
            sinkhorn,
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let [_, mut weights] = cx.normed_linear(self.logits, self.norm, x);
        cx.device.weigh_streams(&mut weights, self.scales_bases.map(|vector| cx.vector(vector)), self.sinkhorn);
        weights
    }
}

//! Pools each block of tokens into one key.

use strata_kernels::check::Operation;
use strata_kernels::{CacheId, CacheSpec, Device, INDEX_BLOCK, Pooling, Rope};

use super::rope::RopeId;
use super::{Builder, ForwardContext, MatrixId, RmsNorm, RopeSpec, VectorId};
use crate::store::Error;

pub struct Pool {
    gates: MatrixId,
    bias: VectorId,
    state: CacheId,
    pooling: Pooling,
}

impl Pool {
    /// `prefix` starts the names of its tensors.
    pub fn new(builder: &mut Builder, prefix: &str, pooling: Pooling) -> Result<Self, Error> {
        let channels = pooling.channels();
        builder.uses(Operation::Pooling(pooling));
        builder.manifest.journal_floats += 2 * channels;
        Ok(Self {
            gates: builder.matrix(&format!("{prefix}_gate"), channels, builder.hidden)?,
            bias: builder.flat_vector(&format!("{prefix}_ape"), &[pooling.ratio, channels])?,
            state: builder.cache(CacheSpec::State { floats: pooling.state_floats() }),
            pooling,
        })
    }

    /// The values and the result included.
    pub fn scratch_floats(&self) -> usize {
        4 * self.pooling.channels() + 2 * self.pooling.dim
    }

    /// The gates come from `x`. A block's key is in the row of its last token.
    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, values: &D::Buffer, x: &D::Buffer) -> D::Buffer {
        let both = cx.device.concat(&[values, &cx.linear(self.gates, x)], 1);
        cx.device.pool_blocks(self.state, &both, cx.vector(self.bias), self.pooling)
    }
}

/// DeepSeek-V4's: the pooled key is normed, and its end is turned by the position of the block's first token.
pub struct Compressor {
    pub pool: Pool,
    pub rope: Rope,
    values: MatrixId,
    norm: RmsNorm,
    angles: RopeId,
}

impl Compressor {
    pub fn new(builder: &mut Builder, prefix: &str, ratio: usize, dim: usize, rope: &RopeSpec) -> Result<Self, Error> {
        RopeSpec::check_dim(builder, rope.dim, dim)?;
        let pooling = Pooling { ratio, dim, overlaps: ratio == INDEX_BLOCK };
        Ok(Self {
            pool: Pool::new(builder, prefix, pooling)?,
            rope: rope.at_end_of(dim),
            values: builder.matrix(&format!("{prefix}_kv"), pooling.channels(), builder.hidden)?,
            norm: builder.rms_norm(&format!("{prefix}_norm"), dim, 1)?,
            angles: builder.rope(RopeSpec { block: ratio, ..rope.clone() }),
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let mut keys = cx.rms_norm(self.norm, &self.pool.forward(cx, &cx.linear(self.values, x), x));
        cx.rope(self.angles, &mut keys, self.rope);
        keys
    }
}

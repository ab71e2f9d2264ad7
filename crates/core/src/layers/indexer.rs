//! Chooses the blocks of keys that a sparse attention layer reads.

use strata_kernels::check::Sparse;
use strata_kernels::{CacheId, CacheSpec, Convolution, Device, INDEX_BLOCK, Rope};

use super::conv1d::CausalConv1d;
use super::rope::RopeId;
use super::{Builder, ForwardContext, MatrixId, RmsNorm, RopeSpec};
use crate::store::{Error, Tensor};

pub struct Indexer {
    pub sparse: Sparse,
    cache: CacheId,
    query: MatrixId,
    key: MatrixId,
    query_norm: RmsNorm,
    key_norm: RmsNorm,
    /// A block's key is the mean of its tokens' keys: a moving average, read at the block's last token.
    average: CausalConv1d,
    heads: usize,
    query_angles: RopeId,
    key_angles: RopeId,
}

impl Indexer {
    pub fn new(builder: &mut Builder, rope: &RopeSpec) -> Result<Self, Error> {
        // Some published files say 0 by mistake.
        let ratio = builder.of_layer("attention.compress_ratios")?.filter(|&ratio| ratio != 0).unwrap_or(INDEX_BLOCK);
        if ratio != INDEX_BLOCK {
            return Err(builder.invalid("attention.compress_ratios", ratio, "4 for Strata to run it"));
        }
        let heads = builder.size("attention.indexer.head_count")?;
        let dim = builder.size_where("attention.indexer.key_length", "a multiple of 16", |dim| dim % 16 == 0)?;
        RopeSpec::check_dim(builder, rope.dim, dim)?;
        let top_k = builder.size_where("attention.indexer.top_k", "at least 4", |k| k >= INDEX_BLOCK)?;
        builder.manifest.attended_tokens = Some(top_k);
        let weights = builder.add_vector(Tensor::computed(&vec![1.0 / INDEX_BLOCK as f32; INDEX_BLOCK * dim]));
        let convolution = Convolution { kernel: INDEX_BLOCK, dilation: 1, silu: false };
        Ok(Self {
            sparse: Sparse { index_dim: dim, budget_blocks: top_k / INDEX_BLOCK, is_weighted: false },
            cache: builder.cache(CacheSpec::IndexKeys { dim }),
            query: builder.matrix("indexer.q_proj", heads * dim, builder.hidden)?,
            key: builder.matrix("indexer.k_proj", dim, builder.hidden)?,
            query_norm: builder.rms_norm("indexer.q_norm", dim, 1)?,
            key_norm: builder.rms_norm("indexer.k_norm", dim, 1)?,
            average: CausalConv1d::new(builder, weights, dim, convolution),
            heads,
            query_angles: builder.rope(rope.clone()),
            key_angles: builder.rope(RopeSpec { block: INDEX_BLOCK, ..rope.clone() }),
        })
    }

    pub fn scratch_floats(&self) -> usize {
        (2 * self.heads + 3) * self.sparse.index_dim + self.sparse.budget_blocks + 1
    }

    pub fn select<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> Option<D::Selection> {
        let rope = Rope { head_dim: self.sparse.index_dim, offset: 0, interleaved: false };
        let [queries, keys] = cx.linears([self.query, self.key], x);
        let means = self.average.forward(cx, &keys);
        let both = [(&queries, self.query_norm, self.query_angles), (&means, self.key_norm, self.key_angles)];
        let [queries, keys] = cx.norm_rope(both, rope);
        cx.device.select(self.cache, [&queries, &keys], None, self.sparse.budget_blocks)
    }
}

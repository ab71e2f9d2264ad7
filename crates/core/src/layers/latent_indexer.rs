//! Chooses the blocks of latents that a layer reads, from its low-rank queries and with a weight for each head.

use strata_kernels::check::Sparse;
use strata_kernels::{CacheId, CacheSpec, Device, INDEX_BLOCK, Pooling};

use super::compressor::{Compressor, Pool};
use super::rope::RopeId;
use super::{Builder, ForwardContext, MatrixId, RopeSpec, VectorId};
use crate::store::Error;

const PREFIX: &str = "indexer_compressor";

pub struct LatentIndexer {
    pub sparse: Sparse,
    pub scratch_floats: usize,
    cache: CacheId,
    query: MatrixId,
    weights: MatrixId,
    keys: Keys,
}

enum Keys {
    /// With the angles of the queries.
    Compressed(Compressor, RopeId),
    /// Each token's key passes a layer norm before it is pooled.
    Normed { key: MatrixId, weights_bias: [VectorId; 2], epsilon: f32, pool: Pool },
}

impl LatentIndexer {
    /// DeepSeek-V4's, whose `top_k` counts blocks. `rank` is the size of the low-rank queries.
    pub fn compressing(builder: &mut Builder, rank: usize, rope: &RopeSpec) -> Result<Self, Error> {
        let dim = builder.multiple_of("attention.indexer.key_length", 16)?;
        let compressor = Compressor::new(builder, PREFIX, INDEX_BLOCK, dim, rope)?;
        let keys = Keys::Compressed(compressor, builder.rope(rope.clone()));
        let budget_blocks = builder.size("attention.indexer.top_k")?;
        Self::new(builder, rank, keys, Sparse { index_dim: dim, budget_blocks, is_weighted: true })
    }

    /// GLM-5's, whose `top_k` counts tokens.
    pub fn pooling(builder: &mut Builder, rank: usize) -> Result<Self, Error> {
        builder.size_where("attention.indexer.kpool", "4 for Strata to run it", |ratio| ratio == INDEX_BLOCK)?;
        for key in ["attention.indexer.kpool_select_tail", "attention.indexer.types"] {
            if builder.of_layer(key)? == Some(false) {
                return Err(builder.invalid(key, false, "true for Strata to run it"));
            }
        }
        let dim = builder.multiple_of("attention.indexer.key_length", 16)?;
        let keys = Keys::Normed {
            key: builder.matrix("indexer.attn_k", dim, builder.hidden)?,
            weights_bias: [builder.vector("indexer.k_norm", &[dim])?, builder.vector("indexer.k_norm.bias", &[dim])?],
            epsilon: builder.get("attention.layer_norm_epsilon")?.unwrap_or(1e-6),
            pool: Pool::new(builder, PREFIX, Pooling { ratio: INDEX_BLOCK, dim, overlaps: false })?,
        };
        let budget_blocks = builder.multiple_of("attention.indexer.top_k", INDEX_BLOCK)? / INDEX_BLOCK;
        Self::new(builder, rank, keys, Sparse { index_dim: dim, budget_blocks, is_weighted: true })
    }

    fn new(builder: &mut Builder, rank: usize, keys: Keys, sparse: Sparse) -> Result<Self, Error> {
        let heads = builder.size("attention.indexer.head_count")?;
        let dim = sparse.index_dim;
        let (Keys::Compressed(Compressor { pool, .. }, _) | Keys::Normed { pool, .. }) = &keys;
        builder.manifest.attended_tokens = Some(sparse.budget_blocks * INDEX_BLOCK);
        Ok(Self {
            sparse,
            scratch_floats: heads * (dim + 1) + pool.scratch_floats() + sparse.budget_blocks + 1,
            cache: builder.cache(CacheSpec::IndexKeys { dim }),
            query: builder.matrix("indexer.attn_q_b", heads * dim, rank)?,
            weights: builder.matrix("indexer.proj", heads, builder.hidden)?,
            keys,
        })
    }

    pub fn select<D: Device>(
        &self,
        cx: &ForwardContext<D>,
        x: &D::Buffer,
        low_rank: &D::Buffer,
    ) -> Option<D::Selection> {
        let mut queries = cx.linear(self.query, low_rank);
        let weights = cx.linear(self.weights, x);
        let keys = match &self.keys {
            Keys::Compressed(compressor, angles) => {
                let keys = compressor.forward(cx, x);
                cx.rope(*angles, &mut queries, compressor.rope);
                keys
            }
            Keys::Normed { key, weights_bias, epsilon, pool } => {
                let normed = cx.device.layer_norm(&cx.linear(*key, x), weights_bias.map(|it| cx.vector(it)), *epsilon);
                pool.forward(cx, &normed, x)
            }
        };
        cx.device.select(self.cache, [&queries, &keys], Some(&weights), self.sparse.budget_blocks)
    }
}

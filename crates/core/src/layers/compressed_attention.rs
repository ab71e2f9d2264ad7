//! DeepSeek-V4's attention: one head that is both key and value, over a window and a pooled entry for each block.

use strata_kernels::check::{Context, LatentAttention, Operation};
use strata_kernels::{CacheId, CacheSpec, Device, INDEX_BLOCK, Latents, Rope, Softmax};

use super::compressor::Compressor;
use super::latent_indexer::LatentIndexer;
use super::rope::RopeId;
use super::{Builder, ForwardContext, MatrixId, RmsNorm, RopeSpec, VectorId};
use crate::store::Error;

const RATIOS: &str = "attention.compress_ratios";

pub struct CompressedAttention {
    window: CacheId,
    compressed: Option<(Compressor, CacheId)>,
    indexer: Option<LatentIndexer>,
    query_down: MatrixId,
    query_norm: RmsNorm,
    query_up: MatrixId,
    head_norm: RmsNorm,
    latent: MatrixId,
    latent_norm: RmsNorm,
    sinks: VectorId,
    output_down: MatrixId,
    output_up: MatrixId,
    rope: Rope,
    angles: RopeId,
    /// The values were turned too, so the results are turned back.
    inverse_angles: RopeId,
}

impl CompressedAttention {
    pub fn new(builder: &mut Builder) -> Result<Self, Error> {
        builder.size_where("attention.head_count_kv", "1", |heads| heads == 1)?;
        let hidden = builder.hidden;
        let heads = builder.size("attention.head_count")?;
        let dim = builder.multiple_of("attention.key_length", 32)?;
        let rank = builder.size("attention.q_lora_rank")?;
        let tokens = builder.size("attention.sliding_window")?;
        let groups =
            builder.size_where("attention.output_group_count", "a divisor of the heads", |n| heads % n == 0)?;
        let output_rank = groups * builder.multiple_of("attention.output_lora_rank", 16)?;

        let base = RopeSpec::base(builder)?;
        let compress_base = builder.require("attention.compress_rope_freq_base")?;
        let mut rope = RopeSpec::read_with(builder, dim, compress_base, true)?.without_yarn_magnitude();
        let mut ratio = None;
        let mut compressed = None;
        if builder.of_layer(RATIOS)? == Some(0usize) {
            rope = RopeSpec::unscaled(rope.dim, base);
        } else {
            let ratio = *ratio.insert(builder.size_where(RATIOS, "0, 4 or 128", |ratio| ratio == 4 || ratio == 128)?);
            let compressor = Compressor::new(builder, "attn_compressor", ratio, dim, &rope)?;
            compressed = Some((compressor, builder.cache(CacheSpec::Latents { dim, ratio })));
        }
        let indexer =
            (ratio == Some(INDEX_BLOCK)).then(|| LatentIndexer::compressing(builder, rank, &rope)).transpose()?;

        let sparse = indexer.as_ref().map(|indexer| indexer.sparse);
        let context = Context { window: Some(tokens), sparse, has_sinks: true, split: true };
        builder.uses(Operation::LatentAttention(LatentAttention { heads, dim, value_dim: dim, ratio, context }));
        let pool_floats = compressed.as_ref().map_or(0, |(compressor, _)| compressor.pool.scratch_floats());
        let indexer_floats = indexer.as_ref().map_or(0, |indexer| indexer.scratch_floats);
        builder.scratch((2 * heads + 3) * dim + 3 * rank + 2 * output_rank + pool_floats + indexer_floats);
        let output_down = builder.tensor("attn_output_a", &[output_rank, heads * dim / groups])?;
        Ok(Self {
            window: builder.cache(CacheSpec::LatentWindow { dim, tokens }),
            compressed,
            indexer,
            query_down: builder.matrix("attn_q_a", rank, hidden)?,
            query_norm: builder.rms_norm("attn_q_a_norm", rank, 1)?,
            query_up: builder.matrix("attn_q_b", heads * dim, rank)?,
            head_norm: builder.unweighted_norm(dim)?,
            latent: builder.matrix("attn_kv", dim, hidden)?,
            latent_norm: builder.rms_norm("attn_kv_a_norm", dim, 1)?,
            sinks: builder.vector("attn_sinks", &[heads])?,
            output_down: builder.add_grouped(output_down, groups),
            output_up: builder.matrix("attn_output_b", hidden, output_rank)?,
            rope: rope.at_end_of(dim),
            inverse_angles: builder.rope(rope.inverse()),
            angles: builder.rope(rope),
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let [mut low_rank, latents] = cx.linears([self.query_down, self.latent], x);
        low_rank = cx.rms_norm(self.query_norm, &low_rank);
        let selection = self.indexer.as_ref().and_then(|indexer| indexer.select(cx, x, &low_rank));
        let pooled = self.compressed.as_ref().map(|(compressor, cache)| (*cache, compressor.forward(cx, x)));
        let plain = cx.linear(self.query_up, &low_rank);
        let both = [(&plain, self.head_norm, self.angles), (&latents, self.latent_norm, self.angles)];
        let [queries, latents] = cx.norm_rope(both, self.rope);
        drop(plain);

        let dim = self.rope.head_dim;
        let window = Some(Latents { cache: self.window, rows: &latents });
        let paged = pooled.as_ref().map(|(cache, rows)| Latents { cache: *cache, rows });
        let scale = (dim as f32).sqrt().recip();
        let softmax = Softmax { scale, sinks: Some(cx.vector(self.sinks)), selection: selection.as_ref() };
        let mut heads = cx.device.attend_latents(window, paged, &queries, dim, softmax);
        drop(queries);
        cx.rope(self.inverse_angles, &mut heads, self.rope);
        cx.linear(self.output_up, &cx.grouped_linear(self.output_down, &heads))
    }
}

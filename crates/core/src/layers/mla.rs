//! Multi-head latent attention. The cache keeps only each token's latent and rotary key, so the queries are taken into
//! the latents' space, and the results out of it.

use strata_kernels::check::{Context, LatentAttention, Operation};
use strata_kernels::{CacheId, CacheSpec, Device, Latents, Rope, Softmax};

use super::latent_indexer::LatentIndexer;
use super::rope::RopeId;
use super::{Builder, ForwardContext, MatrixId, RmsNorm, RopeSpec};
use crate::store::Error;

pub struct Mla {
    cache: CacheId,
    heads: usize,
    query_down: MatrixId,
    query_norm: RmsNorm,
    /// The part of each head that is not turned.
    query_up: MatrixId,
    latent: MatrixId,
    latent_norm: RmsNorm,
    key_up: MatrixId,
    value_up: MatrixId,
    output: MatrixId,
    rotary: Option<Rotary>,
    indexer: Option<LatentIndexer>,
    scale: f32,
}

struct Rotary {
    query: MatrixId,
    key: MatrixId,
    angles: RopeId,
    rope: Rope,
}

impl Mla {
    pub fn new(builder: &mut Builder, is_sparse: bool) -> Result<Self, Error> {
        builder.ignore(&["attention.head_count_kv", "attention.key_length"]);
        let hidden = builder.hidden;
        let heads = builder.size("attention.head_count")?;
        let query_rank = builder.size("attention.q_lora_rank")?;
        let rank = builder.multiple_of("attention.kv_lora_rank", 32)?;
        let value_dim = builder.multiple_of("attention.value_length_mla", 16)?;
        let turns = builder.require::<usize>("rope.dimension_count")? > 0;
        let turned = if turns { builder.multiple_of("rope.dimension_count", 32)? } else { 0 };
        let key_dim = builder.size_where("attention.key_length_mla", "more than rope turns", |dim| dim > turned)?;
        let plain = key_dim - turned;

        let queries = builder.tensor("attn_q_b", &[heads * key_dim, query_rank])?;
        let of_heads = |start, end| queries.select((0..heads).map(|head| head * key_dim + start..head * key_dim + end));
        let latents = builder.tensor("attn_kv_a_mqa", &[rank + turned, hidden])?;
        let mut scale = (key_dim as f32).sqrt().recip();
        let mut rotary = None;
        if turns {
            let mut rope = RopeSpec::read(builder, turned)?;
            // DeepSeek's YaRN sharpens whole scores, and not only their turned part.
            if let Some(multiplier) = builder.get::<f32>("rope.scaling.yarn_log_multiplier")?.filter(|&it| it != 0.0) {
                scale *= (1.0 + multiplier * rope.yarn_factor.ln()).powi(2);
                rope = rope.without_yarn_magnitude();
            }
            rotary = Some(Rotary {
                query: builder.add_matrix(of_heads(plain, key_dim)),
                key: builder.add_matrix(latents.select(std::iter::once(rank..rank + turned))),
                rope: rope.at_end_of(turned),
                angles: builder.rope(rope),
            });
        }

        let dim = rank + turned;
        let indexer = is_sparse.then(|| LatentIndexer::pooling(builder, query_rank)).transpose()?;
        let context = Context { sparse: indexer.as_ref().map(|it| it.sparse), split: true, ..Context::default() };
        builder.uses(Operation::LatentAttention(LatentAttention {
            heads,
            dim,
            value_dim: rank,
            ratio: Some(1),
            context,
        }));
        let indexer_floats = indexer.as_ref().map_or(0, |indexer| indexer.scratch_floats);
        builder.scratch(heads * (2 * dim + 3 * key_dim.max(value_dim) / 2) + 3 * (query_rank + dim) + indexer_floats);
        let key_up = builder.tensor("attn_k_b", &[heads, rank, plain])?;
        let value_up = builder.tensor("attn_v_b", &[heads, value_dim, rank])?;
        Ok(Self {
            cache: builder.cache(CacheSpec::Latents { dim, ratio: 1 }),
            heads,
            query_down: builder.matrix("attn_q_a", query_rank, hidden)?,
            query_norm: builder.rms_norm("attn_q_a_norm", query_rank, 1)?,
            query_up: builder.add_matrix(of_heads(0, plain)),
            latent: builder.add_matrix(latents.select(std::iter::once(0..rank))),
            latent_norm: builder.rms_norm("attn_kv_a_norm", rank, 1)?,
            key_up: builder.add_grouped(key_up, heads),
            value_up: builder.add_grouped(value_up, heads),
            output: builder.matrix("attn_output", hidden, heads * value_dim)?,
            rotary,
            indexer,
            scale,
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let [mut low_rank, mut latents] = cx.linears([self.query_down, self.latent], x);
        low_rank = cx.rms_norm(self.query_norm, &low_rank);
        latents = cx.rms_norm(self.latent_norm, &latents);
        let selection = self.indexer.as_ref().and_then(|indexer| indexer.select(cx, x, &low_rank));
        let mut queries = cx.grouped_linear(self.key_up, &cx.linear(self.query_up, &low_rank));
        if let Some(rotary) = &self.rotary {
            let mut turned_queries = cx.linear(rotary.query, &low_rank);
            let mut turned_keys = cx.linear(rotary.key, x);
            cx.rope(rotary.angles, &mut turned_queries, rotary.rope);
            cx.rope(rotary.angles, &mut turned_keys, rotary.rope);
            queries = cx.device.concat(&[&queries, &turned_queries], self.heads);
            latents = cx.device.concat(&[&latents, &turned_keys], 1);
        }
        let paged = Some(Latents { cache: self.cache, rows: &latents });
        let softmax = Softmax { selection: selection.as_ref(), ..Softmax::scaled(self.scale) };
        let heads = cx.device.attend_latents(None, paged, &queries, self.latent_norm.size, softmax);
        drop(queries);
        cx.linear(self.output, &cx.grouped_linear(self.value_up, &heads))
    }
}

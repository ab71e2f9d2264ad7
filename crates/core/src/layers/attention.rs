//! Grouped-query attention.

use strata_kernels::check::{self, Operation};
use strata_kernels::{Activation, CacheId, CacheSpec, Device, Rope};

use super::indexer::Indexer;
use super::rope::RopeId;
use super::{Builder, ForwardContext, MatrixId, RmsNorm, RopeSpec};
use crate::store::Error;

#[derive(Clone, Copy, Default)]
pub struct AttentionOptions {
    /// Rope pairs neighbouring elements.
    pub interleaved_rope: bool,
    /// Queries and keys are normed, head by head.
    pub qk_norm: bool,
    /// `attn_q` also yields a gate for each head's output.
    pub gated: bool,
    /// An indexer chooses the keys.
    pub sparse: bool,
}

pub struct Attention {
    cache: CacheId,
    qkv: [MatrixId; 3],
    gate: Option<MatrixId>,
    output: MatrixId,
    qk_norms: Option<[RmsNorm; 2]>,
    indexer: Option<Indexer>,
    angles: RopeId,
    rope: Rope,
    scale: f32,
}

impl Attention {
    pub fn new(builder: &mut Builder, options: AttentionOptions) -> Result<Self, Error> {
        let hidden = builder.hidden;
        let heads = builder.size("attention.head_count")?;
        let kv_heads = builder.size_or("attention.head_count_kv", heads)?;
        let head_dim = builder.size_or("attention.key_length", hidden / heads)?;
        if heads % kv_heads != 0 {
            return Err(builder.invalid("attention.head_count_kv", kv_heads, "a divisor of the head count"));
        }
        if head_dim == 0 || head_dim % 32 != 0 {
            return Err(builder.invalid("attention.key_length", head_dim, "a multiple of 32 for Strata to run it"));
        }
        let width = heads * head_dim;
        let kv_width = kv_heads * head_dim;
        let cache = builder.cache(CacheSpec::Kv { heads: kv_heads, dim: head_dim });

        let query_rows = if options.gated { 2 * width } else { width };
        let parts =
            builder.parts("attn_qkv", &[("attn_q", query_rows), ("attn_k", kv_width), ("attn_v", kv_width)], hidden)?;
        let mut gate = None;
        let query;
        if options.gated {
            query = builder.add_matrix(parts[0].alternate(0, head_dim));
            gate = Some(builder.add_matrix(parts[0].alternate(1, head_dim)));
        } else {
            query = builder.add_matrix(parts[0].clone());
        }
        let mut qk_norms = None;
        if options.qk_norm {
            let q_norm = builder.rms_norm("attn_q_norm", head_dim, 1)?;
            let k_norm = builder.rms_norm("attn_k_norm", head_dim, 1)?;
            qk_norms = Some([q_norm, k_norm]);
        }
        let rope = RopeSpec::read(builder, head_dim)?;
        let indexer = if options.sparse { Some(Indexer::new(builder, &rope)?) } else { None };
        let sparse = indexer.as_ref().map(|indexer| indexer.sparse);
        let group = heads / kv_heads;
        builder.uses(Operation::Attention(check::Attention { kv_heads, head_dim, group, sparse, split: true }));
        builder.scratch(4 * width + 3 * kv_width + indexer.as_ref().map_or(0, Indexer::scratch_floats));
        Ok(Self {
            cache,
            qkv: [query, builder.add_matrix(parts[1].clone()), builder.add_matrix(parts[2].clone())],
            gate,
            output: builder.matrix("attn_output", hidden, width)?,
            qk_norms,
            indexer,
            angles: builder.rope(rope),
            rope: Rope { head_dim, interleaved: options.interleaved_rope },
            scale: match builder.get("attention.scale")? {
                Some(scale) if scale > 0.0 => scale,
                _ => (head_dim as f32).sqrt().recip(),
            },
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let [mut q, mut k, v] = cx.linears(self.qkv, x);
        let gates = self.gate.map(|gate| cx.linear(gate, x));
        let selection = self.indexer.as_ref().and_then(|indexer| indexer.select(cx, x));
        if let Some([q_norm, k_norm]) = self.qk_norms {
            [q, k] = cx.norm_rope([(&q, q_norm, self.angles), (&k, k_norm, self.angles)], self.rope);
        } else {
            cx.rope(self.angles, &mut q, self.rope);
            cx.rope(self.angles, &mut k, self.rope);
        }
        let heads = cx.device.attend(self.cache, [&q, &k, &v], self.scale, selection.as_ref());
        drop(q);
        match gates {
            Some(gates) => cx.gated_linear(self.output, heads, None, &gates, Activation::Sigmoid),
            None => cx.linear(self.output, &heads),
        }
    }
}

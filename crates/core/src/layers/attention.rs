//! Grouped-query attention.

use strata_kernels::check::{self, Context, Operation};
use strata_kernels::{Activation, CacheId, CacheSpec, Device, Rope, Softmax};

use super::indexer::Indexer;
use super::rope::RopeId;
use super::{Builder, ForwardContext, MatrixId, RmsNorm, RopeSpec, VectorId};
use crate::store::Error;

#[derive(Clone, Copy, Default)]
pub struct AttentionOptions {
    pub positions: Positions,
    /// Rope pairs neighbouring elements.
    pub interleaved_rope: bool,
    /// The ends of YaRN's ramp are not whole pairs, unless a setting says that they are.
    pub unrounded_yarn: bool,
    pub qk_norm: Option<QkNorm>,
    /// Values are normed without a weight, head by head.
    pub value_norm: bool,
    /// There is no `attn_v`: the values are the keys before their norm.
    pub keys_as_values: bool,
    pub qkv_biases: bool,
    pub output_bias: bool,
    pub sinks: bool,
    /// In the place of 1 / √head size, unless a setting has another.
    pub scale: Option<f32>,
    /// `attn_q` also yields a gate for each head's output.
    pub gated: bool,
    /// An indexer chooses the keys.
    pub sparse: bool,
    /// A token sees only the model's sliding window.
    pub slides: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Positions {
    #[default]
    Rope,
    /// Unscaled, with the base and the size of head that the `_swa` settings give.
    LocalRope,
    None,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QkNorm {
    EachHead,
    AllHeads,
}

pub struct Attention {
    cache: CacheId,
    query: MatrixId,
    key: MatrixId,
    value: Option<MatrixId>,
    gate: Option<MatrixId>,
    output: MatrixId,
    qkv_biases: [Option<VectorId>; 3],
    output_bias: Option<VectorId>,
    qk_norms: Option<[RmsNorm; 2]>,
    value_norm: Option<RmsNorm>,
    sinks: Option<VectorId>,
    indexer: Option<Indexer>,
    angles: Option<RopeId>,
    rope: Rope,
    scale: f32,
}

/// A layer's heads of queries, those of keys and values, and the size of each.
fn read_heads(builder: &Builder, positions: Positions) -> Result<[usize; 3], Error> {
    let heads = builder.size("attention.head_count")?;
    let kv_heads = builder.size_or("attention.head_count_kv", heads)?;
    let mut head_dim = builder.size_or("attention.key_length", builder.hidden / heads)?;
    if positions == Positions::LocalRope {
        head_dim = builder.size_or("attention.key_length_swa", head_dim)?;
    }
    if heads % kv_heads != 0 {
        return Err(builder.invalid("attention.head_count_kv", kv_heads, "a divisor of the head count"));
    }
    if head_dim == 0 || head_dim % 32 != 0 {
        return Err(builder.invalid("attention.key_length", head_dim, "a multiple of 32 for Strata to run it"));
    }
    Ok([heads, kv_heads, head_dim])
}

/// `None` if the model has none, or if it holds the whole context.
fn read_window(builder: &Builder, rope: Option<&RopeSpec>) -> Result<Option<usize>, Error> {
    let scaled = rope.and_then(|rope| rope.scaled_context).unwrap_or(0);
    let context = scaled.max(builder.require("context_length")?);
    match builder.get("attention.sliding_window")? {
        Some(window) if (1..context).contains(&window) => builder.size("attention.sliding_window").map(Some),
        _ => Ok(None),
    }
}

impl Attention {
    pub fn new(builder: &mut Builder, options: AttentionOptions) -> Result<Self, Error> {
        let hidden = builder.hidden;
        let [heads, kv_heads, head_dim] = read_heads(builder, options.positions)?;
        let width = heads * head_dim;
        let kv_width = kv_heads * head_dim;
        let rope = match options.positions {
            Positions::Rope => {
                let base = RopeSpec::base(builder)?;
                Some(RopeSpec::read_with(builder, head_dim, base, !options.unrounded_yarn)?)
            }
            Positions::LocalRope => Some(RopeSpec::read_local(builder, head_dim)?),
            Positions::None => None,
        };
        let window = if options.slides { read_window(builder, rope.as_ref())? } else { None };
        let cache = builder.cache(match window {
            Some(tokens) => CacheSpec::Window { heads: kv_heads, dim: head_dim, tokens },
            None => CacheSpec::Kv { heads: kv_heads, dim: head_dim },
        });

        let stems =
            [("attn_q", if options.gated { 2 * width } else { width }), ("attn_k", kv_width), ("attn_v", kv_width)];
        let mut parts = builder.parts("attn_qkv", &stems[..if options.keys_as_values { 2 } else { 3 }], hidden)?;
        let mut gate = None;
        if options.gated {
            gate = Some(builder.add_matrix(parts[0].alternate(1, head_dim)));
            parts[0] = parts[0].alternate(0, head_dim);
        }
        let matrices = Vec::from_iter(parts.into_iter().map(|part| builder.add_matrix(part)));
        let mut qkv_biases = [None; 3];
        if options.qkv_biases {
            for (bias, (stem, rows)) in qkv_biases.iter_mut().zip(stems) {
                *bias = Some(builder.vector(&format!("{stem}.bias"), &[rows])?);
            }
        }
        let mut qk_norms = None;
        if let Some(norm) = options.qk_norm {
            let [q_size, k_size] = if norm == QkNorm::EachHead { [head_dim; 2] } else { [width, kv_width] };
            qk_norms = Some([builder.rms_norm("attn_q_norm", q_size, 1)?, builder.rms_norm("attn_k_norm", k_size, 1)?]);
        }

        let indexer = rope.as_ref().filter(|_| options.sparse).map(|rope| Indexer::new(builder, rope)).transpose()?;
        let sparse = indexer.as_ref().map(|indexer| indexer.sparse);
        let context = Context { window, sparse, has_sinks: options.sinks, split: true };
        builder.uses(Operation::Attention(check::Attention { kv_heads, head_dim, group: heads / kv_heads, context }));
        let value_floats = if options.value_norm { kv_width } else { 0 };
        builder.scratch(4 * width + 3 * kv_width + value_floats + indexer.as_ref().map_or(0, Indexer::scratch_floats));
        let scale = builder.get("attention.scale")?.filter(|&scale| scale > 0.0).or(options.scale);
        Ok(Self {
            cache,
            query: matrices[0],
            key: matrices[1],
            value: matrices.get(2).copied(),
            gate,
            output: builder.matrix("attn_output", hidden, width)?,
            qkv_biases,
            output_bias: options.output_bias.then(|| builder.vector("attn_output.bias", &[hidden])).transpose()?,
            qk_norms,
            value_norm: options.value_norm.then(|| builder.unweighted_norm(head_dim)).transpose()?,
            sinks: options.sinks.then(|| builder.vector("attn_sinks", &[heads])).transpose()?,
            indexer,
            angles: rope.map(|rope| builder.rope(rope)),
            rope: Rope { head_dim, offset: 0, interleaved: options.interleaved_rope },
            scale: scale.unwrap_or((head_dim as f32).sqrt().recip()),
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let [q, k, mut v] = self.project(cx, x);
        let gates = self.gate.map(|gate| cx.linear(gate, x));
        let selection = self.indexer.as_ref().and_then(|indexer| indexer.select(cx, x));
        let [q, k] = self.norm_and_turn(cx, [q, k]);
        if let Some(norm) = self.value_norm {
            v = cx.rms_norm(norm, &v);
        }
        let sinks = self.sinks.map(|sinks| cx.vector(sinks));
        let softmax = Softmax { scale: self.scale, sinks, selection: selection.as_ref() };
        let heads = cx.device.attend(self.cache, [&q, &k, &v], softmax);
        drop(q);
        let mut y = match gates {
            Some(gates) => cx.gated_linear(self.output, heads, None, &gates, Activation::Sigmoid),
            None => cx.linear(self.output, &heads),
        };
        cx.add_bias(&mut y, self.output_bias);
        y
    }

    fn project<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> [D::Buffer; 3] {
        let Some(value) = self.value else {
            let [q, k] = cx.linears([self.query, self.key], x);
            let v = cx.device.repeat(&k, 1);
            return [q, k, v];
        };
        let mut qkv = cx.linears([self.query, self.key, value], x);
        for (part, bias) in qkv.iter_mut().zip(self.qkv_biases) {
            cx.add_bias(part, bias);
        }
        qkv
    }

    fn norm_and_turn<D: Device>(&self, cx: &ForwardContext<D>, [mut q, mut k]: [D::Buffer; 2]) -> [D::Buffer; 2] {
        let Some(angles) = self.angles else { return [q, k] };
        if let Some([q_norm, k_norm]) = self.qk_norms {
            if q_norm.size == self.rope.head_dim {
                return cx.norm_rope([(&q, q_norm, angles), (&k, k_norm, angles)], self.rope);
            }
            q = cx.rms_norm(q_norm, &q);
            k = cx.rms_norm(k_norm, &k);
        }
        cx.rope(angles, &mut q, self.rope);
        cx.rope(angles, &mut k, self.rope);
        [q, k]
    }
}

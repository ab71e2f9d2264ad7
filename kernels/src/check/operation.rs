//! What can be checked, and what each needs for that.

use super::experts::LAYERS;
use super::trial::{CHANNELS, FUSED_CONVOLUTION, FUSED_WIDTH};
use crate::gpu::Missing;
use crate::{Activation, CacheSpec, Convolution, Format, Pooling, Recurrence, Routing, Sinkhorn};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    Linear {
        format: Format,
        rows: usize,
        cols: usize,
    },
    /// Each of the `groups` has such a matrix.
    GroupedLinear {
        format: Format,
        rows: usize,
        cols: usize,
        groups: usize,
    },
    /// Norms, gates, rope, biases, functions, sums and picks of rows.
    Rows {
        width: usize,
    },
    HyperConnection {
        width: usize,
    },
    MixedStreams {
        width: usize,
        sinkhorn: Sinkhorn,
    },
    /// Products with what a GPU does in the same launch: norms and gates before them, and each kind of step after.
    Fused {
        format: Format,
    },
    Attention(Attention),
    LatentAttention(LatentAttention),
    Convolution(Convolution),
    Pooling(Pooling),
    Recurrence(Recurrence),
    Experts(Mixture),
    /// What a vision encoder does, with heads of `head_dim` before they are padded. A pass has an even number of rows.
    Image {
        heads: usize,
        head_dim: usize,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Attention {
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub context: Context,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LatentAttention {
    pub heads: usize,
    pub dim: usize,
    pub value_dim: usize,
    /// The tokens for each latent in pages, if it has any there.
    pub ratio: Option<usize>,
    pub context: Context,
}

/// What a query attends to.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Context {
    pub window: Option<usize>,
    pub sparse: Option<Sparse>,
    pub has_sinks: bool,
    /// Several warps may share it.
    pub split: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sparse {
    pub index_dim: usize,
    pub budget_blocks: usize,
    pub is_weighted: bool,
}

/// Two layers of small experts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mixture {
    /// Of gate, up and down.
    pub formats: [Format; 3],
    pub count: usize,
    pub routing: Routing,
    /// Under ReLU they have no gate.
    pub activation: Activation,
    pub has_biases: bool,
    pub cached: usize,
    pub missing: Missing,
}

impl Mixture {
    /// The second layer goes through the stream buffers that the first has used.
    pub const STREAMED: Missing = Missing::Streamed { layers: LAYERS };
}

impl Operation {
    pub(super) fn context(self) -> Option<Context> {
        match self {
            Self::Attention(Attention { context, .. }) | Self::LatentAttention(LatentAttention { context, .. }) => {
                Some(context)
            }
            _ => None,
        }
    }

    /// It has a state that can be saved in mid-pass, and taken back after a draft.
    pub(super) fn goes_back(self) -> bool {
        let has_window = self.context().is_some_and(|context| context.window.is_some());
        has_window || matches!(self, Self::Convolution(_) | Self::Pooling(_) | Self::Recurrence(_))
    }

    /// Index keys come last.
    pub(super) fn caches(self) -> Vec<CacheSpec> {
        let mut caches = Vec::new();
        match self {
            Self::Attention(Attention { kv_heads: heads, head_dim: dim, context, .. }) => {
                caches.push(context.window.map_or(CacheSpec::Kv { heads, dim }, |tokens| CacheSpec::Window {
                    heads,
                    dim,
                    tokens,
                }));
            }
            Self::LatentAttention(LatentAttention { dim, ratio, context, .. }) => {
                caches.extend(context.window.map(|tokens| CacheSpec::LatentWindow { dim, tokens }));
                caches.extend(ratio.map(|ratio| CacheSpec::Latents { dim, ratio }));
            }
            Self::Image { heads, head_dim } => caches.push(CacheSpec::Kv { heads, dim: head_dim.next_multiple_of(32) }),
            Self::Convolution(convolution) => {
                caches.push(CacheSpec::State { floats: convolution.history() * CHANNELS })
            }
            Self::Fused { .. } => caches.push(CacheSpec::State { floats: FUSED_CONVOLUTION.history() * FUSED_WIDTH }),
            Self::Pooling(pooling) => caches.push(CacheSpec::State { floats: pooling.state_floats() }),
            Self::Recurrence(recurrence) => caches.push(CacheSpec::State { floats: recurrence.state_floats() }),
            Self::Linear { .. }
            | Self::GroupedLinear { .. }
            | Self::Rows { .. }
            | Self::HyperConnection { .. }
            | Self::MixedStreams { .. }
            | Self::Experts(_) => {}
        }
        let sparse = self.context().and_then(|context| context.sparse);
        caches.extend(sparse.map(|sparse| CacheSpec::IndexKeys { dim: sparse.index_dim }));
        caches
    }

    /// At least the bytes of its weights, and the floats of its buffers for each row.
    pub(super) fn sizes(self) -> (usize, usize) {
        let index_floats = self.context().and_then(|context| context.sparse).map_or(0, |sparse| 4 * sparse.index_dim);
        match self {
            Self::Linear { format, rows, cols } => (rows * format.bytes(cols), rows + cols),
            Self::GroupedLinear { format, rows, cols, groups } => {
                (groups * rows * format.bytes(cols), groups * (rows + cols))
            }
            Self::Rows { width } | Self::HyperConnection { width } | Self::MixedStreams { width, .. } => {
                (16 * width, 24 * width)
            }
            Self::Fused { format } => (10 * FUSED_WIDTH * (format.bytes(FUSED_WIDTH) + 8), 24 * FUSED_WIDTH),
            Self::Attention(Attention { kv_heads, head_dim, group, .. }) => {
                (4 * kv_heads * group, 2 * (group + 1) * kv_heads * head_dim + index_floats)
            }
            Self::LatentAttention(LatentAttention { heads, dim, .. }) => {
                (4 * heads, 2 * (heads + 1) * dim + index_floats)
            }
            Self::Convolution(convolution) => (4 * convolution.kernel * CHANNELS, 2 * CHANNELS),
            Self::Pooling(pooling) => (4 * pooling.ratio * pooling.channels(), 4 * pooling.channels()),
            Self::Recurrence(recurrence) => (4 * recurrence.channels(), 4 * recurrence.channels()),
            Self::Experts(mixture) => {
                let biases = if mixture.has_biases { 12 * LAYERS * mixture.width() } else { 0 };
                ((8 + biases) * mixture.count, 4 * (mixture.routing.top_k + 1) * mixture.width() + 4 * mixture.count)
            }
            Self::Image { heads, head_dim } => {
                let width = heads * head_dim.next_multiple_of(32);
                (16 * width, 8 * width)
            }
        }
    }
}

//! The shapes and variants that a [`Device`](crate::Device)'s operations are told.

/// What a gate `g` makes of a value `x`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    /// `x * sigmoid(g)`
    Sigmoid,
    Silu,
    /// In its tanh form.
    Gelu,
    Relu,
    /// SiLU, after `g` is cut to at most `limit`, and `x` to that on both sides.
    ClampedSilu {
        limit: f32,
    },
    /// `(x + 1) * g * sigmoid(1.702 * g)`, after the same cuts.
    OffsetSilu {
        limit: f32,
    },
}

/// Of a single value `x`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Function {
    Scale(f32),
    /// `silu(factor * x)`
    Silu(f32),
    /// `cap * tanh(x / cap)`
    SoftCap(f32),
    ReluSquared,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gelu {
    Tanh = 1,
    Erf = 2,
}

/// Rotates a part of each head, by a row of cosines followed by as many sines.
#[derive(Debug, Clone, Copy)]
pub struct Rope {
    pub head_dim: usize,
    /// Where that part starts.
    pub offset: usize,
    /// Pairs element `2i` with `2i + 1`, and not `i` with `i + pairs`.
    pub interleaved: bool,
}

/// A causal convolution of each channel by itself. Its weights are `[kernel][channels]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Convolution {
    pub kernel: usize,
    pub dilation: usize,
    pub silu: bool,
}

impl Convolution {
    /// How many of the latest inputs its state keeps.
    pub fn history(&self) -> usize {
        (self.kernel - 1) * self.dilation
    }
}

/// Turns each block of `ratio` tokens into `dim` values: for each channel, a mean weighted by the softmax of its gates.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pooling {
    pub ratio: usize,
    pub dim: usize,
    /// A token has two sets of channels: the first for the next block, and the second for its own.
    pub overlaps: bool,
}

impl Pooling {
    /// A token's values. It has as many gates.
    pub fn channels(&self) -> usize {
        if self.overlaps { 2 * self.dim } else { self.dim }
    }

    /// How many of the latest inputs its state keeps.
    pub fn history(&self) -> usize {
        if self.overlaps { 2 * self.ratio - 1 } else { self.ratio - 1 }
    }

    pub fn state_floats(&self) -> usize {
        self.history() * 2 * self.channels()
    }
}

/// Linear attention, whose state decays and then takes a token's key times its value. Value head `h` uses key head
/// `h / group % key_heads`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Recurrence {
    pub rule: Rule,
    pub key_heads: usize,
    pub value_heads: usize,
    /// So many value heads in a row share a key head.
    pub group: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

/// In the terms of [`RecurrenceInputs`](crate::RecurrenceInputs), with `time = alpha + bias`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    /// The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). A head decays by `exp(rate * softplus(time))`, and
    /// writes with the strength `sigmoid(beta)`. Queries and keys are normalized first.
    Delta,
    /// The same, but each channel of a key decays by its own `exp(lower_bound * sigmoid(-rate * time))`.
    ChannelDelta { lower_bound: f32 },
    /// Mamba-2 (Dao and Gu, 2024). A head decays as under `Delta`, writes `softplus(time)` times its value, and passes
    /// on `skip` times it.
    Mamba,
}

impl Recurrence {
    /// A `key_dim` by `value_dim` matrix for each value head.
    pub fn state_floats(&self) -> usize {
        self.value_heads * self.value_dim * self.key_dim
    }

    /// Of each value head.
    pub fn decays(&self) -> usize {
        if let Rule::ChannelDelta { .. } = self.rule { self.key_dim } else { 1 }
    }

    /// Of a token's queries, keys and values together.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }
}

/// The residual streams that [`Sinkhorn`] mixes.
pub const MIXED_STREAMS: usize = 4;
/// A weight to read each stream, one to write to each, and a matrix from each to each.
pub const STREAM_WEIGHTS: usize = (2 + MIXED_STREAMS) * MIXED_STREAMS;

/// Makes that matrix doubly stochastic (manifold-constrained hyper-connections; Xie and others, 2025).
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sinkhorn {
    pub rounds: usize,
    pub epsilon: f32,
}

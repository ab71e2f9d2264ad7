//! The operations that layers are written in, once for every device.

use crate::{Batch, BlockId, BlockKind, CacheId, Matrix};

/// A fault of the device or its driver. Nothing that was computed on it can be trusted afterwards.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Sigmoid,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gelu {
    Tanh = 1,
    Erf = 2,
}

/// Rotates the start of each head, by a row of cosines followed by as many sines.
#[derive(Debug, Clone, Copy)]
pub struct Rope {
    pub head_dim: usize,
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

/// The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). Value head `h` uses key head `h % key_heads`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeltaRule {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl DeltaRule {
    /// A `key_dim` by `value_dim` matrix for each value head.
    pub fn state_floats(&self) -> usize {
        self.value_heads * self.value_dim * self.key_dim
    }
}

/// An RMS norm of each `size` values. The weights repeat along the row.
pub struct Norm<'a, D: Device> {
    pub weights: &'a D::Vector,
    pub size: usize,
    pub epsilon: f32,
}

/// Queries or keys, with the norm of each head and the angles of their rope.
pub struct Heads<'a, D: Device> {
    pub x: &'a D::Buffer,
    pub norm: Norm<'a, D>,
    pub angles: &'a D::Buffer,
}

/// Fills one row of a buffer, given its number.
pub type Fill<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// Operations may be queued; faults surface in [`Device::read`]. Shapes that do not fit together panic.
///
/// Those with a body are only what they call, but a GPU does them in fewer launches.
pub trait Device: Sized {
    /// Rows of f32, whose memory is reused once it is dropped.
    type Buffer;
    type Matrix;
    type Vector;
    /// The blocks of keys that each row may attend to.
    type Selection;

    fn matrix(&self, matrix: Matrix) -> Result<Self::Matrix, DeviceError>;
    fn vector(&self, values: Vec<f32>) -> Result<Self::Vector, DeviceError>;

    /// Zeroed memory, or `None` if there is no room for it.
    fn allocate(&self, kind: BlockKind) -> Option<BlockId>;
    fn free(&self, block: BlockId);
    fn copy(&self, from: BlockId, to: BlockId);
    /// A block's bytes, which only a device of the same kind can load.
    fn save(&self, block: BlockId, bytes: &mut [u8]) -> Result<(), DeviceError>;
    fn load(&self, block: BlockId, bytes: &[u8]);

    /// Starts a forward pass.
    fn begin(&self, batch: &Batch);
    /// A row for each token of the batch.
    fn input(&self, width: usize, fill: Fill) -> Self::Buffer;
    /// The rows whose logits are wanted.
    fn outputs(&self, x: &Self::Buffer) -> Self::Buffer;
    /// The last rows of `x`.
    fn tail(&self, x: &Self::Buffer, rows: usize) -> Self::Buffer;
    /// The same values, in rows of another width.
    fn reshape(&self, x: Self::Buffer, width: usize) -> Self::Buffer;
    /// Ends the pass: waits for all its work, and replaces each list with the values of its buffer.
    fn read(&self, wanted: &mut [(&Self::Buffer, &mut Vec<f32>)]) -> Result<(), DeviceError>;
    /// After a tentative pass, advances its state by so many of its tokens. Layers must not change a buffer once they
    /// have given it to a recurrent operation.
    fn replay(&self, tokens: usize);

    fn linear(&self, weights: &Self::Matrix, x: &Self::Buffer) -> Self::Buffer;
    fn linears<const N: usize>(&self, weights: [&Self::Matrix; N], x: &Self::Buffer) -> [Self::Buffer; N] {
        weights.map(|weights| self.linear(weights, x))
    }
    /// The normed rows, and the matrix times them.
    fn normed_linear(&self, weights: &Self::Matrix, x: &Self::Buffer, norm: Norm<Self>) -> [Self::Buffer; 2] {
        let normed = self.rms_norm(x, norm);
        let y = self.linear(weights, &normed);
        [normed, y]
    }
    /// `weights · (norm(x) * activation(gates))`
    fn gated_linear(
        &self,
        weights: &Self::Matrix,
        x: Self::Buffer,
        norm: Option<Norm<Self>>,
        gates: &Self::Buffer,
        activation: Activation,
    ) -> Self::Buffer {
        let mut x = match norm {
            Some(norm) => self.rms_norm(&x, norm),
            None => x,
        };
        self.gate(&mut x, gates, activation);
        self.linear(weights, &x)
    }
    fn rms_norm(&self, x: &Self::Buffer, norm: Norm<Self>) -> Self::Buffer;
    /// `x += factor * y`
    fn add(&self, x: &mut Self::Buffer, y: &Self::Buffer, factor: f32);
    /// `x *= activation(gates)`, with a gate for each value or one for the row.
    fn gate(&self, x: &mut Self::Buffer, gates: &Self::Buffer, activation: Activation);
    /// `x = silu(factor * x)`
    fn silu(&self, x: &mut Self::Buffer, factor: f32);
    fn rope(&self, x: &mut Self::Buffer, angles: &Self::Buffer, rope: Rope);
    fn norm_rope(&self, queries_keys: [Heads<Self>; 2], rope: Rope) -> [Self::Buffer; 2] {
        queries_keys.map(|heads| {
            let mut x = self.rms_norm(heads.x, heads.norm);
            self.rope(&mut x, heads.angles, rope);
            x
        })
    }

    /// Gives each row a mean of 0 and a variance of 1, then scales and shifts it.
    fn layer_norm(&self, x: &Self::Buffer, weights_bias: [&Self::Vector; 2], epsilon: f32) -> Self::Buffer;
    /// `x = gelu(x + bias)`, or only the sum.
    fn bias(&self, x: &mut Self::Buffer, bias: &Self::Vector, gelu: Option<Gelu>);
    /// Cuts each head of `from` values to `to`, or fills it up with zeros.
    fn resize_heads(&self, x: &Self::Buffer, from: usize, to: usize) -> Self::Buffer;

    /// Stores the keys and values in the pages, and attends causally unless the batch is an image.
    fn attend(
        &self,
        cache: CacheId,
        qkv: [&Self::Buffer; 3],
        scale: f32,
        selection: Option<&Self::Selection>,
    ) -> Self::Buffer;
    /// Stores the index key of each row that completes a block. Then selects for each row the `budget` complete blocks
    /// with the highest `Σ relu(query head · key)`, and the incomplete one. `None` selects everything.
    fn select(
        &self,
        cache: CacheId,
        queries: &Self::Buffer,
        keys: &Self::Buffer,
        budget: usize,
    ) -> Option<Self::Selection>;

    fn causal_conv1d(
        &self,
        state: CacheId,
        x: &Self::Buffer,
        weights: &Self::Vector,
        convolution: Convolution,
    ) -> Self::Buffer;
    /// `qkv` holds queries and keys that are not yet normalized. A head decays by
    /// `exp(rate * softplus(alpha + bias))`, and writes with the strength `sigmoid(beta)`.
    fn delta_rule(
        &self,
        state: CacheId,
        qkv: &Self::Buffer,
        alpha_beta: [&Self::Buffer; 2],
        rate_bias: [&Self::Vector; 2],
        rule: DeltaRule,
    ) -> Self::Buffer;

    /// Each row, `streams` times over.
    fn repeat(&self, x: &Self::Buffer, streams: usize) -> Self::Buffer;
    /// The mean over the streams of `sigmoid(gates) * x`.
    fn mix_streams(&self, x: &Self::Buffer, gates: &Self::Buffer, streams: usize) -> Self::Buffer;
    /// Adds `2 * sigmoid(gate / streams) * y` to each stream, given a gate for each.
    fn inject(&self, x: &mut Self::Buffer, y: &Self::Buffer, gates: &Self::Buffer);
    /// For each stream: `sigmoid(signed square root of (key · query / √width)) * value`.
    fn match_streams(&self, keys: &Self::Buffer, queries: &Self::Buffer, value: &Self::Buffer) -> Self::Buffer;
}

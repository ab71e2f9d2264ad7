//! The operations that layers are written in, once for every device.

use crate::{
    Activation, Batch, BlockId, BlockKind, CacheId, Convolution, Function, Gelu, Matrix, Pooling, Recurrence, Rope,
    Sinkhorn,
};

/// A fault of the device or its driver. Nothing that was computed on it can be trusted afterwards.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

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

/// How attention weighs a row's context.
pub struct Softmax<'a, D: Device> {
    pub scale: f32,
    /// For each query head, a score that takes part without a value.
    pub sinks: Option<&'a D::Vector>,
    /// `None` selects everything.
    pub selection: Option<&'a D::Selection>,
}

impl<D: Device> Softmax<'_, D> {
    pub fn scaled(scale: f32) -> Self {
        Self { scale, sinks: None, selection: None }
    }
}

/// A cache of latents, and a row to add to it for each token. One that compresses takes the row that ends each block.
pub struct Latents<'a, D: Device> {
    pub cache: CacheId,
    pub rows: &'a D::Buffer,
}

/// See [`Rule`](crate::Rule).
pub struct RecurrenceInputs<'a, D: Device> {
    pub qkv: &'a D::Buffer,
    pub alpha: &'a D::Buffer,
    pub beta: Option<&'a D::Buffer>,
    pub rate: &'a D::Vector,
    pub bias: &'a D::Vector,
    pub skip: Option<&'a D::Vector>,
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
    /// After a pass, advances the state of its tentative sequence with this number by so many of its tokens. Layers must
    /// not change a buffer once they have given it to a recurrent operation.
    fn replay(&self, sequence: usize, tokens: usize);

    fn linear(&self, weights: &Self::Matrix, x: &Self::Buffer) -> Self::Buffer;
    fn linears<const N: usize>(&self, weights: [&Self::Matrix; N], x: &Self::Buffer) -> [Self::Buffer; N] {
        weights.map(|weights| self.linear(weights, x))
    }
    /// The matrix is several on top of each other, and a row of `x` has an input for each.
    fn grouped_linear(&self, weights: &Self::Matrix, x: &Self::Buffer) -> Self::Buffer;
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
    fn apply(&self, x: &mut Self::Buffer, function: Function);
    /// Each part has `heads` heads in a row. A head of the result has those of all parts.
    fn concat(&self, parts: &[&Self::Buffer], heads: usize) -> Self::Buffer;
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

    /// Stores the keys and values in their cache, and attends causally unless the batch is an image.
    fn attend(&self, cache: CacheId, qkv: [&Self::Buffer; 3], softmax: Softmax<Self>) -> Self::Buffer;
    /// Stores latents in a window, in pages or in both, and attends to all of them in one softmax. A latent is the key
    /// for every query head, and its first `value_dim` elements are the value. A selection applies to the pages.
    fn attend_latents(
        &self,
        window: Option<Latents<Self>>,
        paged: Option<Latents<Self>>,
        queries: &Self::Buffer,
        value_dim: usize,
        softmax: Softmax<Self>,
    ) -> Self::Buffer;
    /// Stores the index key of each row that completes a block. Then selects for each row the `budget` complete blocks
    /// with the highest `Σ weight * relu(query head · key)`, and the incomplete one. `None` selects everything.
    fn select(
        &self,
        cache: CacheId,
        queries_keys: [&Self::Buffer; 2],
        weights: Option<&Self::Buffer>,
        budget: usize,
    ) -> Option<Self::Selection>;

    fn causal_conv1d(
        &self,
        state: CacheId,
        x: &Self::Buffer,
        weights: &Self::Vector,
        convolution: Convolution,
    ) -> Self::Buffer;
    /// A row of `x` is values and then their gates, to which `bias` adds a row for each place in a block. Rows that end
    /// no block give zeros.
    fn pool_blocks(&self, state: CacheId, x: &Self::Buffer, bias: &Self::Vector, pooling: Pooling) -> Self::Buffer;
    fn recur(&self, state: CacheId, inputs: RecurrenceInputs<Self>, recurrence: Recurrence) -> Self::Buffer;

    /// Each row, `streams` times over.
    fn repeat(&self, x: &Self::Buffer, streams: usize) -> Self::Buffer;
    /// The mean over the streams of `sigmoid(gates) * x`.
    fn mix_streams(&self, x: &Self::Buffer, gates: &Self::Buffer, streams: usize) -> Self::Buffer;
    /// Adds `2 * sigmoid(gate / streams) * y` to each stream, given a gate for each.
    fn inject(&self, x: &mut Self::Buffer, y: &Self::Buffer, gates: &Self::Buffer);
    /// For each stream: `sigmoid(signed square root of (key · query / √width)) * value`.
    fn match_streams(&self, keys: &Self::Buffer, queries: &Self::Buffer, value: &Self::Buffer) -> Self::Buffer;
    /// Turns logits into [`STREAM_WEIGHTS`](crate::STREAM_WEIGHTS), or into only those that read. Each of the three kinds
    /// has a scale, and each logit a base.
    fn weigh_streams(&self, logits: &mut Self::Buffer, scales_bases: [&Self::Vector; 2], sinkhorn: Sinkhorn);
    /// The streams' weighted sum.
    fn read_streams(&self, x: &Self::Buffer, weights: &Self::Buffer) -> Self::Buffer;
    /// Mixes the streams with each other, and adds to each its share of `y`.
    fn write_streams(&self, x: &mut Self::Buffer, y: &Self::Buffer, weights: &Self::Buffer);
}

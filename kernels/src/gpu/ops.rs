//! Each of a [`Device`]'s operations as launches of kernels.

use super::driver::Address;
use super::fusion::Access;
use super::launch::{Arguments, Shape, Struct, arguments, word};
use super::matmul::Source;
use super::matvec::MATVEC_ROWS;
use super::product::Weights;
use super::step::{Step, StepKind};
use super::{Buffer, Gpu, SHARED_ROWS};
use crate::cpu::Rows;
use crate::{
    Activation, Batch, BlockId, BlockKind, CacheId, Convolution, Device, DeviceError, Fill, Function, Gelu, Heads,
    INDEX_BLOCK, Latents, MIXED_STREAMS, Matrix, Norm, Pooling, Recurrence, RecurrenceInputs, Rope, STREAM_WEIGHTS,
    Sinkhorn, Softmax,
};

pub struct Vector {
    pub(super) address: Address,
    pub(super) len: usize,
}

impl Gpu {
    /// Runs a kernel of rows.cu on every value of `x`.
    fn each_value(&self, kernel: &'static str, x: &Buffer, arguments: Arguments) {
        self.queue.launch(("rows", kernel), Shape::columns(x.rows, x.width), arguments);
    }

    /// `access` leaves out `y`.
    pub(super) fn step(&self, y: &Buffer, step: Step, access: Access) {
        if self.queue.join(|fusion| fusion.add_step(y, step, access, self.card.limits())) {
            return;
        }
        // Experts can have more rows than a grid's second dimension counts.
        let y = if step.is(StepKind::Gate) { &self.reshape(y.clone(), y.rows * y.width) } else { y };
        self.each_value("step", y, arguments![Struct(&step), y, y.width]);
    }

    fn gather(&self, x: &Buffer, picks: Address, rows: usize, width: usize) -> Buffer {
        let y = self.buffer(rows, width);
        self.each_value("gather", &y, arguments![&y, x, picks, width, x.width]);
        y
    }
}

impl Device for Gpu {
    type Buffer = Buffer;
    type Matrix = Weights;
    type Vector = Vector;
    type Selection = Buffer;

    fn matrix(&self, matrix: Matrix) -> Result<Weights, DeviceError> {
        assert!(!matrix.is_packed());
        self.load_format(matrix.format())?;
        Ok(Weights {
            address: self.store(matrix.bytes())?,
            format: matrix.format(),
            rows: matrix.rows(),
            cols: matrix.cols(),
        })
    }

    fn vector(&self, values: Vec<f32>) -> Result<Vector, DeviceError> {
        Ok(Vector { address: self.store(bytemuck::cast_slice(&values))?, len: values.len() })
    }

    fn allocate(&self, kind: BlockKind) -> Option<BlockId> {
        self.allocate_block(kind)
    }

    fn free(&self, block: BlockId) {
        self.free_block(block);
    }

    fn copy(&self, from: BlockId, to: BlockId) {
        self.copy_block(from, to);
    }

    fn save(&self, block: BlockId, bytes: &mut [u8]) -> Result<(), DeviceError> {
        self.save_block(block, bytes)
    }

    fn load(&self, block: BlockId, bytes: &[u8]) {
        self.load_block(block, bytes);
    }

    fn begin(&self, batch: &Batch) {
        self.queue.begin_pass(batch.rows() <= MATVEC_ROWS);
        self.journal.take();
        match &*self.borrowed_memory.borrow() {
            Some(borrowed) if batch.rows() > SHARED_ROWS => self.workspace.move_to(borrowed),
            _ => self.workspace.move_to(&self.own_memory),
        }
        self.start_pass(batch);
    }

    fn input(&self, width: usize, fill: Fill) -> Buffer {
        let x = self.buffer(self.batch().host.rows(), width);
        let mut values = Rows::new(x.rows, width);
        self.cpu.each_row(values.values_mut(), width, fill);
        self.send(x.address, bytemuck::cast_slice(values.values()));
        x
    }

    fn outputs(&self, x: &Buffer) -> Buffer {
        self.gather(x, self.batch().outputs, self.batch().host.outputs.len(), x.width)
    }

    fn tail(&self, x: &Buffer, rows: usize) -> Buffer {
        assert!(rows <= x.rows);
        let y = self.buffer(rows, x.width);
        let first_row = x.row(x.rows - rows);
        let no_picks: Address = 0;
        self.each_value("gather", &y, arguments![&y, first_row, no_picks, x.width, x.width]);
        y
    }

    fn reshape(&self, mut x: Buffer, width: usize) -> Buffer {
        assert!((x.rows * x.width).is_multiple_of(width));
        x.rows = x.rows * x.width / width;
        x.width = width;
        x
    }

    fn read(&self, wanted: &mut [(&Buffer, &mut Vec<f32>)]) -> Result<(), DeviceError> {
        self.end_pass(wanted)
    }

    fn replay(&self, sequence: usize, tokens: usize) {
        self.replay_journal(sequence, tokens);
    }

    fn linear(&self, weights: &Weights, x: &Buffer) -> Buffer {
        self.dense(weights, &mut Source::new(x))
    }

    fn linears<const N: usize>(&self, weights: [&Weights; N], x: &Buffer) -> [Buffer; N] {
        let mut source = Source::new(x);
        weights.map(|weights| self.dense(weights, &mut source))
    }

    fn grouped_linear(&self, weights: &Weights, x: &Buffer) -> Buffer {
        self.grouped(weights, x)
    }

    fn normed_linear(&self, weights: &Weights, x: &Buffer, norm: Norm<Self>) -> [Buffer; 2] {
        if !self.can_norm(weights, x, &norm) {
            let normed = self.rms_norm(x, norm);
            let y = self.linear(weights, &normed);
            return [normed, y];
        }
        let normed = self.buffer(x.rows, x.width);
        let y = self.dense_normed(weights, Source::new(x), norm, Some(&normed));
        [normed, y]
    }

    fn gated_linear(
        &self,
        weights: &Weights,
        mut x: Buffer,
        norm: Option<Norm<Self>>,
        gates: &Buffer,
        activation: Activation,
    ) -> Buffer {
        if let Some(norm) = norm {
            if self.can_norm(weights, &x, &norm) {
                return self.dense_normed(weights, self.gated(weights, &mut x, gates, activation), norm, None);
            }
            x = self.rms_norm(&x, norm);
        }
        self.dense(weights, &mut self.gated(weights, &mut x, gates, activation))
    }

    fn rms_norm(&self, x: &Buffer, Norm { weights, size, epsilon }: Norm<Self>) -> Buffer {
        assert!(x.width.is_multiple_of(weights.len) && weights.len.is_multiple_of(size));
        let y = self.buffer(x.rows, x.width);
        let per_thread = if x.rows <= MATVEC_ROWS { 2 } else { 8 };
        let shape =
            Shape::new([x.rows * x.width / size, 1, 1], (size / per_thread).next_power_of_two().clamp(32, 1024));
        let arguments = arguments![&y, x, weights.address, size, weights.len / size, epsilon];
        self.queue.launch(("rows", "rms_norm"), shape, arguments);
        y
    }

    fn add(&self, x: &mut Buffer, y: &Buffer, factor: f32) {
        assert_eq!((x.rows, x.width), (y.rows, y.width));
        self.step(y, Step { out: x.address, factor, ..Step::of(StepKind::Add) }, Access { reads: &[], writes: &[x] });
    }

    fn gate(&self, x: &mut Buffer, gates: &Buffer, activation: Activation) {
        assert!(x.rows == gates.rows && [1, x.width].contains(&gates.width));
        let kind = if gates.width == x.width { StepKind::Gate } else { StepKind::RowGate };
        let step = Step { operand: gates.address, activation: activation.into(), ..Step::of(kind) };
        self.step(x, step, Access { reads: &[gates], writes: &[] });
    }

    fn apply(&self, x: &mut Buffer, function: Function) {
        self.step(x, Step::applying(function), Access { reads: &[], writes: &[] });
    }

    fn concat(&self, parts: &[&Buffer], heads: usize) -> Buffer {
        let y = self.buffer(parts[0].rows, parts.iter().map(|part| part.width).sum());
        let mut start = y.address;
        for &part in parts {
            assert!(part.rows == y.rows && part.width.is_multiple_of(heads));
            let dim = part.width / heads;
            self.each_value("place_heads", part, arguments![start, part, part.width, dim, y.width / heads]);
            start += 4 * dim as Address;
        }
        y
    }

    fn rope(&self, x: &mut Buffer, angles: &Buffer, Rope { head_dim, offset, interleaved }: Rope) {
        assert!(offset + angles.width <= head_dim && x.width.is_multiple_of(head_dim));
        let heads = x.width / head_dim;
        let pairs = angles.width / 2;
        let arguments = arguments![x.address + 4 * offset as Address, angles, heads, head_dim, pairs, interleaved];
        self.queue.launch(("rows", "rope"), Shape::columns(x.rows, heads * pairs), arguments);
    }

    fn norm_rope(&self, queries_keys: [Heads<Self>; 2], rope: Rope) -> [Buffer; 2] {
        let Rope { head_dim, offset, interleaved } = rope;
        let mut arguments = Arguments::default();
        let [queries, keys] = queries_keys.map(|Heads { x, norm, angles }| {
            assert!(norm.size == head_dim && norm.weights.len == head_dim);
            assert!(offset + angles.width <= head_dim && x.width.is_multiple_of(head_dim));
            let y = self.buffer(x.rows, x.width);
            // `Heads` in rows.cu.
            let addresses = [y.address, x.address, norm.weights.address, angles.address];
            let sizes = [word(x.width / head_dim), word(angles.width / 2), norm.epsilon.to_bits(), 0];
            arguments = std::mem::take(&mut arguments).and(Struct(&addresses)).and(Struct(&sizes));
            y
        });
        let shape = Shape::new([(queries.width + keys.width) / head_dim, queries.rows, 1], 32);
        self.queue.launch(("rows", "norm_rope"), shape, arguments.and(head_dim).and(offset).and(interleaved));
        [queries, keys]
    }

    fn layer_norm(&self, x: &Buffer, [weights, bias]: [&Vector; 2], epsilon: f32) -> Buffer {
        assert!(weights.len == x.width && bias.len == x.width);
        let y = self.buffer(x.rows, x.width);
        let arguments = arguments![&y, x, weights.address, bias.address, x.width, epsilon];
        self.queue.launch(("rows", "layer_norm"), Shape::new([x.rows, 1, 1], 128), arguments);
        y
    }

    fn bias(&self, x: &mut Buffer, bias: &Vector, gelu: Option<Gelu>) {
        assert_eq!(x.width, bias.len);
        self.each_value("add_bias", x, arguments![&*x, bias.address, x.width, gelu.map_or(0, |gelu| gelu as usize)]);
    }

    fn resize_heads(&self, x: &Buffer, from: usize, to: usize) -> Buffer {
        assert!(x.width.is_multiple_of(from));
        let y = self.buffer(x.rows, x.width / from * to);
        self.each_value("resize_heads", &y, arguments![&y, x, y.width, from, to]);
        y
    }

    fn attend(&self, cache: CacheId, qkv: [&Buffer; 3], softmax: Softmax<Self>) -> Buffer {
        self.attention(self.cpu.layout.own(cache).kv(), qkv, softmax)
    }

    fn attend_latents(
        &self,
        window: Option<Latents<Self>>,
        paged: Option<Latents<Self>>,
        queries: &Buffer,
        value_dim: usize,
        softmax: Softmax<Self>,
    ) -> Buffer {
        self.latent_attention([window, paged], queries, value_dim, softmax)
    }

    fn select(
        &self,
        cache: CacheId,
        [queries, keys]: [&Buffer; 2],
        weights: Option<&Buffer>,
        budget: usize,
    ) -> Option<Buffer> {
        let cache = self.cpu.layout.own(cache).index_keys();
        self.store_index_keys(cache, keys);
        if self.batch().host.longest() / INDEX_BLOCK <= budget {
            return None;
        }
        Some(self.select_blocks(cache, queries, weights, budget))
    }

    fn causal_conv1d(&self, state: CacheId, x: &Buffer, weights: &Vector, convolution: Convolution) -> Buffer {
        self.convolve(self.cpu.layout.own(state), x, weights, convolution)
    }

    fn pool_blocks(&self, state: CacheId, x: &Buffer, bias: &Vector, pooling: Pooling) -> Buffer {
        self.pool(self.cpu.layout.own(state), x, bias, pooling)
    }

    fn recur(&self, state: CacheId, inputs: RecurrenceInputs<Self>, recurrence: Recurrence) -> Buffer {
        self.recall(self.cpu.layout.own(state), inputs, recurrence)
    }

    fn repeat(&self, x: &Buffer, streams: usize) -> Buffer {
        self.gather(x, 0, x.rows, streams * x.width)
    }

    fn mix_streams(&self, x: &Buffer, gates: &Buffer, streams: usize) -> Buffer {
        assert_eq!((x.rows, x.width), (gates.rows, gates.width));
        let y = self.buffer(x.rows, x.width / streams);
        let step = Step { out: y.address, operand: x.address, streams: word(streams), ..Step::of(StepKind::Mix) };
        self.step(gates, step, Access { reads: &[x], writes: &[&y] });
        y
    }

    fn inject(&self, x: &mut Buffer, y: &Buffer, gates: &Buffer) {
        assert_eq!(x.width, gates.width * y.width);
        let streams = word(gates.width);
        let step = Step { out: x.address, operand: gates.address, streams, ..Step::of(StepKind::Inject) };
        self.step(y, step, Access { reads: &[gates], writes: &[x] });
    }

    fn match_streams(&self, keys: &Buffer, queries: &Buffer, value: &Buffer) -> Buffer {
        assert!(keys.width == queries.width && keys.width.is_multiple_of(value.width));
        let y = self.buffer(keys.rows, keys.width);
        let shape = Shape::new([keys.width / value.width, keys.rows, 1], 256);
        self.queue.launch(("rows", "match_streams"), shape, arguments![&y, keys, queries, value, value.width]);
        y
    }

    fn weigh_streams(
        &self,
        logits: &mut Buffer,
        [scales, bases]: [&Vector; 2],
        Sinkhorn { rounds, epsilon }: Sinkhorn,
    ) {
        assert!([MIXED_STREAMS, STREAM_WEIGHTS].contains(&logits.width) && bases.len == logits.width);
        let arguments = arguments![&*logits, scales.address, bases.address, logits.width, rounds, epsilon];
        self.queue.launch(("streams", "weigh_streams"), Shape::new([logits.rows, 1, 1], 32), arguments);
    }

    fn read_streams(&self, x: &Buffer, weights: &Buffer) -> Buffer {
        let y = self.buffer(x.rows, x.width / MIXED_STREAMS);
        let arguments = arguments![&y, x, weights, y.width, weights.width];
        self.queue.launch(("streams", "read_streams"), Shape::columns(y.rows, y.width), arguments);
        y
    }

    fn write_streams(&self, x: &mut Buffer, y: &Buffer, weights: &Buffer) {
        assert!(x.width == MIXED_STREAMS * y.width && weights.width == STREAM_WEIGHTS);
        let arguments = arguments![&*x, y, weights, y.width];
        self.queue.launch(("streams", "write_streams"), Shape::columns(y.rows, y.width), arguments);
    }
}

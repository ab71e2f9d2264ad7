//! Each of a [`Device`]'s operations as launches of kernels.

use super::driver::Address;
use super::launch::{Arguments, Shape, arguments};
use super::matmul::{MATVEC_ROWS, Product, Weights};
use super::{Buffer, Gpu, SHARED_ROWS};
use crate::cpu::Rows;
use crate::{
    Activation, Batch, BlockId, BlockKind, CacheId, Convolution, DeltaRule, Device, DeviceError, Fill, Gelu,
    INDEX_BLOCK, Matrix, Rope,
};

/// As in recurrent.cu.
const MAX_KEY_DIM: usize = 128;

pub struct Vector {
    address: Address,
    len: usize,
}

impl Gpu {
    /// Runs a kernel of rows.cu on every value of `x`.
    fn each_value(&self, kernel: &'static str, x: &Buffer, arguments: Arguments) {
        self.queue.launch(("rows", kernel), Shape::columns(x.rows, x.width), arguments);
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
        self.load_kernels(matrix.format())?;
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
        let first_row = x.address + (x.bytes() - y.bytes()) as Address;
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

    fn read(&self, x: Option<&Buffer>, values: &mut Vec<f32>) -> Result<(), DeviceError> {
        self.end_pass(x, values)
    }

    fn linear(&self, weights: &Weights, x: &Buffer) -> Buffer {
        assert_eq!(weights.cols, x.width);
        let y = self.buffer(x.rows, weights.rows);
        let product = Product {
            weights: weights.address,
            x: x.address,
            y: y.address,
            rows: weights.rows,
            cols: weights.cols,
            outputs: x.rows,
            outputs_per_input: 1,
            planes: 1,
            ..Product::default()
        };
        self.multiply(weights.format, product);
        y
    }

    fn rms_norm(&self, x: &Buffer, weights: &Vector, size: usize, epsilon: f32) -> Buffer {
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
        self.each_value("add", x, arguments![&*x, y, x.width, factor]);
    }

    fn gate(&self, x: &mut Buffer, gates: &Buffer, activation: Activation) {
        assert!(x.rows == gates.rows && [1, x.width].contains(&gates.width));
        self.each_value("gate", x, arguments![&*x, gates, x.width, gates.width, activation == Activation::Silu]);
    }

    fn silu(&self, x: &mut Buffer, factor: f32) {
        self.each_value("silu", x, arguments![&*x, x.width, factor]);
    }

    fn rope(&self, x: &mut Buffer, angles: &Buffer, Rope { head_dim, interleaved }: Rope) {
        assert!(angles.width <= head_dim && x.width.is_multiple_of(head_dim));
        let heads = x.width / head_dim;
        let pairs = angles.width / 2;
        let arguments = arguments![&*x, angles, heads, head_dim, pairs, interleaved];
        self.queue.launch(("rows", "rope"), Shape::columns(x.rows, heads * pairs), arguments);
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

    fn attend(&self, cache: CacheId, qkv: [&Buffer; 3], scale: f32, selection: Option<&Buffer>) -> Buffer {
        self.attention(cache.kv(), qkv, scale, selection)
    }

    fn select(&self, cache: CacheId, queries: &Buffer, keys: &Buffer, budget: usize) -> Option<Buffer> {
        self.store_index_keys(cache.index_keys(), keys);
        if self.batch().host.longest() / INDEX_BLOCK <= budget {
            return None;
        }
        Some(self.select_blocks(cache.index_keys(), queries, budget))
    }

    fn causal_conv1d(&self, state: CacheId, x: &Buffer, weights: &Vector, convolution: Convolution) -> Buffer {
        let Convolution { kernel, dilation, silu } = convolution;
        assert!(weights.len == kernel * x.width);
        let offset = state.state(convolution.history() * x.width).start;
        let y = self.buffer(x.rows, x.width);
        let arguments = arguments![&y, x, weights.address, self.batch().rows, x.width, offset, kernel, dilation, silu];
        self.queue.launch(("recurrent", "causal_conv1d"), Shape::columns(x.rows, x.width), arguments);
        y
    }

    fn delta_rule(
        &self,
        state: CacheId,
        qkv: &Buffer,
        [alpha, beta]: [&Buffer; 2],
        [rate, bias]: [&Vector; 2],
        rule: DeltaRule,
    ) -> Buffer {
        let DeltaRule { key_heads, value_heads, key_dim, value_dim } = rule;
        let y = self.buffer(qkv.rows, value_heads * value_dim);
        assert_eq!(qkv.width, 2 * key_heads * key_dim + y.width);
        assert!(key_dim.is_multiple_of(8) && value_dim.is_multiple_of(8));
        if key_dim > MAX_KEY_DIM {
            self.card.fail(format!("the GPU kernels take DeltaNet keys of up to {MAX_KEY_DIM}, not {key_dim}"));
        }
        let batch = self.batch();
        let offset = state.state(rule.state_floats()).start;
        let arguments = arguments![&y, qkv, alpha, beta, rate.address, bias.address, batch.rows, batch.runs];
        let arguments = arguments.and(key_heads).and(value_heads).and(key_dim).and(value_dim).and(offset);
        let shape = Shape::new([y.width / 8, batch.host.runs.len(), 1], 64);
        self.queue.launch(("recurrent", "delta_rule"), shape, arguments);
        y
    }

    fn repeat(&self, x: &Buffer, streams: usize) -> Buffer {
        self.gather(x, 0, x.rows, streams * x.width)
    }

    fn mix_streams(&self, x: &Buffer, gates: &Buffer, streams: usize) -> Buffer {
        assert_eq!((x.rows, x.width), (gates.rows, gates.width));
        let y = self.buffer(x.rows, x.width / streams);
        self.each_value("mix_streams", &y, arguments![&y, x, gates, y.width, streams]);
        y
    }

    fn inject(&self, x: &mut Buffer, y: &Buffer, gates: &Buffer) {
        assert_eq!(x.width, gates.width * y.width);
        self.each_value("inject", x, arguments![&*x, y, gates, y.width, gates.width]);
    }

    fn match_streams(&self, keys: &Buffer, queries: &Buffer, value: &Buffer) -> Buffer {
        assert!(keys.width == queries.width && keys.width.is_multiple_of(value.width));
        let y = self.buffer(keys.rows, keys.width);
        let shape = Shape::new([keys.width / value.width, keys.rows, 1], 256);
        self.queue.launch(("rows", "match_streams"), shape, arguments![&y, keys, queries, value, value.width]);
        y
    }
}

//! The CPU as a [`Device`]. Operations run at once, on a pool of threads.

mod attention;
mod bandwidth;
mod blocks;
mod elementwise;
mod hyper_connection;
mod kv;
mod latent;
mod linear_attention;
mod math;
mod matmul;
mod matmul_float;
mod matmul_int8;
mod moe;
mod norm;
mod pool;
mod recurrent;
mod rope;
mod routing;
mod rows;
mod select;
mod spans;

use std::cell::RefCell;
use std::rc::Rc;

use blocks::Blocks;
pub use pool::{Job, PROBE, Pool};
pub use rows::Rows;
pub use spans::SCRATCH_BYTES as ATTENTION_SCRATCH_BYTES;

use crate::simd::vectorized;
use crate::{
    Activation, Batch, BlockId, BlockKind, CacheId, CacheLayout, Convolution, Device, DeviceError, Fill, Function,
    Gelu, INDEX_BLOCK, Isa, Latents, Matrix, Norm, Pooling, Precision, Recurrence, RecurrenceInputs, Rope, Sinkhorn,
    Softmax,
};

pub struct Cpu {
    isa: Isa,
    pub(crate) precision: Precision,
    pool: Rc<Pool>,
    pub(crate) layout: CacheLayout,
    blocks: RefCell<Blocks>,
    batch: RefCell<Batch>,
    /// What the recurrent operations of a tentative pass were given.
    journal: RefCell<Vec<recurrent::Entry>>,
}

impl Cpu {
    /// Pages and states may take `budget_bytes` together.
    pub fn new(isa: Isa, pool: Pool, layout: CacheLayout, budget_bytes: usize) -> Self {
        Self::on(isa, pool.into(), layout, budget_bytes)
    }

    /// A device on the same threads, for a second model with pages of its own.
    pub fn sibling(&self, layout: CacheLayout, budget_bytes: usize) -> Self {
        Self::on(self.isa, self.pool.clone(), layout, budget_bytes).with_precision(self.precision)
    }

    /// In the place of int8. A GPU follows its CPU.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    fn on(isa: Isa, pool: Rc<Pool>, layout: CacheLayout, budget_bytes: usize) -> Self {
        let blocks = RefCell::new(Blocks::new(budget_bytes));
        let precision = Precision::Int8;
        Self { isa, precision, pool, layout, blocks, batch: RefCell::default(), journal: RefCell::default() }
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// `work` is compiled for each instruction set, if it is inlined.
    pub(crate) fn each_row(&self, values: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        let isa = self.isa;
        self.pool.rows(values, width, |first, rows| {
            vectorized!(
                isa,
                for (row, values) in rows.chunks_exact_mut(width).enumerate() {
                    work(first + row, values);
                }
            );
        });
    }

    fn map_rows(&self, rows: usize, width: usize, work: impl Fn(usize, &mut [f32]) + Sync) -> Rows {
        let mut y = Rows::new(rows, width);
        self.update_rows(&mut y, work);
        y
    }

    fn update_rows(&self, x: &mut Rows, work: impl Fn(usize, &mut [f32]) + Sync) {
        let width = x.width();
        self.each_row(x.values_mut(), width, work);
    }
}

impl Device for Cpu {
    type Buffer = Rows;
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Selection = select::Selection;

    fn matrix(&self, matrix: Matrix) -> Result<Matrix, DeviceError> {
        Ok(matrix)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Vec<f32>, DeviceError> {
        Ok(values)
    }

    fn allocate(&self, kind: BlockKind) -> Option<BlockId> {
        self.blocks.borrow_mut().allocate(self.layout.bytes(kind), &self.pool)
    }

    fn free(&self, block: BlockId) {
        self.blocks.borrow_mut().free(block);
    }

    fn copy(&self, from: BlockId, to: BlockId) {
        let mut blocks = self.blocks.borrow_mut();
        let len = blocks.get(from).len();
        blocks.copy(from, to, 0..len);
    }

    fn save(&self, block: BlockId, bytes: &mut [u8]) -> Result<(), DeviceError> {
        bytes.copy_from_slice(self.blocks.borrow().get(block));
        Ok(())
    }

    fn load(&self, block: BlockId, bytes: &[u8]) {
        self.blocks.borrow_mut().get_mut(block).copy_from_slice(bytes);
    }

    fn begin(&self, batch: &Batch) {
        self.batch.borrow_mut().clone_from(batch);
        self.journal.take();
    }

    fn input(&self, width: usize, fill: Fill) -> Rows {
        self.map_rows(self.batch.borrow().rows(), width, fill)
    }

    fn outputs(&self, x: &Rows) -> Rows {
        let outputs = &self.batch.borrow().outputs;
        let x = x.view();
        self.map_rows(outputs.len(), x.width, |row, y| y.copy_from_slice(x.row(outputs[row] as usize)))
    }

    fn tail(&self, x: &Rows, rows: usize) -> Rows {
        let first = x.rows() - rows;
        let x = x.view();
        self.map_rows(rows, x.width, |row, y| y.copy_from_slice(x.row(first + row)))
    }

    fn reshape(&self, x: Rows, width: usize) -> Rows {
        x.reshaped(width)
    }

    fn read(&self, wanted: &mut [(&Rows, &mut Vec<f32>)]) -> Result<(), DeviceError> {
        for (x, values) in wanted {
            x.values().clone_into(values);
        }
        Ok(())
    }

    fn replay(&self, sequence: usize, tokens: usize) {
        recurrent::replay(self, sequence, tokens);
    }

    fn linear(&self, matrix: &Matrix, x: &Rows) -> Rows {
        let [y] = self.linears([matrix], x);
        y
    }

    fn linears<const N: usize>(&self, matrices: [&Matrix; N], x: &Rows) -> [Rows; N] {
        matmul::multiply_each(self, matrices, x)
    }

    fn grouped_linear(&self, matrix: &Matrix, x: &Rows) -> Rows {
        matmul::multiply_groups(self, matrix, x)
    }

    fn rms_norm(&self, x: &Rows, Norm { weights, size, epsilon }: Norm<Self>) -> Rows {
        norm::rms_norm(self, x, weights, size, epsilon)
    }

    fn add(&self, x: &mut Rows, y: &Rows, factor: f32) {
        elementwise::add(self, x, y, factor);
    }

    fn gate(&self, x: &mut Rows, gates: &Rows, activation: Activation) {
        elementwise::gate(self, x, gates, activation);
    }

    fn apply(&self, x: &mut Rows, function: Function) {
        elementwise::apply(self, x, function);
    }

    fn concat(&self, parts: &[&Rows], heads: usize) -> Rows {
        elementwise::concat(self, parts, heads)
    }

    fn rope(&self, x: &mut Rows, angles: &Rows, rope: Rope) {
        rope::rope(self, x, angles, rope);
    }

    fn layer_norm(&self, x: &Rows, [weights, bias]: [&Vec<f32>; 2], epsilon: f32) -> Rows {
        norm::layer_norm(self, x, weights, bias, epsilon)
    }

    fn bias(&self, x: &mut Rows, bias: &Vec<f32>, gelu: Option<Gelu>) {
        elementwise::bias(self, x, bias, gelu);
    }

    fn resize_heads(&self, x: &Rows, from: usize, to: usize) -> Rows {
        elementwise::resize_heads(self, x, from, to)
    }

    fn attend(&self, cache: CacheId, qkv: [&Rows; 3], softmax: Softmax<Self>) -> Rows {
        self.attention(self.layout.own(cache).kv(), qkv, softmax)
    }

    fn attend_latents(
        &self,
        window: Option<Latents<Self>>,
        paged: Option<Latents<Self>>,
        queries: &Rows,
        value_dim: usize,
        softmax: Softmax<Self>,
    ) -> Rows {
        self.latent_attention([window, paged], queries, value_dim, softmax)
    }

    fn select(
        &self,
        cache: CacheId,
        [queries, keys]: [&Rows; 2],
        weights: Option<&Rows>,
        budget: usize,
    ) -> Option<Self::Selection> {
        let cache = self.layout.own(cache).index_keys();
        self.store_index_keys(cache, keys);
        if self.batch.borrow().longest() / INDEX_BLOCK <= budget {
            return None;
        }
        Some(self.select_blocks(cache, queries, weights, budget))
    }

    fn causal_conv1d(&self, state: CacheId, x: &Rows, weights: &Vec<f32>, convolution: Convolution) -> Rows {
        recurrent::causal_conv1d(self, self.layout.own(state), x, weights, convolution)
    }

    fn pool_blocks(&self, state: CacheId, x: &Rows, bias: &Vec<f32>, pooling: Pooling) -> Rows {
        recurrent::pool_blocks(self, self.layout.own(state), x, bias, pooling)
    }

    fn recur(&self, state: CacheId, inputs: RecurrenceInputs<Self>, recurrence: Recurrence) -> Rows {
        linear_attention::recur(self, self.layout.own(state), inputs, recurrence)
    }

    fn repeat(&self, x: &Rows, streams: usize) -> Rows {
        hyper_connection::repeat(self, x, streams)
    }

    fn mix_streams(&self, x: &Rows, gates: &Rows, streams: usize) -> Rows {
        hyper_connection::mix_streams(self, x, gates, streams)
    }

    fn inject(&self, x: &mut Rows, y: &Rows, gates: &Rows) {
        hyper_connection::inject(self, x, y, gates);
    }

    fn match_streams(&self, keys: &Rows, queries: &Rows, value: &Rows) -> Rows {
        hyper_connection::match_streams(self, keys, queries, value)
    }

    fn weigh_streams(&self, logits: &mut Rows, [scales, bases]: [&Vec<f32>; 2], sinkhorn: Sinkhorn) {
        hyper_connection::weigh_streams(self, logits, scales, bases, sinkhorn);
    }

    fn read_streams(&self, x: &Rows, weights: &Rows) -> Rows {
        hyper_connection::read_streams(self, x, weights)
    }

    fn write_streams(&self, x: &mut Rows, y: &Rows, weights: &Rows) {
        hyper_connection::write_streams(self, x, y, weights);
    }
}

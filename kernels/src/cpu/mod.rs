//! The CPU as a [`Device`]. Operations run at once, on a pool of threads.

mod attention;
mod bandwidth;
mod blocks;
mod experts;
mod kv;
mod math;
mod matmul;
mod matmul_float;
mod matmul_int8;
mod pool;
mod recurrent;
mod rows;
mod select;

use std::cell::RefCell;
use std::rc::Rc;

use blocks::Blocks;
pub use experts::Choice;
use math::{dot, gelu_erf, gelu_tanh, sigmoid, silu, sum};
pub use pool::Pool;
pub use rows::Rows;

use crate::simd::vectorized;
use crate::{
    Activation, Batch, BlockId, BlockKind, Convolution, DeltaRule, Device, DeviceError, Fill, Gelu, INDEX_BLOCK, Isa,
    Layout, Matrix, Rotation,
};

pub struct Cpu {
    isa: Isa,
    pool: Rc<Pool>,
    pub(crate) layout: Layout,
    pub(crate) blocks: RefCell<Blocks>,
    batch: RefCell<Batch>,
}

impl Cpu {
    /// Pages and states may take `budget_bytes` together.
    pub fn new(isa: Isa, pool: Pool, layout: Layout, budget_bytes: usize) -> Self {
        Self::on(isa, pool.into(), layout, budget_bytes)
    }

    /// A device on the same threads, for a second model with pages of its own.
    pub fn sibling(&self, layout: Layout, budget_bytes: usize) -> Self {
        Self::on(self.isa, self.pool.clone(), layout, budget_bytes)
    }

    fn on(isa: Isa, pool: Rc<Pool>, layout: Layout, budget_bytes: usize) -> Self {
        Self { isa, pool, layout, blocks: RefCell::new(Blocks::new(budget_bytes)), batch: RefCell::default() }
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
        self.blocks.borrow_mut().copy(from, to);
    }

    fn begin(&self, batch: &Batch) {
        self.batch.borrow_mut().clone_from(batch);
    }

    fn input(&self, width: usize, fill: Fill) -> Rows {
        self.map_rows(self.batch.borrow().rows(), width, fill)
    }

    fn outputs(&self, x: &Rows) -> Rows {
        let (outputs, x) = (&self.batch.borrow().outputs, x.view());
        self.map_rows(outputs.len(), x.width, |row, y| y.copy_from_slice(x.row(outputs[row] as usize)))
    }

    fn tail(&self, x: &Rows, rows: usize) -> Rows {
        let (first, x) = (x.rows() - rows, x.view());
        self.map_rows(rows, x.width, |row, y| y.copy_from_slice(x.row(first + row)))
    }

    fn reshape(&self, x: Rows, width: usize) -> Rows {
        x.reshaped(width)
    }

    fn read(&self, x: Option<&Rows>, values: &mut Vec<f32>) -> Result<(), DeviceError> {
        x.map_or(&[][..], Rows::values).clone_into(values);
        Ok(())
    }

    fn linear(&self, matrix: &Matrix, x: &Rows) -> Rows {
        let [y] = self.linears([matrix], x);
        y
    }

    fn linears<const N: usize>(&self, matrices: [&Matrix; N], x: &Rows) -> [Rows; N] {
        matmul::multiply_each(self, matrices, x)
    }

    fn norm(&self, x: &Rows, weights: &Vec<f32>, size: usize, epsilon: f32) -> Rows {
        assert!(x.width().is_multiple_of(weights.len()) && weights.len().is_multiple_of(size));
        let (rows, x) = (x.rows(), x.view());
        self.map_rows(
            rows,
            x.width,
            #[inline(always)]
            |row, y| {
                for ((y, x), weights) in
                    y.chunks_exact_mut(size).zip(x.row(row).chunks_exact(size)).zip(weights.chunks_exact(size).cycle())
                {
                    let factor = (dot(x, x) / size as f32 + epsilon).sqrt().recip();
                    for ((y, x), weight) in y.iter_mut().zip(x).zip(weights) {
                        *y = x * factor * weight;
                    }
                }
            },
        )
    }

    fn add(&self, x: &mut Rows, y: &Rows, factor: f32) {
        assert_eq!(x.width(), y.width());
        let y = y.view();
        self.update_rows(
            x,
            #[inline(always)]
            |row, x| {
                for (x, y) in x.iter_mut().zip(y.row(row)) {
                    *x += factor * y;
                }
            },
        );
    }

    fn gate(&self, x: &mut Rows, gates: &Rows, activation: Activation) {
        assert!([1, x.width()].contains(&gates.width()));
        let (gates, is_silu) = (gates.view(), activation == Activation::Silu);
        self.update_rows(
            x,
            #[inline(always)]
            |row, x| match *gates.row(row) {
                [gate] => {
                    let factor = if is_silu { silu(gate) } else { sigmoid(gate) };
                    x.iter_mut().for_each(|x| *x *= factor);
                }
                ref gates => {
                    for (x, &gate) in x.iter_mut().zip(gates) {
                        *x *= sigmoid(gate) * if is_silu { gate } else { 1.0 };
                    }
                }
            },
        );
    }

    fn silu(&self, x: &mut Rows, factor: f32) {
        self.update_rows(
            x,
            #[inline(always)]
            |_, x| {
                for x in x {
                    *x = silu(factor * *x);
                }
            },
        );
    }

    fn rotate(&self, x: &mut Rows, angles: &Rows, rotation: Rotation) {
        assert!(angles.width() <= rotation.head_dim && x.width().is_multiple_of(rotation.head_dim));
        let (pairs, angles) = (angles.width() / 2, angles.view());
        self.update_rows(
            x,
            #[inline(always)]
            |row, x| {
                let (cosines, sines) = angles.row(row).split_at(pairs);
                for head in x.chunks_exact_mut(rotation.head_dim) {
                    if rotation.adjacent {
                        for (([a, b], cos), sin) in head.as_chunks_mut().0.iter_mut().zip(cosines).zip(sines) {
                            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                        }
                    } else {
                        let (first, second) = head.split_at_mut(pairs);
                        for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cosines).zip(sines) {
                            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                        }
                    }
                }
            },
        );
    }

    fn layer_norm(&self, x: &Rows, [weights, bias]: [&Vec<f32>; 2], epsilon: f32) -> Rows {
        assert!(weights.len() == x.width() && bias.len() == x.width());
        let (rows, x) = (x.rows(), x.view());
        self.map_rows(
            rows,
            x.width,
            #[inline(always)]
            |row, y| {
                let mean = sum(x.row(row)) / x.width as f32;
                for (y, x) in y.iter_mut().zip(x.row(row)) {
                    *y = x - mean;
                }
                let factor = (dot(y, y) / x.width as f32 + epsilon).sqrt().recip();
                for ((y, weight), bias) in y.iter_mut().zip(weights).zip(bias) {
                    *y = *y * factor * weight + bias;
                }
            },
        )
    }

    fn bias(&self, x: &mut Rows, bias: &Vec<f32>, gelu: Option<Gelu>) {
        assert_eq!(x.width(), bias.len());
        self.update_rows(
            x,
            #[inline(always)]
            |_, x| {
                for (x, bias) in x.iter_mut().zip(bias) {
                    *x += bias;
                }
                match gelu {
                    Some(Gelu::Tanh) => {
                        for x in x {
                            *x = gelu_tanh(*x);
                        }
                    }
                    Some(Gelu::Erf) => {
                        for x in x {
                            *x = gelu_erf(*x);
                        }
                    }
                    None => {}
                }
            },
        );
    }

    fn resize_heads(&self, x: &Rows, from: usize, to: usize) -> Rows {
        assert!(x.width().is_multiple_of(from));
        let (rows, x, kept) = (x.rows(), x.view(), from.min(to));
        self.map_rows(rows, x.width / from * to, |row, y| {
            for (y, x) in y.chunks_exact_mut(to).zip(x.row(row).chunks_exact(from)) {
                y[..kept].copy_from_slice(&x[..kept]);
                y[kept..].fill(0.0);
            }
        })
    }

    fn attend(&self, layer: usize, [q, k, v]: [&Rows; 3], scale: f32, selection: Option<&Self::Selection>) -> Rows {
        self.store_kv(layer, k, v);
        self.attention(layer, q, scale, selection)
    }

    fn select(&self, layer: usize, queries: &Rows, keys: &Rows, budget: usize) -> Option<Self::Selection> {
        self.store_index_keys(layer, keys);
        (self.batch.borrow().longest() / INDEX_BLOCK > budget).then(|| self.select_blocks(layer, queries, budget))
    }

    fn convolve(&self, x: &Rows, weights: &Vec<f32>, convolution: Convolution) -> Rows {
        self.convolution(x, weights, convolution)
    }

    fn delta_rule(&self, qkv: &Rows, alpha_beta: [&Rows; 2], [rate, bias]: [&Vec<f32>; 2], rule: DeltaRule) -> Rows {
        self.delta(qkv, alpha_beta, [rate, bias], rule)
    }

    fn repeat(&self, x: &Rows, streams: usize) -> Rows {
        let (rows, x) = (x.rows(), x.view());
        self.map_rows(rows, streams * x.width, |row, y| {
            y.chunks_exact_mut(x.width).for_each(|y| y.copy_from_slice(x.row(row)))
        })
    }

    fn mix_streams(&self, x: &Rows, gates: &Rows, streams: usize) -> Rows {
        assert_eq!(x.width(), gates.width());
        let (rows, width, x, gates) = (x.rows(), x.width() / streams, x.view(), gates.view());
        self.map_rows(
            rows,
            width,
            #[inline(always)]
            |row, y| {
                y.fill(0.0);
                for (x, gates) in x.row(row).chunks_exact(width).zip(gates.row(row).chunks_exact(width)) {
                    for ((y, x), &gate) in y.iter_mut().zip(x).zip(gates) {
                        *y += sigmoid(gate) * x * (streams as f32).recip();
                    }
                }
            },
        )
    }

    fn inject(&self, x: &mut Rows, y: &Rows, gates: &Rows) {
        assert_eq!(x.width(), gates.width() * y.width());
        let (y, gates) = (y.view(), gates.view());
        self.update_rows(
            x,
            #[inline(always)]
            |row, x| {
                for (x, gate) in x.chunks_exact_mut(y.width).zip(gates.row(row)) {
                    let factor = 2.0 * sigmoid(gate / gates.width as f32);
                    for (x, y) in x.iter_mut().zip(y.row(row)) {
                        *x += factor * y;
                    }
                }
            },
        );
    }

    fn match_streams(&self, keys: &Rows, queries: &Rows, value: &Rows) -> Rows {
        assert!(keys.width() == queries.width() && keys.width().is_multiple_of(value.width()));
        let (rows, width, keys, queries, value) =
            (keys.rows(), value.width(), keys.view(), queries.view(), value.view());
        self.map_rows(
            rows,
            keys.width,
            #[inline(always)]
            |row, y| {
                for (stream, y) in y.chunks_exact_mut(width).enumerate() {
                    let part = stream * width..(stream + 1) * width;
                    let score = dot(&keys.row(row)[part.clone()], &queries.row(row)[part]) / (width as f32).sqrt();
                    let factor = sigmoid(score.abs().sqrt().copysign(score));
                    for (y, value) in y.iter_mut().zip(value.row(row)) {
                        *y = factor * value;
                    }
                }
            },
        )
    }
}

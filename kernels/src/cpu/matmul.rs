//! Splits matrix products into tasks.
//!
//! An output is summed in the same order whatever else is in the batch, and however the work is split.

use std::ops::Range;

use super::pool::Disjoint;
use super::rows::{Int8Group, View};
use super::{Cpu, Rows, matmul_float, matmul_int8};
use crate::Matrix;
use crate::quant::Visitor;
use crate::quant::block::Block;
use crate::simd::{Element, Isa, MAX_LANES, with_simd};

/// A matrix, and the rows of the input that it multiplies.
pub(super) struct Product<'a> {
    pub matrix: &'a Matrix,
    pub tokens: &'a [u32],
}

/// Some rows of a matrix, times some tokens.
pub(super) struct Task<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
    pub tokens: &'a [u32],
    pub floats: View<'a>,
    pub groups: &'a [Int8Group],
    isa: Isa,
    out: &'a Disjoint<'a, f32>,
    /// The row of `out` for the first token.
    first_output: usize,
}

impl Task<'_> {
    /// Where the products of `tokens[token]` with some of this task's rows go.
    #[inline(always)]
    pub fn out(&mut self, token: usize, rows: Range<usize>) -> &mut [f32] {
        assert!(token < self.tokens.len() && self.rows.start <= rows.start && rows.end <= self.rows.end);
        // SAFETY: no other task has this token and any of these rows.
        unsafe { self.out.part((self.first_output + token) * self.matrix.rows() + rows.start, rows.len()) }
    }
}

impl Visitor for Task<'_> {
    type Output = ();

    fn float<E: Element>(mut self) {
        with_simd!(self.isa, |simd| matmul_float::multiply::<_, E>(simd, &mut self));
    }

    fn block<B: Block>(mut self) {
        with_simd!(self.isa, |simd| matmul_int8::multiply::<_, B>(simd, &mut self));
    }
}

/// The activations that one task works on should stay in the L2 cache.
const ACTIVATION_BYTES: usize = 384 << 10;
/// Tasks for each thread: enough to even out their ends, few enough that each streams a long run of weights.
const TASKS_PER_THREAD: usize = 4;
const LEAST_TASK_PRODUCTS: usize = 64 << 10;

/// The output has a row for each token of each product, in order. All matrices have one shape.
pub(super) fn multiply(cpu: &Cpu, x: &Rows, products: &[Product]) -> Rows {
    let (rows, cols) = (products[0].matrix.rows(), x.width());
    assert!(products.iter().all(|product| (product.matrix.rows(), product.matrix.cols()) == (rows, cols)));
    let quantized = products.iter().any(|product| !product.matrix.format().is_float());
    let (floats, groups) = (x.view(), if quantized { x.groups(cpu) } else { &[] });

    let most_tokens = (ACTIVATION_BYTES / (cols * if quantized { 2 } else { 4 })).max(32).next_multiple_of(8);
    let (mut blocks, mut outputs) = (Vec::with_capacity(products.len()), 0);
    for product in products {
        for tokens in product.tokens.chunks(most_tokens) {
            blocks.push((product.matrix, tokens, outputs));
            outputs += tokens.len();
        }
    }
    let worthwhile = (outputs * rows * cols).div_ceil(LEAST_TASK_PRODUCTS);
    let wanted = (TASKS_PER_THREAD * cpu.pool.threads() * if outputs > 64 { 4 } else { 1 }).min(worthwhile);
    let step = rows.div_ceil(wanted.div_ceil(blocks.len())).next_multiple_of(MAX_LANES);
    let (pieces, isa) = (rows.div_ceil(step), cpu.isa);

    let mut y = Rows::new(outputs, rows);
    let out = &Disjoint::new(y.values_mut());
    cpu.pool.run(blocks.len() * pieces, &|task| {
        let ((matrix, tokens, first_output), first) = (blocks[task / pieces], task % pieces * step);
        let rows = first..rows.min(first + step);
        matrix.format().visit(Task { matrix, rows, tokens, floats, groups, isa, out, first_output });
    });
    y
}

//! Splits matrix products into tasks.
//!
//! An output is summed in the same order whatever else is in the batch, and however the work is split.

use std::marker::PhantomData;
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
    /// Where the products with some of this task's rows go.
    #[inline(always)]
    pub fn out(&mut self, rows: Range<usize>) -> Outputs<'_> {
        assert!(self.rows.start <= rows.start && rows.start <= rows.end && rows.end <= self.rows.end);
        let tokens = self.tokens.len();
        let stride = self.matrix.rows();
        let start = self.out.start_of(self.first_output * stride, tokens * stride).wrapping_add(rows.start);
        Outputs { start, stride, tokens, len: rows.len(), borrow: PhantomData }
    }
}

pub(super) struct Outputs<'a> {
    start: *mut f32,
    stride: usize,
    tokens: usize,
    len: usize,
    borrow: PhantomData<&'a mut f32>,
}

impl Outputs<'_> {
    #[inline(always)]
    pub fn of(&mut self, token: usize) -> &mut [f32] {
        assert!(token < self.tokens);
        // SAFETY: these are in bounds, and no other task has this token and any of these rows.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(token * self.stride), self.len) }
    }
}

impl Visitor for Task<'_> {
    type Output = ();

    fn float<E: Element>(mut self) {
        with_simd!(self.isa, |simd| matmul_float::multiply::<_, E>(simd, &mut self));
    }

    fn block<B: Block>(mut self) {
        if self.groups.is_empty() {
            return matmul_float::multiply_decoded(&mut self);
        }
        with_simd!(self.isa, |simd| matmul_int8::multiply::<_, B>(simd, &mut self));
    }
}

/// Rows as tasks read them. `groups` is empty unless some matrix takes them as int8.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    floats: View<'a>,
    groups: &'a [Int8Group],
}

impl<'a> Input<'a> {
    pub fn new(cpu: &Cpu, x: &'a Rows, readers: &[&Matrix]) -> Self {
        let is_rounded = readers.iter().any(|matrix| cpu.precision.rounds_for(matrix.format()));
        Self { floats: x.view(), groups: if is_rounded { x.groups(cpu) } else { &[] } }
    }

    /// The most tokens for one task: their activations should stay in the L2 cache.
    pub fn max_tokens(self) -> usize {
        ((384 << 10) / (self.floats.width * if self.groups.is_empty() { 4 } else { 2 })).max(32).next_multiple_of(24)
    }
}

/// Enough to even out the threads' ends.
const TASKS_PER_THREAD: usize = 16;
const MIN_TASK_PRODUCTS: usize = 32 << 10;

/// `y` has a row for each token of each product, in order. All matrices have one shape.
pub(super) fn multiply(cpu: &Cpu, x: Input, products: &[Product], y: &mut [f32]) {
    let job = Job::new(cpu.isa, x, products, y, TASKS_PER_THREAD * cpu.pool.threads());
    cpu.pool.run(job.tasks(), &|task| job.run(task));
}

/// Each matrix times every row of `x`, with no barrier between them.
pub(super) fn multiply_each<const N: usize>(cpu: &Cpu, matrices: [&Matrix; N], x: &Rows) -> [Rows; N] {
    let input = Input::new(cpu, x, &matrices);
    let tokens = &Vec::from_iter(0..x.rows() as u32);
    let all_rows = matrices.iter().map(|matrix| matrix.rows()).sum();
    let mut matrix = matrices.into_iter();
    let mut outputs = matrices.map(|matrix| Rows::new(x.rows(), matrix.rows()));
    let jobs = outputs.each_mut().map(|y| {
        let matrix = matrix.next().expect("there is one for each output");
        let tasks = (TASKS_PER_THREAD * cpu.pool.threads() * matrix.rows()).div_ceil(all_rows);
        Job::new(cpu.isa, input, &[Product { matrix, tokens }], y.values_mut(), tasks)
    });
    cpu.pool.run(jobs.iter().map(Job::tasks).sum(), &|mut task| {
        for job in &jobs {
            match task.checked_sub(job.tasks()) {
                Some(later) => task = later,
                None => return job.run(task),
            }
        }
    });
    drop(jobs);
    outputs
}

/// See [`Device::grouped_linear`](crate::Device::grouped_linear).
pub(super) fn multiply_groups(cpu: &Cpu, matrix: &Matrix, x: &Rows) -> Rows {
    let groups = x.width() / matrix.cols();
    let rows = matrix.rows() / groups;
    assert!(groups * matrix.cols() == x.width() && groups * rows == matrix.rows() && rows.is_multiple_of(MAX_LANES));
    let mut input = Input::new(cpu, x, &[matrix]);
    input.floats.width = matrix.cols();
    let mut inputs = Vec::new();
    for group in 0..groups {
        inputs.extend((0..x.rows()).map(|token| (token * groups + group) as u32));
    }
    let mut blocks = Vec::new();
    for (group, tokens) in inputs.chunks(x.rows()).enumerate() {
        for (number, tokens) in tokens.chunks(input.max_tokens()).enumerate() {
            let first_output = number * input.max_tokens();
            blocks.push(TokenBlock { matrix, first_row: group * rows, tokens, first_output });
        }
    }
    let mut y = Rows::new(x.rows(), matrix.rows());
    let job = Job::of_blocks(cpu.isa, input, blocks, rows, y.values_mut(), TASKS_PER_THREAD * cpu.pool.threads());
    cpu.pool.run(job.tasks(), &|task| job.run(task));
    y
}

/// A matrix, or a group of its rows, and some of its tokens.
#[derive(Clone, Copy)]
struct TokenBlock<'a> {
    matrix: &'a Matrix,
    first_row: usize,
    tokens: &'a [u32],
    first_output: usize,
}

/// Products of one shape, cut into tasks.
struct Job<'a> {
    isa: Isa,
    x: Input<'a>,
    blocks: Vec<TokenBlock<'a>>,
    /// The rows of one block and of one task, and the tasks of one block.
    rows: usize,
    step: usize,
    pieces: usize,
    out: Disjoint<'a, f32>,
}

impl<'a> Job<'a> {
    fn new(isa: Isa, x: Input<'a>, products: &[Product<'a>], y: &'a mut [f32], wanted_tasks: usize) -> Self {
        let rows = products[0].matrix.rows();
        let cols = x.floats.width;
        assert!(products.iter().all(|product| (product.matrix.rows(), product.matrix.cols()) == (rows, cols)));
        let mut blocks = Vec::with_capacity(products.len());
        let mut outputs = 0;
        for product in products {
            for tokens in product.tokens.chunks(x.max_tokens()) {
                blocks.push(TokenBlock { matrix: product.matrix, first_row: 0, tokens, first_output: outputs });
                outputs += tokens.len();
            }
        }
        assert_eq!(y.len(), outputs * rows);
        Self::of_blocks(isa, x, blocks, rows, y, wanted_tasks)
    }

    fn of_blocks(
        isa: Isa,
        x: Input<'a>,
        blocks: Vec<TokenBlock<'a>>,
        rows: usize,
        y: &'a mut [f32],
        wanted_tasks: usize,
    ) -> Self {
        let tasks = wanted_tasks.min((y.len() * x.floats.width).div_ceil(MIN_TASK_PRODUCTS));
        let panels = (y.len() / rows).div_ceil(blocks.len()).min(2);
        let unit = if x.groups.is_empty() { matmul_float::ROWS } else { MAX_LANES * panels };
        let step = rows.div_ceil(tasks.div_ceil(blocks.len())).next_multiple_of(unit);
        Self { isa, x, blocks, rows, step, pieces: rows.div_ceil(step), out: Disjoint::new(y) }
    }

    fn tasks(&self) -> usize {
        self.blocks.len() * self.pieces
    }

    fn run(&self, task: usize) {
        let TokenBlock { matrix, first_row, tokens, first_output } = self.blocks[task / self.pieces];
        let first = task % self.pieces * self.step;
        let rows = first_row + first..first_row + self.rows.min(first + self.step);
        let Input { floats, groups } = self.x;
        let task = Task { matrix, rows, tokens, floats, groups, isa: self.isa, out: &self.out, first_output };
        matrix.visit(task);
    }
}

//! Layers that carry a state from token to token: short convolutions and the delta rule.

use std::ops::Range;

use super::blocks::Blocks;
use super::math::{dot, exp, sigmoid, silu};
use super::pool::Disjoint;
use super::rows::View;
use super::{Cpu, Rows};
use crate::batch::Run;
use crate::simd::vectorized;
use crate::{CacheId, Convolution, DeltaRule};

/// An operation of a tentative pass.
pub(super) struct Entry {
    /// In the state.
    place: Range<usize>,
    x: Rows,
    /// `None` for a convolution.
    delta_rule: Option<Gates>,
}

/// How fast each head of each row forgets, and how strongly it writes.
struct Gates {
    rule: DeltaRule,
    decays: Rows,
    strengths: Rows,
}

pub(super) fn replay(cpu: &Cpu, tokens: usize) {
    let mut blocks = cpu.blocks.borrow_mut();
    for Entry { place, x, delta_rule } in cpu.journal.take() {
        let state = blocks.state(Some(cpu.batch.borrow().tentative_state()), place);
        match delta_rule {
            Some(gates) => {
                advance(cpu, state, x.view(), &gates, 0..tokens, false, &mut Rows::new(tokens, gates.width()))
            }
            None => remember(state, x.view(), 0..tokens),
        }
    }
}

/// Takes a run's part of the state through its rows, stopping wherever it is to be saved.
fn advance_and_save(
    blocks: &mut Blocks,
    run: &Run,
    place: Range<usize>,
    mut work: impl FnMut(&mut [f32], Range<usize>),
) {
    let mut first = run.rows.start;
    for &(row, saved) in &run.saves {
        work(blocks.state(run.state, place.clone()), first..row + 1);
        blocks.copy(run.state.expect("it has just been used"), saved, 4 * place.start..4 * place.end);
        first = row + 1;
    }
    work(blocks.state(run.state, place), first..run.rows.end);
}

pub(super) fn causal_conv1d(cpu: &Cpu, state: CacheId, x: &Rows, weights: &[f32], convolution: Convolution) -> Rows {
    let batch = &*cpu.batch.borrow();
    let mut blocks = cpu.blocks.borrow_mut();
    let width = x.width();
    let history = convolution.history();
    let place = state.state(history * width);
    if batch.is_tentative {
        let x = Rows::copied(x.values(), width);
        cpu.journal.borrow_mut().push(Entry { place: place.clone(), x, delta_rule: None });
    }
    let x = x.view();
    assert_eq!(weights.len(), convolution.kernel * width);
    let mut y = Rows::new(batch.rows(), width);
    for run in &batch.runs {
        let earlier = &*blocks.state(run.state, place.clone());
        // The earlier inputs, followed by the new ones.
        let input = |at: usize| match at.checked_sub(history) {
            Some(new) => x.row(run.rows.start + new),
            None => &earlier[at * width..][..width],
        };
        cpu.each_row(
            &mut y.values_mut()[run.rows.start * width..run.rows.end * width],
            width,
            #[inline(always)]
            |row, y| {
                y.fill(0.0);
                for (tap, weights) in weights.chunks_exact(width).enumerate() {
                    for ((y, weight), x) in y.iter_mut().zip(weights).zip(input(row + tap * convolution.dilation)) {
                        *y += weight * x;
                    }
                }
                if convolution.silu {
                    for y in y {
                        *y = silu(*y);
                    }
                }
            },
        );
        if !batch.is_tentative {
            advance_and_save(&mut blocks, run, place.clone(), |past, rows| remember(past, x, rows));
        }
    }
    y
}

/// Pushes these rows into a convolution's latest inputs.
fn remember(past: &mut [f32], x: View, rows: Range<usize>) {
    let history = past.len() / x.width;
    let fresh = rows.len().min(history);
    past.copy_within(fresh * x.width.., 0);
    for (row, past) in (rows.end - fresh..).zip(past[(history - fresh) * x.width..].chunks_exact_mut(x.width)) {
        past.copy_from_slice(x.row(row));
    }
}

impl Gates {
    fn new(cpu: &Cpu, [alpha, beta]: [&Rows; 2], [rate, bias]: [&[f32]; 2], rule: DeltaRule) -> Self {
        let rows = alpha.rows();
        let alpha = alpha.view();
        let beta = beta.view();
        let decays = cpu.map_rows(rows, rule.value_heads, |row, decays| {
            for (head, decay) in decays.iter_mut().enumerate() {
                let time = alpha.row(row)[head] + bias[head];
                let softplus = if time > 20.0 { time } else { time.exp().ln_1p() };
                *decay = exp(rate[head] * softplus);
            }
        });
        let strengths = cpu.map_rows(rows, rule.value_heads, |row, strengths| {
            for (strength, &beta) in strengths.iter_mut().zip(beta.row(row)) {
                *strength = sigmoid(beta);
            }
        });
        Self { rule, decays, strengths }
    }

    fn width(&self) -> usize {
        self.rule.value_heads * self.rule.value_dim
    }
}

pub(super) fn delta_rule(
    cpu: &Cpu,
    state: CacheId,
    qkv: &Rows,
    alpha_beta: [&Rows; 2],
    rate_bias: [&[f32]; 2],
    rule: DeltaRule,
) -> Rows {
    let batch = &*cpu.batch.borrow();
    let mut blocks = cpu.blocks.borrow_mut();
    let gates = Gates::new(cpu, alpha_beta, rate_bias, rule);
    assert_eq!(qkv.width(), 2 * rule.key_heads * rule.key_dim + gates.width());
    let place = state.state(rule.state_floats());
    let mut y = Rows::new(qkv.rows(), gates.width());
    for run in &batch.runs {
        advance_and_save(&mut blocks, run, place.clone(), |state, rows| {
            advance(cpu, state, qkv.view(), &gates, rows, batch.is_tentative, &mut y);
        });
    }
    if batch.is_tentative {
        let x = Rows::copied(qkv.values(), qkv.width());
        cpu.journal.borrow_mut().push(Entry { place, x, delta_rule: Some(gates) });
    }
    y
}

/// A task takes one head's columns through all the rows, so that they stay in the L1 cache. The sums are then the same
/// for a prompt as for its tokens one by one.
fn advance(cpu: &Cpu, state: &mut [f32], qkv: View, gates: &Gates, rows: Range<usize>, on_copy: bool, y: &mut Rows) {
    let isa = cpu.isa;
    let rule = gates.rule;
    let width = gates.width();
    let columns = if rule.value_dim.is_multiple_of(64) { 64 } else { 8 };
    assert!(rule.value_dim.is_multiple_of(columns));
    let decays = gates.decays.view();
    let strengths = gates.strengths.view();
    let out = Disjoint::new(y.values_mut());
    cpu.pool.pieces(state, columns * rule.key_dim, |task, state| {
        let column = task * columns;
        let head = column / rule.value_dim;
        let mut copy = on_copy.then(|| Rows::copied(state, columns));
        let state = copy.as_mut().map_or(state, Rows::values_mut);
        for row in rows.clone() {
            let token = Token::new(qkv, row, rule, column, decays.row(row)[head], strengths.row(row)[head]);
            // SAFETY: each task has its own columns.
            let out = unsafe { out.part(row * width + column, columns) };
            vectorized!(isa, if columns == 64 { token.step::<64>(state, out) } else { token.step::<8>(state, out) });
        }
    });
}

/// What one token gives one head.
struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    values: &'a [f32],
    decay: f32,
    strength: f32,
}

impl<'a> Token<'a> {
    fn new(qkv: View<'a>, row: usize, rule: DeltaRule, column: usize, decay: f32, strength: f32) -> Self {
        let row = qkv.row(row);
        let key_head = column / rule.value_dim % rule.key_heads;
        let part = |index: usize| &row[index * rule.key_dim..][..rule.key_dim];
        let values = &row[2 * rule.key_heads * rule.key_dim + column..];
        Self { query: part(key_head), key: part(rule.key_heads + key_head), values, decay, strength }
    }

    /// `state` is `[key_dim][N]`. The lengths of the query and the key are divided out of the sums.
    #[inline(always)]
    fn step<const N: usize>(&self, state: &mut [f32], out: &mut [f32]) {
        let key_scale = (dot(self.key, self.key) + 1e-6).sqrt().recip();
        let query_scale = ((dot(self.query, self.query) + 1e-6) * self.query.len() as f32).sqrt().recip();
        let state = state.as_chunks_mut::<N>().0;
        let values = &self.values[..N];
        let mut change = [0.0; N];
        let mut recalled = [0.0; N];
        for (state, key) in state.iter().zip(self.key) {
            for j in 0..N {
                change[j] += key * state[j];
            }
        }
        for j in 0..N {
            change[j] = self.strength * key_scale * (values[j] - self.decay * key_scale * change[j]);
        }
        for ((state, key), query) in state.iter_mut().zip(self.key).zip(self.query) {
            for j in 0..N {
                state[j] = self.decay * state[j] + key * change[j];
                recalled[j] += query * state[j];
            }
        }
        for (out, recalled) in out.iter_mut().zip(recalled) {
            *out = query_scale * recalled;
        }
    }
}

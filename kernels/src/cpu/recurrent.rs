//! Layers that carry a state from token to token: short convolutions and the delta rule.

use super::math::{dot, exp, sigmoid, silu};
use super::pool::Disjoint;
use super::rows::View;
use super::{Cpu, Rows};
use crate::simd::vectorized;
use crate::{CacheId, Convolution, DeltaRule};

pub(super) fn causal_conv1d(cpu: &Cpu, state: CacheId, x: &Rows, weights: &[f32], convolution: Convolution) -> Rows {
    let batch = &*cpu.batch.borrow();
    let mut blocks = cpu.blocks.borrow_mut();
    let width = x.width();
    let x = x.view();
    let history = convolution.history();
    assert_eq!(weights.len(), convolution.kernel * width);
    let mut y = Rows::new(batch.rows(), width);
    for run in &batch.runs {
        let past = blocks.state(run.state, state.state(history * width));
        let earlier = &*past;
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
        let fresh = run.rows.len().min(history);
        past.copy_within(fresh * width.., 0);
        for (row, past) in (run.rows.end - fresh..).zip(past[(history - fresh) * width..].chunks_exact_mut(width)) {
            past.copy_from_slice(x.row(row));
        }
    }
    y
}

/// A task takes one head's columns through the whole chunk of tokens, so that they stay in the L1 cache. The sums
/// are then the same for a prompt as for its tokens one by one.
pub(super) fn delta_rule(
    cpu: &Cpu,
    state: CacheId,
    qkv: &Rows,
    [alpha, beta]: [&Rows; 2],
    [rate, bias]: [&[f32]; 2],
    rule: DeltaRule,
) -> Rows {
    let batch = &*cpu.batch.borrow();
    let mut blocks = cpu.blocks.borrow_mut();
    let isa = cpu.isa;
    let width = rule.value_heads * rule.value_dim;
    let columns = if rule.value_dim.is_multiple_of(64) { 64 } else { 8 };
    assert!(qkv.width() == 2 * rule.key_heads * rule.key_dim + width && rule.value_dim.is_multiple_of(columns));
    let mut y = Rows::new(qkv.rows(), width);
    let qkv = qkv.view();
    let alpha = alpha.view();
    let beta = beta.view();
    let out = Disjoint::new(y.values_mut());
    for run in &batch.runs {
        let state = blocks.state(run.state, state.state(rule.state_floats()));
        cpu.pool.pieces(state, columns * rule.key_dim, |task, state| {
            let column = task * columns;
            let head = task * columns / rule.value_dim;
            for row in run.rows.clone() {
                let time = alpha.row(row)[head] + bias[head];
                let softplus = if time > 20.0 { time } else { time.exp().ln_1p() };
                let token =
                    Token::new(qkv, row, rule, column, exp(rate[head] * softplus), sigmoid(beta.row(row)[head]));
                // SAFETY: each task has its own columns.
                let out = unsafe { out.part(row * width + column, columns) };
                vectorized!(
                    isa,
                    if columns == 64 { token.step::<64>(state, out) } else { token.step::<8>(state, out) }
                );
            }
        });
    }
    y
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

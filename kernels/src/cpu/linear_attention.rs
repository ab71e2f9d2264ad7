//! The recurrences of DeltaNet and Mamba-2.

use std::ops::Range;

use super::math::{dot, exp, sigmoid, softplus};
use super::pool::Disjoint;
use super::recurrent::{Entry, advance_and_save};
use super::rows::View;
use super::{Cpu, Rows};
use crate::simd::vectorized;
use crate::{CacheId, Recurrence, RecurrenceInputs, Rule};

/// How fast each head of each row forgets, and how strongly it writes.
pub(super) struct Gates {
    recurrence: Recurrence,
    decays: Rows,
    strengths: Rows,
}

impl Gates {
    fn new(cpu: &Cpu, inputs: &RecurrenceInputs<Cpu>, recurrence: Recurrence) -> Self {
        let &RecurrenceInputs { rate, bias, .. } = inputs;
        let rows = inputs.alpha.rows();
        let alpha = inputs.alpha.view();
        let beta = inputs.beta.map(Rows::view);
        assert_eq!(alpha.width, recurrence.value_heads * recurrence.decays());
        let decays = cpu.map_rows(rows, alpha.width, |row, decays| {
            for (at, decay) in decays.iter_mut().enumerate() {
                let time = alpha.row(row)[at] + bias[at];
                *decay = exp(match recurrence.rule {
                    Rule::ChannelDelta { lower_bound } => lower_bound * sigmoid(-rate[at / recurrence.key_dim] * time),
                    Rule::Delta | Rule::Mamba => rate[at] * softplus(time),
                });
            }
        });
        let strengths = cpu.map_rows(rows, recurrence.value_heads, |row, strengths| {
            for (head, strength) in strengths.iter_mut().enumerate() {
                *strength = match beta {
                    Some(beta) => sigmoid(beta.row(row)[head]),
                    None => softplus(alpha.row(row)[head] + bias[head]),
                };
            }
        });
        Self { recurrence, decays, strengths }
    }

    pub fn width(&self) -> usize {
        self.recurrence.value_heads * self.recurrence.value_dim
    }
}

pub(super) fn recur(cpu: &Cpu, state: CacheId, inputs: RecurrenceInputs<Cpu>, recurrence: Recurrence) -> Rows {
    let batch = &*cpu.batch.borrow();
    let mut blocks = cpu.blocks.borrow_mut();
    let gates = Gates::new(cpu, &inputs, recurrence);
    let qkv = inputs.qkv.view();
    assert_eq!(qkv.width, recurrence.channels());
    let place = state.state(recurrence.state_floats());
    let mut y = Rows::new(batch.rows(), gates.width());
    for run in &batch.runs {
        advance_and_save(&mut blocks, run, place.clone(), |state, rows| {
            advance(cpu, state, qkv, &gates, rows, run.is_tentative, &mut y);
        });
    }
    if let Some(skip) = inputs.skip {
        let dim = recurrence.value_dim;
        cpu.update_rows(
            &mut y,
            #[inline(always)]
            |row, y| {
                let values = &qkv.row(row)[qkv.width - y.len()..];
                for ((y, values), skip) in y.chunks_exact_mut(dim).zip(values.chunks_exact(dim)).zip(skip) {
                    for (y, value) in y.iter_mut().zip(values) {
                        *y += skip * value;
                    }
                }
            },
        );
    }
    if batch.has_tentative_run() {
        let x = Rows::copied(inputs.qkv.values(), qkv.width);
        cpu.journal.borrow_mut().push(Entry { place, x, gates: Some(gates) });
    }
    y
}

/// A task takes one head's columns through all the rows, so that they stay in the L1 cache. The sums are then the same
/// for a prompt as for its tokens one by one.
pub(super) fn advance(
    cpu: &Cpu,
    state: &mut [f32],
    qkv: View,
    gates: &Gates,
    rows: Range<usize>,
    on_copy: bool,
    y: &mut Rows,
) {
    let isa = cpu.isa;
    let recurrence = gates.recurrence;
    let Recurrence { key_heads, group, key_dim, value_dim, .. } = recurrence;
    let width = gates.width();
    let columns = if value_dim.is_multiple_of(64) { 64 } else { 8 };
    assert!(value_dim.is_multiple_of(columns));
    let decays = gates.decays.view();
    let strengths = gates.strengths.view();
    let out = Disjoint::new(y.values_mut());
    cpu.pool.pieces(state, columns * key_dim, |task, state| {
        let column = task * columns;
        let head = column / value_dim;
        let key_head = head / group % key_heads;
        let mut copy = on_copy.then(|| Rows::copied(state, columns));
        let state = copy.as_mut().map_or(state, Rows::values_mut);
        for row in rows.clone() {
            let token = Token {
                rule: recurrence.rule,
                query: &qkv.row(row)[key_head * key_dim..][..key_dim],
                key: &qkv.row(row)[(key_heads + key_head) * key_dim..][..key_dim],
                values: &qkv.row(row)[2 * key_heads * key_dim + column..],
                decays: &decays.row(row)[head * recurrence.decays()..][..recurrence.decays()],
                strength: strengths.row(row)[head],
            };
            // SAFETY: each task has its own columns.
            let out = unsafe { out.part(row * width + column, columns) };
            vectorized!(isa, if columns == 64 { token.step::<64>(state, out) } else { token.step::<8>(state, out) });
        }
    });
}

/// What one token gives one head.
struct Token<'a> {
    rule: Rule,
    query: &'a [f32],
    key: &'a [f32],
    values: &'a [f32],
    /// One for each channel of the key, or one for all.
    decays: &'a [f32],
    strength: f32,
}

impl Token<'_> {
    #[inline(always)]
    fn decay(&self, channel: usize) -> f32 {
        self.decays[channel.min(self.decays.len() - 1)]
    }

    /// `state` is `[key_dim][N]`. The delta rule divides the lengths of the query and the key out of the sums.
    #[inline(always)]
    fn step<const N: usize>(&self, state: &mut [f32], out: &mut [f32]) {
        let state = state.as_chunks_mut::<N>().0;
        let values = &self.values[..N];
        let mut key_scale = 1.0;
        let mut query_scale = 1.0;
        let mut change = [0.0; N];
        if self.rule != Rule::Mamba {
            key_scale = (dot(self.key, self.key) + 1e-6).sqrt().recip();
            query_scale = ((dot(self.query, self.query) + 1e-6) * self.query.len() as f32).sqrt().recip();
            for (channel, (state, key)) in state.iter().zip(self.key).enumerate() {
                let key = key * self.decay(channel);
                for j in 0..N {
                    change[j] += key * state[j];
                }
            }
        }
        for j in 0..N {
            change[j] = self.strength * key_scale * (values[j] - key_scale * change[j]);
        }
        let mut recalled = [0.0; N];
        for (channel, ((state, key), query)) in state.iter_mut().zip(self.key).zip(self.query).enumerate() {
            let decay = self.decay(channel);
            for j in 0..N {
                state[j] = decay * state[j] + key * change[j];
                recalled[j] += query * state[j];
            }
        }
        for (out, recalled) in out.iter_mut().zip(recalled) {
            *out = query_scale * recalled;
        }
    }
}

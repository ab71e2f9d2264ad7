//! Operations that carry a state from token to token: their replay, and those whose state is their latest inputs.

use std::ops::Range;

use super::blocks::Blocks;
use super::linear_attention::{Gates, advance};
use super::math::{exp, silu};
use super::rows::View;
use super::{Cpu, Rows};
use crate::batch::Run;
use crate::{CacheId, Convolution, Pooling};

/// An operation of a tentative pass.
pub(super) struct Entry {
    /// In the state.
    pub place: Range<usize>,
    pub x: Rows,
    /// Only for linear attention.
    pub gates: Option<Gates>,
}

pub(super) fn replay(cpu: &Cpu, sequence: usize, tokens: usize) {
    let mut blocks = cpu.blocks.borrow_mut();
    let run = &cpu.batch.borrow().runs[sequence];
    let rows = run.rows.start..run.rows.start + tokens;
    for Entry { place, x, gates } in cpu.journal.borrow().iter().filter(|_| run.is_tentative) {
        let state = blocks.state(run.state(), place.clone());
        match gates {
            Some(gates) => {
                advance(cpu, state, x.view(), gates, rows.clone(), false, &mut Rows::new(rows.end, gates.width()))
            }
            None => remember(state, x.view(), rows.clone()),
        }
    }
}

/// Takes a run's part of the state through its rows, stopping wherever it is to be saved.
pub(super) fn advance_and_save(
    blocks: &mut Blocks,
    run: &Run,
    place: Range<usize>,
    mut work: impl FnMut(&mut [f32], Range<usize>),
) {
    let mut first = run.rows.start;
    for &(row, saved) in &run.saves {
        work(blocks.state(run.state(), place.clone()), first..row + 1);
        blocks.copy(run.state(), saved, 4 * place.start..4 * place.end);
        first = row + 1;
    }
    work(blocks.state(run.state(), place), first..run.rows.end);
}

/// A row's input, and those of the tokens before it.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    remembered: &'a [f32],
    x: View<'a>,
    run: &'a Run,
    row: usize,
}

impl<'a> Inputs<'a> {
    #[inline(always)]
    fn back(self, tokens: usize) -> &'a [f32] {
        let own = self.row - self.run.rows.start;
        if tokens <= own {
            return self.x.row(self.row - tokens);
        }
        &self.remembered[self.remembered.len() - (tokens - own) * self.x.width..][..self.x.width]
    }
}

/// Lets `work` fill each row of the result, and keeps the latest inputs at this place of the state.
fn with_history(
    cpu: &Cpu,
    place: Range<usize>,
    x: &Rows,
    width: usize,
    work: impl Fn(Inputs, &mut [f32]) + Sync,
) -> Rows {
    let batch = &*cpu.batch.borrow();
    let mut blocks = cpu.blocks.borrow_mut();
    if batch.has_tentative_run() {
        let x = Rows::copied(x.values(), x.width());
        cpu.journal.borrow_mut().push(Entry { place: place.clone(), x, gates: None });
    }
    let x = x.view();
    let mut y = Rows::new(batch.rows(), width);
    for run in &batch.runs {
        let remembered = &*blocks.state(run.state(), place.clone());
        cpu.each_row(
            &mut y.values_mut()[run.rows.start * width..run.rows.end * width],
            width,
            #[inline(always)]
            |row, y| work(Inputs { remembered, x, run, row: run.rows.start + row }, y),
        );
        if !run.is_tentative {
            advance_and_save(&mut blocks, run, place.clone(), |past, rows| remember(past, x, rows));
        }
    }
    y
}

pub(super) fn causal_conv1d(cpu: &Cpu, state: CacheId, x: &Rows, weights: &[f32], convolution: Convolution) -> Rows {
    let width = x.width();
    let history = convolution.history();
    assert_eq!(weights.len(), convolution.kernel * width);
    with_history(
        cpu,
        state.state(history * width),
        x,
        width,
        #[inline(always)]
        |inputs, y| {
            y.fill(0.0);
            for (tap, weights) in weights.chunks_exact(width).enumerate() {
                let x = inputs.back(history - tap * convolution.dilation);
                for ((y, weight), x) in y.iter_mut().zip(weights).zip(x) {
                    *y += weight * x;
                }
            }
            if convolution.silu {
                for y in y {
                    *y = silu(*y);
                }
            }
        },
    )
}

pub(super) fn pool_blocks(cpu: &Cpu, state: CacheId, x: &Rows, bias: &[f32], pooling: Pooling) -> Rows {
    let Pooling { ratio, dim, .. } = pooling;
    let channels = pooling.channels();
    assert!(x.width() == 2 * channels && bias.len() == ratio * channels);
    with_history(
        cpu,
        state.state(pooling.state_floats()),
        x,
        dim,
        #[inline(always)]
        |inputs, y| {
            y.fill(0.0);
            let position = inputs.run.position_of(inputs.row);
            if !(position + 1).is_multiple_of(ratio) {
                return;
            }
            let mut highest = vec![f32::MIN; dim];
            let mut totals = vec![0.0; dim];
            for back in 0..=pooling.history().min(position) {
                let first = if back < ratio { channels - dim } else { 0 };
                let values = &inputs.back(back)[first..][..dim];
                let gates = &inputs.back(back)[channels + first..][..dim];
                let bias = &bias[(position - back) % ratio * channels + first..][..dim];
                for i in 0..dim {
                    let score = gates[i] + bias[i];
                    let best = highest[i].max(score);
                    let fade = exp(highest[i] - best);
                    let weight = exp(score - best);
                    y[i] = y[i] * fade + weight * values[i];
                    totals[i] = totals[i] * fade + weight;
                    highest[i] = best;
                }
            }
            for (y, total) in y.iter_mut().zip(totals) {
                *y /= total;
            }
        },
    )
}

/// Pushes these rows into the latest inputs.
fn remember(past: &mut [f32], x: View, rows: Range<usize>) {
    let history = past.len() / x.width;
    let fresh = rows.len().min(history);
    past.copy_within(fresh * x.width.., 0);
    for (row, past) in (rows.end - fresh..).zip(past[(history - fresh) * x.width..].chunks_exact_mut(x.width)) {
        past.copy_from_slice(x.row(row));
    }
}

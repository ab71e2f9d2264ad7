//! A softmax over a long context, in memory that does not grow with it.
//!
//! The context is cut into spans at fixed positions. Each span gives a partial softmax, and the partials are merged in
//! order, so the result is the same whether one thread or many compute them. A partial has a row for each query: the
//! weighted sum of the values, then the highest score, then the sum of the weights.

use std::ops::Range;

use super::math::exp;
use super::{Cpu, Rows};
use crate::simd::vectorized;

/// For the partials of spans that are computed side by side.
pub const SCRATCH_BYTES: usize = 4 << 20;

/// Some queries that read the same spans.
pub(super) struct Reading {
    pub queries: usize,
    pub spans: Range<usize>,
}

/// `compute` is given the numbers of a reading and of a span, and fills the partial. `finish` gets each reading's merged
/// partials.
pub(super) fn merge_spans(
    cpu: &Cpu,
    readings: &[Reading],
    dim: usize,
    compute: &(dyn Fn(usize, usize, &mut [f32]) + Sync),
    finish: &(dyn Fn(usize, &[f32]) + Sync),
) {
    let isa = cpu.isa;
    let size = readings.iter().map(|reading| reading.queries).max().unwrap_or(0) * (dim + 2);
    let longest = readings.iter().map(|reading| reading.spans.len()).max().unwrap_or(0);
    let add = |number: usize, step: usize, partial: &[f32], merged: &mut [f32]| {
        let merged = &mut merged[..readings[number].queries * (dim + 2)];
        if step == 0 {
            merged.copy_from_slice(&partial[..merged.len()]);
        } else {
            vectorized!(isa, merge(merged, partial, dim));
        }
        if step + 1 == readings[number].spans.len() {
            finish(number, merged);
        }
    };
    if longest == 1 || readings.len() >= 8 * cpu.pool.threads() {
        cpu.pool.run(readings.len(), &|number| {
            let mut merged = Rows::new(1, size);
            let mut partial = Rows::new(1, size);
            for (step, span) in readings[number].spans.clone().enumerate() {
                compute(number, span, partial.values_mut());
                add(number, step, partial.values(), merged.values_mut());
            }
        });
        return;
    }

    // Too few readings to keep every thread busy, so a wave of their spans is computed side by side.
    let wave = (SCRATCH_BYTES / (4 * size * readings.len())).clamp(1, longest);
    let mut merged = Rows::new(readings.len(), size);
    let mut partials = Rows::new(readings.len() * wave, size);
    for first in (0..longest).step_by(wave) {
        cpu.pool.pieces(partials.values_mut(), size, |task, partial| {
            if let Some(span) = readings[task / wave].spans.clone().nth(first + task % wave) {
                compute(task / wave, span, partial);
            }
        });
        let partials = partials.view();
        cpu.pool.pieces(merged.values_mut(), size, |number, merged| {
            for step in first..readings[number].spans.len().min(first + wave) {
                add(number, step, partials.row(number * wave + step - first), merged);
            }
        });
    }
}

#[inline(always)]
fn merge(merged: &mut [f32], partial: &[f32], dim: usize) {
    for (merged, partial) in merged.chunks_exact_mut(dim + 2).zip(partial.chunks_exact(dim + 2)) {
        let highest = merged[dim].max(partial[dim]);
        let old = exp(merged[dim] - highest);
        let new = exp(partial[dim] - highest);
        for (merged, partial) in merged.iter_mut().zip(partial) {
            *merged = *merged * old + partial * new;
        }
        merged[dim] = highest;
    }
}

/// From one query's row of the merged partials to its result.
pub(super) fn normalize(merged: &[f32], sink: Option<f32>, out: &mut [f32]) {
    let dim = out.len();
    let factor = (merged[dim + 1] + sink.map_or(0.0, |sink| exp(sink - merged[dim]))).recip();
    for (out, sum) in out.iter_mut().zip(merged) {
        *out = sum * factor;
    }
}

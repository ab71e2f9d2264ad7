//! Reading and writing several residual streams.

use super::math::{dot, exp, highest, sigmoid};
use super::{Cpu, Rows};
use crate::{MIXED_STREAMS, STREAM_WEIGHTS, Sinkhorn};

/// From each stream to each.
type Mixing = [[f32; MIXED_STREAMS]; MIXED_STREAMS];

pub(super) fn repeat(cpu: &Cpu, x: &Rows, streams: usize) -> Rows {
    let rows = x.rows();
    let x = x.view();
    cpu.map_rows(rows, streams * x.width, |row, y| {
        for y in y.chunks_exact_mut(x.width) {
            y.copy_from_slice(x.row(row));
        }
    })
}

pub(super) fn mix_streams(cpu: &Cpu, x: &Rows, gates: &Rows, streams: usize) -> Rows {
    assert_eq!(x.width(), gates.width());
    let rows = x.rows();
    let width = x.width() / streams;
    let x = x.view();
    let gates = gates.view();
    cpu.map_rows(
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

pub(super) fn inject(cpu: &Cpu, x: &mut Rows, y: &Rows, gates: &Rows) {
    assert_eq!(x.width(), gates.width() * y.width());
    let y = y.view();
    let gates = gates.view();
    cpu.update_rows(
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

pub(super) fn match_streams(cpu: &Cpu, keys: &Rows, queries: &Rows, value: &Rows) -> Rows {
    assert!(keys.width() == queries.width() && keys.width().is_multiple_of(value.width()));
    let rows = keys.rows();
    let width = value.width();
    let keys = keys.view();
    let queries = queries.view();
    let value = value.view();
    cpu.map_rows(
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

pub(super) fn weigh_streams(cpu: &Cpu, logits: &mut Rows, scales: &[f32], bases: &[f32], sinkhorn: Sinkhorn) {
    assert!([MIXED_STREAMS, STREAM_WEIGHTS].contains(&logits.width()) && bases.len() == logits.width());
    cpu.update_rows(logits, |_, weights| {
        for (at, weight) in weights.iter_mut().enumerate() {
            let kind = (at / MIXED_STREAMS).min(2);
            let logit = *weight * scales[kind] + bases[at];
            *weight = match kind {
                0 => sigmoid(logit) + sinkhorn.epsilon,
                1 => 2.0 * sigmoid(logit),
                _ => logit,
            };
        }
        if weights.len() == STREAM_WEIGHTS {
            balance(&mut bytemuck::cast_slice_mut(&mut weights[2 * MIXED_STREAMS..])[0], sinkhorn);
        }
    });
}

/// The softmax of each row stands in for the first round's division by its sum.
fn balance(matrix: &mut Mixing, Sinkhorn { rounds, epsilon }: Sinkhorn) {
    for round in 0..rounds {
        for row in &mut *matrix {
            if round == 0 {
                let highest = highest(*row);
                let odds = row.map(|logit| exp(logit - highest));
                let total: f32 = odds.iter().sum();
                *row = odds.map(|odds| odds / total + epsilon);
            } else {
                let total: f32 = row.iter().sum();
                *row = row.map(|weight| weight / (total + epsilon));
            }
        }
        for column in 0..MIXED_STREAMS {
            let total: f32 = matrix.iter().map(|row| row[column]).sum();
            for row in &mut *matrix {
                row[column] /= total + epsilon;
            }
        }
    }
}

pub(super) fn read_streams(cpu: &Cpu, x: &Rows, weights: &Rows) -> Rows {
    let rows = x.rows();
    let x = x.view();
    let weights = weights.view();
    cpu.map_rows(
        rows,
        x.width / MIXED_STREAMS,
        #[inline(always)]
        |row, y| {
            y.fill(0.0);
            for (stream, weight) in x.row(row).chunks_exact(y.len()).zip(weights.row(row)) {
                for (y, x) in y.iter_mut().zip(stream) {
                    *y += weight * x;
                }
            }
        },
    )
}

pub(super) fn write_streams(cpu: &Cpu, x: &mut Rows, y: &Rows, weights: &Rows) {
    assert!(x.width() == MIXED_STREAMS * y.width() && weights.width() == STREAM_WEIGHTS);
    let y = y.view();
    let weights = weights.view();
    cpu.update_rows(
        x,
        #[inline(always)]
        |row, x| {
            let (shares, mixing) = weights.row(row)[MIXED_STREAMS..].split_at(MIXED_STREAMS);
            let before = Rows::copied(x, y.width);
            for (to, x) in x.chunks_exact_mut(y.width).enumerate() {
                for (x, y) in x.iter_mut().zip(y.row(row)) {
                    *x = shares[to] * y;
                }
                for (from, stream) in before.values().chunks_exact(y.width).enumerate() {
                    let weight = mixing[from * MIXED_STREAMS + to];
                    for (x, before) in x.iter_mut().zip(stream) {
                        *x += weight * before;
                    }
                }
            }
        },
    );
}

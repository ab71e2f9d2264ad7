//! Norms of rows.

use super::math::{dot, sum};
use super::{Cpu, Rows};

pub(super) fn rms_norm(cpu: &Cpu, x: &Rows, weights: &[f32], size: usize, epsilon: f32) -> Rows {
    assert!(x.width().is_multiple_of(weights.len()) && weights.len().is_multiple_of(size));
    let rows = x.rows();
    let x = x.view();
    cpu.map_rows(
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

pub(super) fn layer_norm(cpu: &Cpu, x: &Rows, weights: &[f32], bias: &[f32], epsilon: f32) -> Rows {
    assert!(weights.len() == x.width() && bias.len() == x.width());
    let rows = x.rows();
    let x = x.view();
    cpu.map_rows(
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

//! Reading and writing several residual streams.

use super::math::{dot, sigmoid};
use super::{Cpu, Rows};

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

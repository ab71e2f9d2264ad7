//! Weights times f32 activations.

use super::Rows;
use super::math::{dot, tiles};
use super::matmul::Task;
use crate::simd::{Element, Floats, Simd, TO_L2, prefetch};

/// Rows that are read together: enough sums to hide the latency of a multiply-add, even for one token.
pub(super) const ROWS: usize = 4;

pub(super) fn multiply<S: Simd, E: Element>(simd: S, task: &mut Task) {
    let matrix = task.matrix;
    simd.run(
        #[inline(always)]
        || {
            for top in task.rows.clone().step_by(ROWS) {
                let rows = top..task.rows.end.min(top + ROWS);
                let mut weights = [&[][..]; ROWS];
                for (r, weights) in weights.iter_mut().enumerate() {
                    // Past the end, the last row is computed again and dropped.
                    let row = (top + r).min(rows.end - 1);
                    *weights = &matrix.bytes()[matrix.span(row..row + 1)];
                }
                tiles!(task.tokens.len(), S::TILE / 2, |first, T| {
                    let mut x = [&[][..]; T];
                    for (x, &token) in x.iter_mut().zip(&task.tokens[first..]) {
                        *x = task.floats.row(token as usize);
                    }
                    for (t, sums) in tile::<S, E, T>(simd, weights, x).iter().enumerate() {
                        task.out(rows.clone()).of(first + t).copy_from_slice(&sums[..rows.len()]);
                    }
                });
            }
        },
    );
}

/// For a quantized matrix whose input is not to be rounded.
pub(super) fn multiply_decoded(task: &mut Task) {
    let mut weights = Rows::new(1, task.matrix.cols());
    for row in task.rows.clone() {
        task.matrix.decode_row(row, weights.values_mut());
        for (place, &token) in task.tokens.iter().enumerate() {
            let sum = dot(weights.values(), task.floats.row(token as usize));
            task.out(row..row + 1).of(place)[0] = sum;
        }
    }
}

#[inline(always)]
pub(super) fn tile<S: Simd, E: Element, const T: usize>(
    simd: S,
    weights: [&[u8]; ROWS],
    x: [&[f32]; T],
) -> [[f32; ROWS]; T] {
    let cols = x[0].len();
    let size = size_of::<E>();
    assert!(x.iter().all(|x| x.len() == cols) && weights.iter().all(|row| row.len() == cols * size));
    let mut lanes = [[simd.floats(0.0); ROWS]; T];
    for step in 0..cols / S::LANES {
        let col = step * S::LANES;
        if T == 1 {
            prefetch::<TO_L2>(
                weights[ROWS - 1].as_ptr_range().end.wrapping_add(ROWS * col * size),
                ROWS * S::LANES * size,
            );
        }
        for (r, row) in weights.iter().enumerate() {
            // SAFETY: the rows have `cols` elements.
            let weights = unsafe { simd.load(row.as_ptr().cast::<E>().add(col)) };
            for t in 0..T {
                // SAFETY: so do the inputs.
                lanes[t][r] = weights.mul_add(unsafe { simd.load(x[t].as_ptr().add(col)) }, lanes[t][r]);
            }
        }
    }
    let mut sums = [[0.0; ROWS]; T];
    for t in 0..T {
        for r in 0..ROWS {
            sums[t][r] = lanes[t][r].sum();
            for col in cols / S::LANES * S::LANES..cols {
                sums[t][r] += bytemuck::pod_read_unaligned::<E>(&weights[r][col * size..][..size]).to_f32() * x[t][col];
            }
        }
    }
    sums
}

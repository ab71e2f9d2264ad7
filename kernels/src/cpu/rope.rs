//! Rotary position embedding.

use super::{Cpu, Rows};
use crate::Rope;

pub(super) fn rope(cpu: &Cpu, x: &mut Rows, angles: &Rows, rope: Rope) {
    assert!(rope.offset + angles.width() <= rope.head_dim && x.width().is_multiple_of(rope.head_dim));
    let pairs = angles.width() / 2;
    let angles = angles.view();
    cpu.update_rows(
        x,
        #[inline(always)]
        |row, x| {
            let (cosines, sines) = angles.row(row).split_at(pairs);
            for head in x.chunks_exact_mut(rope.head_dim) {
                let head = &mut head[rope.offset..];
                if rope.interleaved {
                    for (([a, b], &cos), &sin) in head.as_chunks_mut().0.iter_mut().zip(cosines).zip(sines) {
                        rotate(a, b, cos, sin);
                    }
                } else {
                    let (first, second) = head.split_at_mut(pairs);
                    for (((a, b), &cos), &sin) in first.iter_mut().zip(second).zip(cosines).zip(sines) {
                        rotate(a, b, cos, sin);
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn rotate(a: &mut f32, b: &mut f32, cos: f32, sin: f32) {
    let first = *a;
    *a = first * cos - *b * sin;
    *b = *b * cos + first * sin;
}

//! Quantized weights times int8 activations, with one matrix row in each vector lane.
//!
//! A single token is multiplied as the weights are unpacked. For more, a slice of the rows is unpacked into the L1
//! cache once, and then multiplied with a register tile of tokens at a time.

use std::marker::PhantomData;

use super::math::{prefetch, tiles};
use super::matmul::Task;
use super::rows::Int8Group;
use crate::quant::block::{Block, CodeKind, GROUP, Group, NIBBLES, Panel, Sink};
use crate::simd::{Floats, MAX_LANES, Simd, Words};

/// Whole blocks of every format, and 12 KiB when unpacked.
const SLICE_GROUPS: usize = 16;

pub(super) fn multiply<S: Simd, B: Block>(simd: S, task: &mut Task) {
    let matrix = task.matrix;
    let mut slice = (task.tokens.len() > 1).then(|| [Weights::zero(simd); SLICE_GROUPS]);
    let mut padded = Vec::new();
    for first in task.rows.clone().step_by(S::LANES) {
        let rows = first..task.rows.end.min(first + S::LANES);
        let mut panel = &matrix.bytes()[matrix.span(rows.clone())];
        if rows.len() < S::LANES {
            padded.extend_from_slice(panel);
            padded.resize(matrix.span(0..S::LANES).len(), 0);
            panel = &padded;
        }
        let groups = matrix.cols() / GROUP;
        let Some(slice) = &mut slice else {
            let x = &task.groups[task.tokens[0] as usize * groups..][..groups];
            let sums = multiply_one::<S, B>(simd, panel, x);
            task.out(0, rows.clone()).copy_from_slice(&sums[..rows.len()]);
            continue;
        };
        for start in (0..groups).step_by(SLICE_GROUPS) {
            let slice = &mut slice[..SLICE_GROUPS.min(groups - start)];
            unpack::<S, B>(simd, panel, start, slice);
            multiply_slice::<S, B::Codes>(simd, task, slice, start, rows.clone());
        }
    }
}

/// A [`Group`] as `scale * code + offset`.
#[derive(Clone, Copy)]
struct Weights<S: Simd> {
    codes: [S::U; 8],
    scales: [S::F; 2],
    offsets: [S::F; 2],
}

impl<S: Simd> Weights<S> {
    fn zero(simd: S) -> Self {
        Self { codes: [simd.words(0); 8], scales: [simd.floats(0.0); 2], offsets: [simd.floats(0.0); 2] }
    }

    /// Adds this group's products with `T` tokens to their sums.
    #[inline(always)]
    fn accumulate<C: CodeKind, const T: usize>(&self, simd: S, x: [&Int8Group; T], sums: &mut [S::F; T]) {
        let words = 8 / C::SCALES;
        for part in 0..C::SCALES {
            let dots = dots::<S, C, T>(simd, &self.codes[part * words..][..words], x, part * words);
            for t in 0..T {
                let total = if C::SCALES == 1 { x[t].sum } else { x[t].half_sums[part] };
                let offset = self.offsets[part].mul_add(simd.floats(total), sums[t]);
                sums[t] = dots[t].to_floats().mul_add(self.scales[part] * simd.floats(x[t].scale), offset);
            }
        }
    }
}

/// The exact products of `codes` with each token's words from `first` on.
#[inline(always)]
fn dots<S: Simd, C: CodeKind, const T: usize>(simd: S, codes: &[S::U], x: [&Int8Group; T], first: usize) -> [S::U; T] {
    let zero = simd.words(0);
    let mut dots = [zero; T];
    if S::DOT {
        for (j, &codes) in codes.iter().enumerate() {
            for t in 0..T {
                dots[t] = dots[t].dot(codes, simd.words(x[t].codes[first + j]));
            }
        }
        return dots;
    }
    // Without VNNI, products gather in 16 bits for as long as they cannot overflow. Whole bytes overflow at once, so
    // they go as two nibbles.
    let run = if C::BITS == 8 { 8 } else { 1 << (7 - C::BITS) }.min(codes.len());
    for t in 0..T {
        for start in 0..codes.len() / run {
            let (mut low, mut high) = (zero, zero);
            for j in 0..run {
                let (codes, x) = (codes[start * run + j], simd.words(x[t].codes[first + start * run + j]));
                if C::BITS == 8 {
                    (low, high) = (low.dot_halves(codes & NIBBLES, x), high.dot_halves((codes >> 4) & NIBBLES, x));
                } else {
                    low = low.dot_halves(codes, x);
                }
            }
            dots[t] = dots[t] + low.sum_halves(1);
            if C::BITS == 8 {
                dots[t] = dots[t] + high.sum_halves(16);
            }
        }
    }
    dots
}

/// Turns groups into [`Weights`], and meanwhile prefetches as much of the next panel as each group uses of this one.
struct Stream<S, B> {
    simd: S,
    ahead: *const u8,
    block: PhantomData<B>,
}

impl<S: Simd, B: Block> Stream<S, B> {
    const STEP: usize = S::LANES * B::BYTES * GROUP / B::WEIGHTS;

    #[inline(always)]
    fn new(simd: S, panel: &[u8], first_group: usize) -> Self {
        Self { simd, ahead: panel.as_ptr_range().end.wrapping_add(first_group * Self::STEP), block: PhantomData }
    }

    #[inline(always)]
    fn next(&mut self, Group { codes, scales, mins }: Group<S>) -> Weights<S> {
        prefetch(self.ahead, Self::STEP);
        self.ahead = self.ahead.wrapping_add(Self::STEP);
        let mut offsets = scales;
        for (half, offset) in offsets.iter_mut().enumerate() {
            *offset = match mins {
                Some(mins) => mins[half] * self.simd.floats(-1.0),
                None => *offset * self.simd.floats(-f32::from(B::ZERO)),
            };
        }
        Weights { codes, scales, offsets }
    }
}

fn multiply_one<S: Simd, B: Block>(simd: S, panel: &[u8], x: &[Int8Group]) -> [f32; MAX_LANES] {
    struct Multiply<'a, S: Simd, B>(Stream<S, B>, std::slice::Iter<'a, Int8Group>, [S::F; 1]);

    impl<S: Simd, B: Block> Sink<S> for Multiply<'_, S, B> {
        #[inline(always)]
        fn take(&mut self, group: Group<S>) {
            let Self(stream, x, sums) = self;
            let x = x.next().expect("a row has as many groups as its input");
            stream.next(group).accumulate::<B::Codes, 1>(stream.simd, [x], sums);
        }
    }

    simd.run(
        #[inline(always)]
        || {
            let (mut sink, mut sums) =
                (Multiply(Stream::<S, B>::new(simd, panel, 0), x.iter(), [simd.floats(0.0)]), [0.0; MAX_LANES]);
            Panel::<S, B>::unpack(simd, panel, 0..x.len(), &mut sink);
            sink.2[0].store(&mut sums);
            sums
        },
    )
}

fn unpack<S: Simd, B: Block>(simd: S, panel: &[u8], start: usize, slice: &mut [Weights<S>]) {
    struct Keep<'a, S: Simd, B>(Stream<S, B>, std::slice::IterMut<'a, Weights<S>>);

    impl<S: Simd, B: Block> Sink<S> for Keep<'_, S, B> {
        #[inline(always)]
        fn take(&mut self, group: Group<S>) {
            *self.1.next().expect("the slice has room for its groups") = self.0.next(group);
        }
    }

    simd.run(
        #[inline(always)]
        || {
            let groups = start..start + slice.len();
            Panel::<S, B>::unpack(
                simd,
                panel,
                groups,
                &mut Keep(Stream::<S, B>::new(simd, panel, start), slice.iter_mut()),
            );
        },
    );
}

/// Continues every token's sums with the groups from `start` on.
fn multiply_slice<S: Simd, C: CodeKind>(
    simd: S,
    task: &mut Task,
    slice: &[Weights<S>],
    start: usize,
    rows: std::ops::Range<usize>,
) {
    let groups = task.matrix.cols() / GROUP;
    simd.run(
        #[inline(always)]
        || {
            tiles!(task.tokens.len(), S::TILE, |first, T| {
                let (mut inputs, mut sums) = ([&task.groups[..0]; T], [simd.floats(0.0); T]);
                for t in 0..T {
                    inputs[t] = &task.groups[task.tokens[first + t] as usize * groups + start..][..slice.len()];
                    if start > 0 {
                        sums[t] = simd.load_some(task.out(first + t, rows.clone()));
                    }
                }
                for (group, weights) in slice.iter().enumerate() {
                    let mut x = [&inputs[0][group]; T];
                    for t in 0..T {
                        x[t] = &inputs[t][group];
                    }
                    weights.accumulate::<C, T>(simd, x, &mut sums);
                }
                for (t, sums) in sums.into_iter().enumerate() {
                    simd.store_some(sums, task.out(first + t, rows.clone()));
                }
            });
        },
    );
}

//! Quantized weights times int8 activations, with one matrix row in each vector lane.
//!
//! A single token is multiplied as the weights are unpacked. For more, a slice of the rows is unpacked into the L1
//! cache once, and then multiplied with a register tile of tokens at a time.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::math::tiles;
use super::matmul::Task;
use super::rows::Int8Group;
use crate::quant::block::{Block, CodeKind, GROUP, Group, NIBBLES, Sink};
use crate::quant::panel::{Panel, Source};
use crate::simd::{Floats, Simd, TO_L2, Words, prefetch};

/// Whole blocks of every format, and 12 KiB for each panel when unpacked.
const SLICE_GROUPS: usize = 16;
/// Loading the tokens would be the limit, so two panels share each load.
const PANELS: usize = 2;

pub(super) fn multiply<S: Simd, B: Block>(simd: S, task: &mut Task) {
    const { assert!(B::ZERO == 0 || B::ZERO.is_power_of_two()) };
    if task.tokens.len() == 1 {
        return multiply_one::<S, B>(simd, task);
    }
    multiply_many::<S, B>(simd, task);
}

fn multiply_many<S: Simd, B: Block>(simd: S, task: &mut Task) {
    let matrix = task.matrix;
    let mut padded = Vec::new();
    let mut room = [[MaybeUninit::uninit(); SLICE_GROUPS]; PANELS];
    let groups = matrix.cols() / GROUP;
    let mut panels = matrix.panels(task.rows.clone(), S::LANES);
    while let Some(first) = panels.next() {
        // A lone last panel is taken twice, and the second result dropped.
        let last = panels.next().unwrap_or(first.clone());
        for start in (0..groups).step_by(SLICE_GROUPS) {
            let part = start..groups.min(start + SLICE_GROUPS);
            let mut both = [&first, &last].into_iter();
            let slices = room.each_mut().map(|room| {
                let (rows, source) = both.next().expect("there are at most two");
                unpack::<S, B>(simd, whole_panel::<S>(*source, rows.len(), &mut padded), part.clone(), room)
            });
            multiply_slices::<S, B::Codes>(simd, task, slices, start, first.0.start..last.0.end);
        }
    }
}

/// A matrix's last rows are filled up with zeros.
#[inline(always)]
fn whole_panel<'a, S: Simd>(source: Source<'a>, rows: usize, padded: &'a mut Vec<u8>) -> Source<'a> {
    match source {
        Source::Stored(bytes) if rows < S::LANES => {
            std::hint::cold_path();
            bytes.clone_into(padded);
            padded.resize(bytes.len() / rows * S::LANES, 0);
            Source::Stored(padded)
        }
        whole => whole,
    }
}

/// A [`Group`] as `scale * (code - zero) - min`. Only a format without a zero code has mins.
#[derive(Clone, Copy)]
struct Weights<S: Simd> {
    codes: [S::U; 8],
    scales: [S::F; 2],
    mins: [S::F; 2],
}

/// Whether the products start from [`Int8Group::offset`].
const fn has_offset<C: CodeKind>() -> bool {
    C::ZERO == 16 && C::SCALES == 1
}

/// Adds the products of `P` panels' groups with `T` tokens to their sums.
#[inline(always)]
fn accumulate<S: Simd, C: CodeKind, const P: usize, const T: usize>(
    simd: S,
    weights: [&Weights<S>; P],
    x: [&Int8Group; T],
    sums: &mut [[S::F; P]; T],
) {
    let mut products = [[simd.floats(0.0); P]; T];
    for part in 0..C::SCALES {
        let total = if C::SCALES == 1 { 2 } else { part };
        let mut dots = [[simd.words(0); P]; T];
        if has_offset::<C>() {
            for t in 0..T {
                dots[t] = [simd.words(x[t].offset); P];
            }
        } else if !C::MINS {
            // A shift leaves the multipliers to the products.
            for t in 0..T {
                dots[t] = [simd.words(x[t].code_sums[total].cast_unsigned()) << C::ZERO.trailing_zeros() as usize; P];
            }
        }
        add_dots::<S, C, P, T>(simd, weights, x, part * 8 / C::SCALES, &mut dots);
        for t in 0..T {
            for p in 0..P {
                let sum = &mut sums[t][p];
                let product = &mut products[t][p];
                let dot = dots[t][p].to_floats();
                let scale = weights[p].scales[part];
                *product = if part == 0 { dot * scale } else { dot.mul_add(scale, *product) };
                if C::MINS {
                    *sum = weights[p].mins[part].mul_add(simd.floats(x[t].value_sums[total]), *sum);
                }
                if part + 1 == C::SCALES {
                    *sum = product.mul_add(simd.floats(x[t].scale), *sum);
                }
            }
        }
    }
}

/// Adds the exact products of the words from `first` on that share a scale.
#[inline(always)]
fn add_dots<S: Simd, C: CodeKind, const P: usize, const T: usize>(
    simd: S,
    weights: [&Weights<S>; P],
    x: [&Int8Group; T],
    first: usize,
    dots: &mut [[S::U; P]; T],
) {
    let zero = simd.words(0);
    let words = 8 / C::SCALES;
    if S::DOT {
        for j in 0..words {
            for t in 0..T {
                for p in 0..P {
                    let codes = weights[p].codes[first + j];
                    let x = simd.words(x[t].codes[first + j]);
                    dots[t][p] = if C::BITS < 8 { dots[t][p].dot_small(codes, x) } else { dots[t][p].dot(codes, x) };
                }
            }
        }
        return;
    }
    // Without VNNI, products gather in 16 bits for as long as they cannot overflow. Whole bytes overflow at once, so
    // they go as two nibbles. A sum that starts from its offset may wrap, but ends within 16 * 127 * 16.
    let run = if C::BITS == 8 || has_offset::<C>() { 8 } else { 1 << (7 - C::BITS) }.min(words);
    for start in 0..words / run {
        let mut low = if has_offset::<C>() { std::mem::replace(dots, [[zero; P]; T]) } else { [[zero; P]; T] };
        let mut high = [[zero; P]; T];
        for j in 0..run {
            let word = first + start * run + j;
            for t in 0..T {
                let x = simd.words(x[t].codes[word]);
                for p in 0..P {
                    let codes = weights[p].codes[word];
                    if C::BITS == 8 {
                        low[t][p] = low[t][p].dot_halves(codes & NIBBLES, x);
                        high[t][p] = high[t][p].dot_halves((codes >> 4) & NIBBLES, x);
                    } else {
                        low[t][p] = low[t][p].dot_halves(codes, x);
                    }
                }
            }
        }
        for t in 0..T {
            for p in 0..P {
                dots[t][p] = dots[t][p] + low[t][p].sum_halves(1);
                if C::BITS == 8 {
                    dots[t][p] = dots[t][p] + high[t][p].sum_halves(16);
                }
            }
        }
    }
}

trait Consumer<S: Simd> {
    fn take(&mut self, weights: Weights<S>);
}

/// Gives `consumer` some groups of a panel, and returns it.
#[inline(always)]
fn feed<S: Simd, B: Block, C: Consumer<S>>(simd: S, source: Source, groups: Range<usize>, consumer: C) -> C {
    struct Feed<C> {
        /// Stored rows are read across, so the next panel is prefetched from its start, a step for each group.
        ahead: *const u8,
        step: usize,
        consumer: C,
    }

    impl<S: Simd, C: Consumer<S>> Sink<S> for Feed<C> {
        #[inline(always)]
        fn take(&mut self, Group { codes, scales, mins }: Group<S>) {
            prefetch::<TO_L2>(self.ahead, self.step);
            self.ahead = self.ahead.wrapping_add(self.step);
            self.consumer.take(Weights { codes, scales, mins: mins.unwrap_or(scales) });
        }
    }

    // Each arm is compiled for its own layout.
    let mut sink = Feed { ahead: std::ptr::null(), step: 0, consumer };
    match source {
        Source::Packed { band, row_bytes, panel } if S::LANES > 1 => {
            Panel::<S, B>::unpack(simd, Source::Packed { band, row_bytes, panel }, groups, &mut sink);
        }
        Source::Packed { .. } => unreachable!("one lane has nothing to pack"),
        Source::Stored(rows) => {
            sink.step = S::LANES * B::BYTES * GROUP / B::WEIGHTS;
            sink.ahead = rows.as_ptr_range().end.wrapping_add(groups.start * sink.step);
            Panel::<S, B>::unpack(simd, Source::Stored(rows), groups, &mut sink);
        }
    }
    sink.consumer
}

fn multiply_one<S: Simd, B: Block>(simd: S, task: &mut Task) {
    struct Multiply<'a, S: Simd, B> {
        simd: S,
        x: std::slice::Iter<'a, Int8Group>,
        sums: [[S::F; 1]; 1],
        block: PhantomData<B>,
    }

    impl<S: Simd, B: Block> Consumer<S> for Multiply<'_, S, B> {
        #[inline(always)]
        fn take(&mut self, weights: Weights<S>) {
            // SAFETY: the input has all the groups that `feed` is asked for. A branch here would split the block's code,
            // and the compiler would then spill half of it.
            let x = unsafe { self.x.next().unwrap_unchecked() };
            accumulate::<S, B::Codes, 1, 1>(self.simd, [&weights], [x], &mut self.sums);
        }
    }

    simd.run(
        #[inline(always)]
        || {
            let matrix = task.matrix;
            let groups = task.matrix.cols() / GROUP;
            let mut padded = Vec::new();
            let x = &task.groups[task.tokens[0] as usize * groups..][..groups];
            for (rows, source) in matrix.panels(task.rows.clone(), S::LANES) {
                let consumer = Multiply { simd, x: x.iter(), sums: [[simd.floats(0.0)]], block: PhantomData::<B> };
                let [sums] =
                    feed::<S, B, _>(simd, whole_panel::<S>(source, rows.len(), &mut padded), 0..groups, consumer).sums;
                simd.store_some(sums, task.out(rows).of(0));
            }
        },
    );
}

impl<S: Simd> Consumer<S> for std::slice::IterMut<'_, MaybeUninit<Weights<S>>> {
    #[inline(always)]
    fn take(&mut self, weights: Weights<S>) {
        // SAFETY: `unpack` made sure that there is room.
        unsafe { self.next().unwrap_unchecked() }.write(weights);
    }
}

fn unpack<'a, S: Simd, B: Block>(
    simd: S,
    source: Source,
    groups: Range<usize>,
    room: &'a mut [MaybeUninit<Weights<S>>; SLICE_GROUPS],
) -> &'a [Weights<S>] {
    assert!(groups.len() <= SLICE_GROUPS);
    let left = simd.run(
        #[inline(always)]
        || feed::<S, B, _>(simd, source, groups, room.iter_mut()).len(),
    );
    // SAFETY: every place that the iterator gave out was written.
    unsafe { room[..SLICE_GROUPS - left].assume_init_ref() }
}

/// Continues every token's sums with the groups from `start` on. Lanes beyond `rows` are dropped.
fn multiply_slices<S: Simd, C: CodeKind>(
    simd: S,
    task: &mut Task,
    slices: [&[Weights<S>]; PANELS],
    start: usize,
    rows: Range<usize>,
) {
    simd.run(
        #[inline(always)]
        move || {
            let tokens = task.tokens;
            let groups = task.groups;
            let row_groups = task.matrix.cols() / GROUP;
            let count = slices[0].len();
            let last = &slices[1][..count];
            let mut out = task.out(rows);
            // A second scale takes a third register for each sum, and so do sums in 16 bits.
            tiles!(tokens.len(), if S::TILE > 6 && S::DOT && C::SCALES == 1 { 6 } else { 4 }, |first, T| {
                let mut inputs = [groups; T];
                let mut sums = [[simd.floats(0.0); PANELS]; T];
                for t in 0..T {
                    inputs[t] = &groups[tokens[first + t] as usize * row_groups + start..][..count];
                }
                if start > 0 {
                    for (t, sums) in sums.iter_mut().enumerate() {
                        *sums = simd.load_some(out.of(first + t));
                    }
                }
                for group in 0..count {
                    let mut weights = [&slices[0][group]; PANELS];
                    let mut x = [&inputs[0][group]; T];
                    weights[1] = &last[group];
                    for t in 0..T {
                        x[t] = &inputs[t][group];
                    }
                    accumulate::<S, C, PANELS, T>(simd, weights, x, &mut sums);
                }
                for (t, sums) in sums.into_iter().enumerate() {
                    simd.store_some(sums, out.of(first + t));
                }
            });
        },
    );
}

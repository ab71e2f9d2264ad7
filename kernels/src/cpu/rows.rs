//! Activations in host memory, and their int8 form.

use std::cell::{OnceCell, RefCell};
use std::thread::LocalKey;

use bytemuck::{Pod, Zeroable};

use super::Cpu;
use super::math::ROUNDER;
use crate::quant::block::GROUP;
use crate::simd::{Floats, Simd, with_simd};

type Spare<T> = LocalKey<RefCell<Vec<Vec<T>>>>;

thread_local! {
    static SPARE_FLOATS: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
    static SPARE_GROUPS: RefCell<Vec<Vec<Int8Group>>> = const { RefCell::new(Vec::new()) };
}

/// The smallest spare that is long enough, so that a warm pass allocates no buffer. It holds stale values.
fn reuse<T: Pod>(spare: &'static Spare<T>, len: usize) -> Vec<T> {
    spare.with_borrow_mut(|spare| {
        let best = (0..spare.len()).min_by_key(|&at| (spare[at].len() < len, spare[at].len().abs_diff(len)));
        let taken = best.map(|at| spare.swap_remove(at)).filter(|values| values.len() >= len);
        taken.unwrap_or_else(|| vec![T::zeroed(); len])
    })
}

pub struct Rows {
    rows: usize,
    width: usize,
    values: Vec<f32>,
    /// Made for the first quantized matrix that reads these rows, and kept for the others.
    groups: OnceCell<Vec<Int8Group>>,
}

impl Rows {
    /// The values are stale until written.
    pub fn new(rows: usize, width: usize) -> Self {
        Self { rows, width, values: reuse(&SPARE_FLOATS, rows * width), groups: OnceCell::new() }
    }

    pub(crate) fn copied(values: &[f32], width: usize) -> Self {
        let mut copy = Self::new(values.len() / width, width);
        copy.values_mut().copy_from_slice(values);
        copy
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub(super) fn reshaped(mut self, width: usize) -> Self {
        assert!(self.values().len().is_multiple_of(width));
        self.rows = self.values().len() / width;
        self.width = width;
        self
    }

    pub fn values(&self) -> &[f32] {
        &self.values[..self.rows * self.width]
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        self.forget_groups();
        &mut self.values[..self.rows * self.width]
    }

    pub(super) fn view(&self) -> View<'_> {
        View { values: self.values(), width: self.width }
    }

    pub(super) fn groups(&self, cpu: &Cpu) -> &[Int8Group] {
        let values = self.values().as_chunks::<GROUP>().0;
        let isa = cpu.isa;
        let groups = self.groups.get_or_init(|| {
            let mut groups = reuse(&SPARE_GROUPS, values.len());
            cpu.pool.pieces(&mut groups[..values.len()], 256, |piece, groups| {
                with_simd!(isa, |simd| simd.run(
                    #[inline(always)]
                    || {
                        for (group, values) in groups.iter_mut().zip(&values[piece * 256..]) {
                            group.set(simd, values);
                        }
                    }
                ));
            });
            groups
        });
        &groups[..values.len()]
    }

    fn forget_groups(&mut self) {
        if let Some(groups) = self.groups.take() {
            SPARE_GROUPS.with_borrow_mut(|spare| spare.push(groups));
        }
    }
}

impl Drop for Rows {
    fn drop(&mut self) {
        self.forget_groups();
        SPARE_FLOATS.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.values)));
    }
}

/// Rows that tasks can share.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    values: &'a [f32],
    pub width: usize,
}

impl<'a> View<'a> {
    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.width..][..self.width]
    }
}

/// 32 activations as `scale * code`, with the sums that a weight's min and zero code are multiplied by.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Int8Group {
    pub codes: [u32; 8],
    pub scale: f32,
    /// Negated sums of the first 16, of the last 16, and of all.
    pub value_sums: [f32; 3],
    pub code_sums: [i32; 3],
    /// Where the products start for the zero code 16: the negated sum of all, times that. Without a dot product, it is in two
    /// halves, for the first two bytes of each word and for the last two.
    pub offset: u32,
}

impl Int8Group {
    #[inline(always)]
    fn set<S: Simd>(&mut self, simd: S, values: &[f32; GROUP]) {
        // Comparing bits vectorizes, and lets a NaN through.
        let mut largest = 0;
        for value in values {
            largest = value.abs().to_bits().max(largest);
        }
        let scale = f32::from_bits(largest) / 127.0;
        let inverse = if scale > f32::MIN_POSITIVE { scale.recip() } else { 0.0 };
        let rounder = simd.floats(ROUNDER);
        let codes = bytemuck::cast_slice_mut::<_, i8>(&mut self.codes);
        let mut totals = [0.0; 3];
        let mut firsts = simd.floats(0.0);
        for (half, total) in totals[..2].iter_mut().enumerate() {
            let mut sums = simd.floats(0.0);
            for start in (16 * half..16 * half + 16).step_by(S::LANES) {
                let rounded = simd.load_some::<1>(&values[start..])[0] * simd.floats(inverse) + rounder - rounder;
                rounded.store_bytes(&mut codes[start..]);
                sums = sums - rounded;
                if !S::DOT {
                    firsts = firsts - rounded * simd.load_some::<1>([[1.0, 1.0, 0.0, 0.0]; 4].as_flattened())[0];
                }
            }
            *total = sums.sum();
        }
        totals[2] = totals[0] + totals[1];
        self.scale = scale;
        for (part, total) in totals.into_iter().enumerate() {
            self.value_sums[part] = scale * total;
            self.code_sums[part] = total as i32;
        }
        let all = 16 * self.code_sums[2];
        let first = 16 * firsts.sum() as i32;
        self.offset = if S::DOT { all } else { (first & 0xffff) | (all - first) << 16 }.cast_unsigned();
    }
}

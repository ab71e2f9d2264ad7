//! The skeleton that all block formats share.
//!
//! Each vector lane holds one matrix row, so a format describes its block as if for a single row, in shifts and
//! masks on 32-bit words. That one description is the decoder and, on 8 or 16 lanes, the heart of the fast kernels.

use super::panel::Panel;
use crate::simd::Simd;

/// Weights per [`Group`], and activations per scale.
pub(crate) const GROUP: usize = 32;
pub(crate) const NIBBLES: u32 = 0x0f0f_0f0f;
pub(crate) const ONES: u32 = 0x0101_0101;

/// 32 consecutive weights of each row: `scale * (code - ZERO) - min`, with a scale and a min for each 16.
#[derive(Clone, Copy)]
pub(crate) struct Group<S: Simd> {
    pub codes: [S::U; 8],
    pub scales: [S::F; 2],
    pub mins: Option<[S::F; 2]>,
}

pub(crate) trait Sink<S: Simd> {
    fn take(&mut self, group: Group<S>);

    #[inline(always)]
    fn scaled(&mut self, codes: [S::U; 8], scale: S::F) {
        self.take(Group { codes, scales: [scale; 2], mins: None });
    }

    #[inline(always)]
    fn scaled_by_16(&mut self, codes: [S::U; 8], scales: [S::F; 2]) {
        self.take(Group { codes, scales, mins: None });
    }

    #[inline(always)]
    fn offset(&mut self, codes: [S::U; 8], scale: S::F, min: S::F) {
        self.take(Group { codes, scales: [scale; 2], mins: Some([min; 2]) });
    }
}

/// What the integer kernels need to know of a format. Formats with the same codes share them.
pub(crate) trait CodeKind {
    /// Every code is below `2^BITS`.
    const BITS: usize;
    /// 2 if the halves of a group have different scales, else 1.
    const SCALES: usize;
    const ZERO: u8;
    const MINS: bool = Self::ZERO == 0;
}

pub(crate) struct Codes<const BITS: usize, const SCALES: usize, const ZERO: u8>;

impl<const BITS: usize, const SCALES: usize, const ZERO: u8> CodeKind for Codes<BITS, SCALES, ZERO> {
    const BITS: usize = BITS;
    const SCALES: usize = SCALES;
    const ZERO: u8 = ZERO;
}

pub(crate) trait Block: Sized {
    const WEIGHTS: usize;
    const BYTES: usize;
    /// Where the f16 scale is: first or last.
    const SCALE_AT: usize = 0;
    /// The code that stands for 0, a power of two. A format with mins has none, and says 0.
    const ZERO: u8;
    type Codes: CodeKind;

    /// Gives `sink` the block's groups, in order.
    fn unpack<S: Simd>(block: Panel<S, Self>, sink: &mut impl Sink<S>);
}

/// The masks with which `Words::select` reads a spread byte's bits, for the first and the last four of 8 weights.
pub(crate) const BIT_OF_WEIGHT: [u32; 2] = [0x0804_0201, 0x8040_2010];

/// `std::array::from_fn` without a closure, which might not be inlined.
macro_rules! eight {
    (|$j:ident| $value:expr) => {
        eight!($j, $value, 0 1 2 3 4 5 6 7)
    };
    ($j:ident, $value:expr, $($index:literal)*) => {
        [$({
            let $j: usize = $index;
            $value
        }),*]
    };
}
pub(crate) use eight;

/// A loop that is sure to be unrolled, so that the shifts and indices in it are constants.
macro_rules! unrolled {
    ($j:ident in [$($index:literal),*] $body:block) => {$({
        let $j: usize = $index;
        $body
    })*};
}
pub(crate) use unrolled;

/// Implements [`Block`]: `Name: weights in bytes, zero code, codes => |block, sink| body`.
macro_rules! block {
    ($(#[$doc:meta])* $name:ident: $weights:literal in $bytes:literal, $(scale at $at:literal,)? zero $zero:literal,
        $codes:ident<$bits:literal, $scales:literal> => |$block:ident, $sink:ident| $body:block) => {
        $(#[$doc])*
        pub(crate) struct $name;

        impl Block for $name {
            const WEIGHTS: usize = $weights;
            const BYTES: usize = $bytes;
            $(const SCALE_AT: usize = $at;)?
            const ZERO: u8 = $zero;
            type Codes = $codes<$bits, $scales, $zero>;

            #[inline(always)]
            fn unpack<S: Simd>($block: Panel<S, Self>, $sink: &mut impl Sink<S>) $body
        }
    };
}
pub(crate) use block;

//! Vector operations, written once and compiled for each instruction set.
//!
//! Holding a [`Simd`] value, or a vector made from one, proves that the CPU has its instructions. They are only
//! emitted inside [`Simd::run`], so whatever runs there must be `#[inline(always)]`, closures too.

mod scalar;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

use half::{bf16, f16};
pub(crate) use scalar::Scalar;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx2, Avx512};

pub(crate) const MAX_LANES: usize = 16;

pub(crate) trait Simd: Copy + Send + Sync {
    const LANES: usize;
    /// How many rows of accumulators the registers hold.
    const TILE: usize;
    /// Whether [`Words::dot`] is a single instruction.
    const DOT: bool;
    type U: Words<F = Self::F>;
    type F: Floats;

    fn run<R>(self, work: impl FnOnce() -> R) -> R;
    fn words(self, value: u32) -> Self::U;
    fn floats(self, value: f32) -> Self::F;

    /// Lane `i` of vector `j` is the word at `base + i * stride + 4 * j`.
    ///
    /// # Safety
    /// All those bytes must be readable. They need no alignment.
    unsafe fn quad(self, base: *const u8, stride: usize) -> [Self::U; 4];
    /// The first vector of [`Simd::quad`].
    ///
    /// # Safety
    /// As for [`Simd::quad`], and `LANES * stride` must fit in an `i32`.
    unsafe fn word(self, base: *const u8, stride: usize) -> Self::U;
    /// # Safety
    /// `LANES` elements must be readable. They need no alignment.
    unsafe fn load<E: Element>(self, from: *const E) -> Self::F;

    /// Lanes past the end of `values` are 0.
    #[inline(always)]
    fn load_some(self, values: &[f32]) -> Self::F {
        let mut padded;
        let from = if values.len() >= Self::LANES {
            values
        } else {
            padded = [0.0; MAX_LANES];
            padded[..values.len()].copy_from_slice(values);
            &padded
        };
        // SAFETY: either way there are enough.
        unsafe { self.load(from.as_ptr()) }
    }

    /// Lanes past the end of `out` are dropped.
    #[inline(always)]
    fn store_some(self, values: Self::F, out: &mut [f32]) {
        if out.len() >= Self::LANES {
            return values.store(out);
        }
        let mut padded = [0.0; MAX_LANES];
        values.store(&mut padded);
        out.copy_from_slice(&padded[..out.len()]);
    }
}

/// Lanes of 32 bits. The byte operations see four bytes in each lane.
pub(crate) trait Words:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + BitAnd<u32, Output = Self>
    + Shl<usize, Output = Self>
    + Shr<usize, Output = Self>
{
    type F;

    /// The lanes' values as signed integers.
    fn to_floats(self) -> Self::F;
    /// The f16 in each lane's low half.
    fn half(self) -> Self::F;
    fn as_floats(self) -> Self::F;
    /// `table[lane % N]`, for `N` a power of two.
    fn gather<const N: usize>(self, table: &[u32; N]) -> Self;
    /// `table[byte]`, for bytes below 16.
    fn lookup(self, table: &[u8; 16]) -> Self;
    /// Each lane's byte `index`, four times.
    fn spread(self, index: usize) -> Self;
    /// Per byte: `set` where it has the one bit that `bits` has in that byte, else `clear`.
    fn select(self, bits: u32, clear: Self, set: Self) -> Self;
    /// Adds to each lane the four products of its unsigned and signed bytes.
    fn dot(self, unsigned: Self, signed: Self) -> Self;
    /// Adds to each 16-bit half the two products of its bytes. The caller rules out overflow.
    fn dot_halves(self, unsigned: Self, signed: Self) -> Self;
    /// `factor` times the sum of each lane's signed halves.
    fn sum_halves(self, factor: i16) -> Self;

    #[inline(always)]
    fn byte(self, index: usize) -> Self {
        (self >> (8 * index)) & 0xff
    }
}

pub(crate) trait Floats: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    /// `self * factor + addend`
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Fills the start of `out`.
    fn store(self, out: &mut [f32]);
    fn sum(self) -> f32;
}

pub(crate) enum Kind {
    F32,
    F16,
    Bf16,
    I8,
}

/// A stored number that loads as an f32.
pub(crate) trait Element: bytemuck::Pod + Sync {
    const KIND: Kind;
    fn to_f32(self) -> f32;
}

macro_rules! elements {
    ($($type:ty => $kind:ident),*) => {$(
        impl Element for $type {
            const KIND: Kind = Kind::$kind;
            #[inline(always)]
            fn to_f32(self) -> f32 {
                self.into()
            }
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => Bf16, i8 => I8);

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub struct Isa(pub(crate) Chosen);

#[derive(Clone, Copy)]
pub(crate) enum Chosen {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable(Scalar),
}

impl Isa {
    /// Every instruction set of this CPU, the fastest first.
    pub fn available() -> Vec<Self> {
        let found = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Chosen::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Chosen::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Chosen::Avx2),
            Some(Chosen::Portable(Scalar)),
        ];
        found.into_iter().flatten().map(Self).collect()
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Chosen::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Chosen::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Chosen::Avx2(_) => "avx2",
            Chosen::Portable(_) => "portable",
        }
    }
}

/// Evaluates `$work` with `$simd` as the proof of the chosen instruction set.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $work:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Chosen::Avx512Vnni($simd) => $work,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Chosen::Avx512($simd) => $work,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Chosen::Avx2($simd) => $work,
            $crate::simd::Chosen::Portable($simd) => $work,
        }
    };
}
pub(crate) use with_simd;

/// Lets the compiler vectorize plain loops for the chosen instruction set.
macro_rules! vectorized {
    ($isa:expr, $work:expr) => {
        $crate::simd::with_simd!($isa, |simd| $crate::simd::Simd::run(
            simd,
            #[inline(always)]
            || $work
        ))
    };
}
pub(crate) use vectorized;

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
    /// An unsigned integer of 1, 2 or 4 bytes for each lane.
    ///
    /// # Safety
    /// `LANES * BYTES` bytes must be readable. They need no alignment.
    unsafe fn widen<const BYTES: usize>(self, from: *const u8) -> Self::U;
    /// # Safety
    /// `LANES` elements must be readable. They need no alignment.
    unsafe fn load<E: Element>(self, from: *const E) -> Self::F;

    /// `2^x` for `x` up to 127, within 3e-7. Below -126.5 it is exactly 0.
    #[inline(always)]
    fn exp2(self, x: Self::F) -> Self::F {
        // Adding this leaves the nearest integer plus the exponent's bias in the low bits.
        let rounder = self.floats(1.5 * (1 << 23) as f32 + 127.0);
        let x = self.floats(-127.0).max(x);
        let rounded = x + rounder;
        let rest = x - (rounded - rounder);
        let mut series = self.floats(1.540_353e-4);
        for term in [1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0] {
            series = series.mul_add(rest, self.floats(term));
        }
        series * rounded.bits_as_exponent()
    }

    /// One or two vectors. Lanes past the end of `values` are 0.
    #[inline(always)]
    fn load_some<const N: usize>(self, values: &[f32]) -> [Self::F; N] {
        let mut padded;
        let from = if values.len() >= N * Self::LANES {
            values
        } else {
            std::hint::cold_path();
            padded = [0.0; 2 * MAX_LANES];
            padded[..values.len()].copy_from_slice(values);
            &padded[..N * Self::LANES]
        };
        let mut vectors = [self.floats(0.0); N];
        for (index, vector) in vectors.iter_mut().enumerate() {
            // SAFETY: either way there are enough.
            *vector = unsafe { self.load(from.as_ptr().add(index * Self::LANES)) };
        }
        vectors
    }

    /// One or two vectors. Lanes past the end of `out` are dropped.
    #[inline(always)]
    fn store_some<const N: usize>(self, vectors: [Self::F; N], out: &mut [f32]) {
        if out.len() >= N * Self::LANES {
            for (index, vector) in vectors.into_iter().enumerate() {
                vector.store(&mut out[index * Self::LANES..]);
            }
            return;
        }
        std::hint::cold_path();
        let mut padded = [0.0; 2 * MAX_LANES];
        for (index, vector) in vectors.into_iter().enumerate() {
            vector.store(&mut padded[index * Self::LANES..]);
        }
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
    /// `table[half % N]` for both halves of each lane.
    fn gather_halves<const N: usize>(self, table: &Table<N>) -> Self;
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
    /// Fills the start of `out`. The lanes must be whole numbers that fit.
    fn store_bytes(self, out: &mut [i8]);
    fn sum(self) -> f32;
    /// `other` where either is a NaN.
    fn max(self, other: Self) -> Self;
    /// The low bits, moved up to be the exponent of a power of two.
    fn bits_as_exponent(self) -> Self;
}

/// `N` is a power of two from 64 to 2048. A gather reads whole words, so the last entry has a neighbour.
#[repr(C, align(64))]
pub(crate) struct Table<const N: usize>(pub [u16; N], u16);

impl<const N: usize> Table<N> {
    pub const fn new(entries: [u16; N]) -> Self {
        assert!(N.is_power_of_two() && N >= 64 && N <= 2048);
        Self(entries, 0)
    }
}

/// For what is needed within a microsecond, and for what is too far ahead to stay in the first cache.
pub(crate) const TO_L1: i32 = 3;
pub(crate) const TO_L2: i32 = 2;

/// Asks for the cache lines of `bytes` bytes, which need not exist.
#[inline(always)]
pub(crate) fn prefetch<const TO: i32>(start: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..bytes.div_ceil(64) {
        // SAFETY: every x86-64 has the instruction, and it never faults.
        unsafe { std::arch::x86_64::_mm_prefetch::<TO>(start.wrapping_add(64 * line).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, bytes);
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
    Avx512Vnni(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2Vnni(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    Portable(Scalar),
}

impl Isa {
    /// Every instruction set of this CPU, the fastest first.
    pub fn available() -> Vec<Self> {
        let found = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Chosen::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Chosen::Avx2Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Chosen::Avx2),
            Some(Chosen::Portable(Scalar)),
        ];
        found.into_iter().flatten().map(Self).collect()
    }

    pub(crate) fn lanes(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            S::LANES
        }
        crate::simd::with_simd!(self, |simd| of(simd))
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Chosen::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Chosen::Avx2Vnni(_) => "avx2-vnni",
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
            $crate::simd::Chosen::Avx2Vnni($simd) => $work,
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

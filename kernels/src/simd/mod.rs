//! Vector operations, written once and compiled for each instruction set.
//!
//! Holding a [`Simd`] value, or a vector made from one, proves that the CPU has its instructions. They are only
//! emitted inside [`Simd::run`], so whatever runs there must be `#[inline(always)]`, closures too.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod intrinsics;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

use half::{bf16, f16};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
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
    /// Whether [`Words::points`] is faster than [`Simd::gather`].
    const PERMUTES: bool = false;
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

    /// Lane `i` of vector `j` is the word of `table` that the byte at `base + i * stride + j` names.
    ///
    /// # Safety
    /// All those bytes must be readable.
    #[inline(always)]
    unsafe fn gather(self, base: *const u8, stride: usize, table: &[u32; 256]) -> [Self::U; 4] {
        let mut vectors = [self.words(0); 4];
        for (byte, vector) in vectors.iter_mut().enumerate() {
            let mut words = [0; MAX_LANES];
            for (lane, word) in words[..Self::LANES].iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                *word = table[usize::from(unsafe { *base.add(lane * stride + byte) })];
            }
            // SAFETY: there is a word for each lane.
            *vector = unsafe { self.widen::<4>(words.as_ptr().cast()) };
        }
        vectors
    }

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
    /// `grid.points[half % N]` for the low half of each lane, and for the high one.
    fn points<const N: usize>(self, grid: &Grid<N>) -> [Self; 2];
    /// `table[byte]`, for bytes below 16.
    fn lookup(self, table: &[u8; 16]) -> Self;
    /// Each lane by its own count, which is below 32.
    fn shift_right(self, bits: Self) -> Self;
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

    /// As [`Words::dot`], for unsigned bytes below 128.
    #[inline(always)]
    fn dot_small(self, unsigned: Self, signed: Self) -> Self {
        self.dot(unsigned, signed)
    }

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

/// A codebook. `N` is a power of two from 64 to 2048.
#[repr(C, align(64))]
pub(crate) struct Grid<const N: usize> {
    pub halves: [u16; N],
    /// The nibbles 0, 2, 1 and 3 of each half, with a byte for each.
    pub points: [u32; N],
}

impl<const N: usize> Grid<N> {
    pub const fn new(halves: [u16; N]) -> Self {
        assert!(N.is_power_of_two() && N >= 64 && N <= 2048);
        let mut points = [0; N];
        let mut index = 0;
        while index < N {
            let half = halves[index] as u32;
            points[index] = (half & 0x0f0f) | ((half << 12) & 0x0f0f_0000);
            index += 1;
        }
        Self { halves, points }
    }
}

/// For what is needed within a microsecond, and for what is too far ahead to stay in the first cache.
pub(crate) const TO_L1: i32 = 3;
pub(crate) const TO_L2: i32 = 2;

/// Asks for the cache lines of `bytes` bytes, which need not exist.
#[inline(always)]
pub(crate) fn prefetch<const TO: i32>(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        let line = start.wrapping_add(64 * line);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has the instruction, and it never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<TO>(line.cast())
        };
        #[cfg(target_arch = "aarch64")]
        neon::prefetch(line, TO == TO_L1);
        let _ = line;
    }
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
    Avx2Vnni(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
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
            Avx2::detect().map(Chosen::Avx2Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Chosen::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Chosen::Neon),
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
            Chosen::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Chosen::Avx2Vnni(_) => "avx2-vnni",
            #[cfg(target_arch = "x86_64")]
            Chosen::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Chosen::Neon(_) => "neon",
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
            $crate::simd::Chosen::Avx2Vnni($simd) => $work,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Chosen::Avx2($simd) => $work,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Chosen::Neon($simd) => $work,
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

//! AVX2 and AVX-512, each with or without VNNI.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

use super::intrinsics::{intrinsics, operators};
use super::{Element, Floats, Grid, Kind, Simd, Words};

/// Says that a shift is short, or the compiler guards each one against a count that it cannot see.
#[inline(always)]
fn bit_count(bits: usize) -> i32 {
    (bits % 32) as i32
}

/// The byte shuffle that repeats each word's first byte.
const SPREAD: [i32; 4] = [0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c];

#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(());
#[derive(Clone, Copy)]
pub(crate) struct U256<const VNNI: bool>(__m256i);
#[derive(Clone, Copy)]
pub(crate) struct F256(__m256);

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        found.then_some(Self(()))
    }

    intrinsics! {
        #[unsafe] fn two_rows(self, base: *const u8, stride: usize) -> __m256i {
            _mm256_loadu2_m128i(base.add(4 * stride).cast(), base.cast())
        }
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
fn with_avx2_vnni<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const TILE: usize = 4;
    const DOT: bool = VNNI;
    type U = U256<VNNI>;
    type F = F256;

    intrinsics! {
        fn run[R](self, work: impl FnOnce() -> R) -> R { if VNNI { with_avx2_vnni(work) } else { with_avx2(work) } }
        fn words(self, value: u32) -> Self::U { U256(_mm256_set1_epi32(value.cast_signed())) }
        fn floats(self, value: f32) -> F256 { F256(_mm256_set1_ps(value)) }

        #[unsafe] fn quad(self, base: *const u8, stride: usize) -> [Self::U; 4] {
            let a = self.two_rows(base, stride);
            let b = self.two_rows(base.add(stride), stride);
            let c = self.two_rows(base.add(2 * stride), stride);
            let d = self.two_rows(base.add(3 * stride), stride);
            let ab = _mm256_unpacklo_epi32(a, b);
            let cd = _mm256_unpacklo_epi32(c, d);
            let ba = _mm256_unpackhi_epi32(a, b);
            let dc = _mm256_unpackhi_epi32(c, d);
            [
                U256(_mm256_unpacklo_epi64(ab, cd)),
                U256(_mm256_unpackhi_epi64(ab, cd)),
                U256(_mm256_unpacklo_epi64(ba, dc)),
                U256(_mm256_unpackhi_epi64(ba, dc)),
            ]
        }

        #[unsafe] fn gather(self, base: *const u8, stride: usize, table: &[u32; 256]) -> [Self::U; 4] {
            let [a, b, c, d] = gather(base, stride, table);
            [U256(a), U256(b), U256(c), U256(d)]
        }

        #[unsafe] fn widen[const BYTES: usize](self, from: *const u8) -> Self::U {
            U256(match BYTES {
                1 => _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())),
                2 => _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())),
                _ => _mm256_loadu_si256(from.cast()),
            })
        }

        #[unsafe] fn load[E: Element](self, from: *const E) -> F256 {
            match E::KIND {
                Kind::F32 => F256(_mm256_loadu_ps(from.cast())),
                Kind::F16 => F256(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))),
                Kind::Bf16 => (U256::<VNNI>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))) << 16).as_floats(),
                Kind::I8 => U256::<VNNI>(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))).to_floats(),
            }
        }
    }
}

operators! {
    [const V: bool] U256<V>: Add::add(a, b: Self) _mm256_add_epi32(a, b.0);
    [const V: bool] U256<V>: Sub::sub(a, b: Self) _mm256_sub_epi32(a, b.0);
    [const V: bool] U256<V>: BitOr::bitor(a, b: Self) _mm256_or_si256(a, b.0);
    [const V: bool] U256<V>: BitXor::bitxor(a, b: Self) _mm256_xor_si256(a, b.0);
    [const V: bool] U256<V>: BitAnd::bitand(a, b: u32) _mm256_and_si256(a, _mm256_set1_epi32(b.cast_signed()));
    [const V: bool] U256<V>: Shl::shl(a, b: usize) _mm256_sllv_epi32(a, _mm256_set1_epi32(bit_count(b)));
    [const V: bool] U256<V>: Shr::shr(a, b: usize) _mm256_srlv_epi32(a, _mm256_set1_epi32(bit_count(b)));
    [] F256: Add::add(a, b: Self) _mm256_add_ps(a, b.0);
    [] F256: Sub::sub(a, b: Self) _mm256_sub_ps(a, b.0);
    [] F256: Mul::mul(a, b: Self) _mm256_mul_ps(a, b.0);
}

/// See [`Simd::gather`]. As intrinsics, the loads would be moved apart from their blends, and spilled.
///
/// # Safety
/// As there.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn gather(base: *const u8, stride: usize, table: &[u32; 256]) -> [__m256i; 4] {
    let mut words = [_mm256_setzero_si256(); 4];
    // SAFETY: the caller's promise, and the table has a word for every byte.
    unsafe {
        asm!(
            ".irp lane, 0, 1, 2, 3, 4, 5, 6, 7",
            "mov eax, dword ptr [{base}]",
            "add {base}, {stride}",
            "movzx ecx, al",
            "vpbroadcastd {entry}, dword ptr [{table} + 4 * rcx]",
            r"vpblendd {a}, {a}, {entry}, 1 << \lane",
            "movzx ecx, ah",
            "vpbroadcastd {entry}, dword ptr [{table} + 4 * rcx]",
            r"vpblendd {b}, {b}, {entry}, 1 << \lane",
            "shr eax, 16",
            "movzx ecx, al",
            "vpbroadcastd {entry}, dword ptr [{table} + 4 * rcx]",
            r"vpblendd {c}, {c}, {entry}, 1 << \lane",
            "shr eax, 8",
            "vpbroadcastd {entry}, dword ptr [{table} + 4 * rax]",
            r"vpblendd {d}, {d}, {entry}, 1 << \lane",
            ".endr",
            base = inout(reg) base => _,
            stride = in(reg) stride,
            table = in(reg) table,
            entry = out(ymm_reg) _,
            a = inout(ymm_reg) words[0],
            b = inout(ymm_reg) words[1],
            c = inout(ymm_reg) words[2],
            d = inout(ymm_reg) words[3],
            out("rax") _,
            out("rcx") _,
            options(pure, readonly, nostack),
        );
    }
    words
}

/// As intrinsics, the compiler would regroup the sums into a tree, for which there are too few registers.
#[inline]
#[target_feature(enable = "avx2")]
fn dot_halves(mut sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
    // SAFETY: it only uses registers.
    unsafe {
        asm!(
            "vpmaddubsw {products}, {unsigned}, {signed}",
            "vpaddw {sums}, {sums}, {products}",
            sums = inout(ymm_reg) sums,
            unsigned = in(ymm_reg) unsigned,
            signed = in(ymm_reg) signed,
            products = out(ymm_reg) _,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl<const VNNI: bool> Words for U256<VNNI> {
    type F = F256;

    intrinsics! {
        fn to_floats(self) -> F256 { F256(_mm256_cvtepi32_ps(self.0)) }
        fn as_floats(self) -> F256 { F256(_mm256_castsi256_ps(self.0)) }

        fn half(self) -> F256 {
            let low = (self & 0xffff).0;
            F256(_mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low))))
        }

        fn points[const N: usize](self, grid: &Grid<N>) -> [Self; 2] {
            let mask = N as u32 - 1;
            let low = _mm256_i32gather_epi32::<4>(grid.points.as_ptr().cast(), (self & mask).0);
            let high = _mm256_i32gather_epi32::<4>(grid.points.as_ptr().cast(), ((self >> 16) & mask).0);
            [Self(low), Self(high)]
        }

        fn lookup(self, table: &[u8; 16]) -> Self {
            Self(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), self.0))
        }

        fn shift_right(self, bits: Self) -> Self { Self(_mm256_srlv_epi32(self.0, bits.0)) }

        fn spread(self, index: usize) -> Self {
            let first = _mm256_broadcastsi128_si256(_mm_loadu_si128(SPREAD.as_ptr().cast()));
            Self(_mm256_shuffle_epi8(self.0, _mm256_add_epi8(first, _mm256_set1_epi8(index as i8))))
        }

        fn select(self, bits: u32, clear: Self, set: Self) -> Self {
            Self(_mm256_blendv_epi8(set.0, clear.0, _mm256_cmpeq_epi8((self & bits).0, _mm256_setzero_si256())))
        }

        fn dot(self, unsigned: Self, signed: Self) -> Self {
            if VNNI {
                Self(_mm256_dpbusd_avx_epi32(self.0, unsigned.0, signed.0))
            } else {
                self + Self(_mm256_setzero_si256()).dot_halves(unsigned, signed).sum_halves(1)
            }
        }

        fn dot_halves(self, unsigned: Self, signed: Self) -> Self {
            Self(dot_halves(self.0, unsigned.0, signed.0))
        }

        fn sum_halves(self, factor: i16) -> Self { Self(_mm256_madd_epi16(self.0, _mm256_set1_epi16(factor))) }
    }
}

impl Floats for F256 {
    intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn bits_as_exponent(self) -> Self { Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0)))) }
        fn store(self, out: &mut [f32]) -> () { _mm256_storeu_ps(out[..8].as_mut_ptr(), self.0) }

        fn store_bytes(self, out: &mut [i8]) -> () {
            let words = _mm256_cvtps_epi32(self.0);
            let halves = _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
            _mm_storel_epi64(out[..8].as_mut_ptr().cast(), _mm_packs_epi16(halves, halves))
        }

        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Avx512<const VNNI: bool>(());
#[derive(Clone, Copy)]
pub(crate) struct U512<const VNNI: bool>(__m512i);
#[derive(Clone, Copy)]
pub(crate) struct F512(__m512);

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        found.then_some(Self(()))
    }

    intrinsics! {
        #[unsafe] fn four_rows(self, base: *const u8, stride: usize) -> __m512i {
            let mut rows = _mm512_broadcast_i32x4(_mm_loadu_si128(base.cast()));
            rows = _mm512_mask_broadcast_i32x4(rows, 0x00f0, _mm_loadu_si128(base.add(4 * stride).cast()));
            rows = _mm512_mask_broadcast_i32x4(rows, 0x0f00, _mm_loadu_si128(base.add(8 * stride).cast()));
            _mm512_mask_broadcast_i32x4(rows, 0xf000, _mm_loadu_si128(base.add(12 * stride).cast()))
        }
    }
}

#[inline(never)]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[inline(never)]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
fn with_avx512_vnni<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const LANES: usize = 16;
    const TILE: usize = 8;
    const DOT: bool = VNNI;
    const PERMUTES: bool = true;
    type U = U512<VNNI>;
    type F = F512;

    intrinsics! {
        fn run[R](self, work: impl FnOnce() -> R) -> R { if VNNI { with_avx512_vnni(work) } else { with_avx512(work) } }
        fn words(self, value: u32) -> Self::U { U512(_mm512_set1_epi32(value.cast_signed())) }
        fn floats(self, value: f32) -> F512 { F512(_mm512_set1_ps(value)) }

        #[unsafe] fn quad(self, base: *const u8, stride: usize) -> [Self::U; 4] {
            let a = self.four_rows(base, stride);
            let b = self.four_rows(base.add(stride), stride);
            let c = self.four_rows(base.add(2 * stride), stride);
            let d = self.four_rows(base.add(3 * stride), stride);
            let ab = _mm512_unpacklo_epi32(a, b);
            let cd = _mm512_unpacklo_epi32(c, d);
            let ba = _mm512_unpackhi_epi32(a, b);
            let dc = _mm512_unpackhi_epi32(c, d);
            [
                U512(_mm512_unpacklo_epi64(ab, cd)),
                U512(_mm512_unpackhi_epi64(ab, cd)),
                U512(_mm512_unpacklo_epi64(ba, dc)),
                U512(_mm512_unpackhi_epi64(ba, dc)),
            ]
        }

        #[unsafe] fn widen[const BYTES: usize](self, from: *const u8) -> Self::U {
            U512(match BYTES {
                1 => _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())),
                2 => _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())),
                _ => _mm512_loadu_si512(from.cast()),
            })
        }

        #[unsafe] fn load[E: Element](self, from: *const E) -> F512 {
            match E::KIND {
                Kind::F32 => F512(_mm512_loadu_ps(from.cast())),
                Kind::F16 => F512(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))),
                Kind::Bf16 => (U512::<VNNI>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))) << 16).as_floats(),
                Kind::I8 => U512::<VNNI>(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))).to_floats(),
            }
        }
    }
}

operators! {
    [const V: bool] U512<V>: Add::add(a, b: Self) _mm512_add_epi32(a, b.0);
    [const V: bool] U512<V>: Sub::sub(a, b: Self) _mm512_sub_epi32(a, b.0);
    [const V: bool] U512<V>: BitOr::bitor(a, b: Self) _mm512_or_si512(a, b.0);
    [const V: bool] U512<V>: BitXor::bitxor(a, b: Self) _mm512_xor_si512(a, b.0);
    [const V: bool] U512<V>: BitAnd::bitand(a, b: u32) _mm512_and_si512(a, _mm512_set1_epi32(b.cast_signed()));
    [const V: bool] U512<V>: Shl::shl(a, b: usize) _mm512_sllv_epi32(a, _mm512_set1_epi32(bit_count(b)));
    [const V: bool] U512<V>: Shr::shr(a, b: usize) _mm512_srlv_epi32(a, _mm512_set1_epi32(bit_count(b)));
    [] F512: Add::add(a, b: Self) _mm512_add_ps(a, b.0);
    [] F512: Sub::sub(a, b: Self) _mm512_sub_ps(a, b.0);
    [] F512: Mul::mul(a, b: Self) _mm512_mul_ps(a, b.0);
}

impl<const VNNI: bool> Words for U512<VNNI> {
    type F = F512;

    intrinsics! {
        fn to_floats(self) -> F512 { F512(_mm512_cvtepi32_ps(self.0)) }
        fn as_floats(self) -> F512 { F512(_mm512_castsi512_ps(self.0)) }
        fn half(self) -> F512 { F512(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.0))) }

        // Permuting 64 entries at a time, and then picking by the higher bits, beats the gather instruction.
        fn points[const N: usize](self, grid: &Grid<N>) -> [Self; 2] {
            let entries = grid.halves.as_ptr().cast::<__m512i>();
            macro_rules! pick {
                ($at:expr;) => { _mm512_permutex2var_epi16(*entries.add($at), self.0, *entries.add($at + 1)) };
                ($at:expr; $bit:literal $($lower:literal)*) => {{
                    let clear = pick!($at; $($lower)*);
                    if const { $bit < N } {
                        let is_set = _mm512_test_epi16_mask(self.0, _mm512_set1_epi16($bit));
                        _mm512_mask_blend_epi16(is_set, clear, pick!($at + $bit / 32; $($lower)*))
                    } else {
                        clear
                    }
                }};
            }
            let both = Self(pick!(0; 1024 512 256 128 64));
            [(both & 0x0f0f) | ((both << 12) & 0x0f0f_0000), ((both >> 16) & 0x0f0f) | ((both >> 4) & 0x0f0f_0000)]
        }

        fn lookup(self, table: &[u8; 16]) -> Self {
            Self(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), self.0))
        }

        fn shift_right(self, bits: Self) -> Self { Self(_mm512_srlv_epi32(self.0, bits.0)) }

        fn spread(self, index: usize) -> Self {
            let first = _mm512_broadcast_i32x4(_mm_loadu_si128(SPREAD.as_ptr().cast()));
            Self(_mm512_shuffle_epi8(self.0, _mm512_add_epi8(first, _mm512_set1_epi8(index as i8))))
        }

        fn select(self, bits: u32, clear: Self, set: Self) -> Self {
            let has_bit = _mm512_test_epi8_mask(self.0, _mm512_set1_epi32(bits.cast_signed()));
            Self(_mm512_mask_blend_epi8(has_bit, clear.0, set.0))
        }

        fn dot(self, unsigned: Self, signed: Self) -> Self {
            if VNNI {
                Self(_mm512_dpbusd_epi32(self.0, unsigned.0, signed.0))
            } else {
                self + Self(_mm512_setzero_si512()).dot_halves(unsigned, signed).sum_halves(1)
            }
        }

        fn dot_halves(self, unsigned: Self, signed: Self) -> Self {
            Self(_mm512_add_epi16(self.0, _mm512_maddubs_epi16(unsigned.0, signed.0)))
        }

        fn sum_halves(self, factor: i16) -> Self { Self(_mm512_madd_epi16(self.0, _mm512_set1_epi16(factor))) }
    }
}

impl Floats for F512 {
    intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn bits_as_exponent(self) -> Self { Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0)))) }
        fn store(self, out: &mut [f32]) -> () { _mm512_storeu_ps(out[..16].as_mut_ptr(), self.0) }
        fn store_bytes(self, out: &mut [i8]) -> () {
            _mm_storeu_si128(out[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(self.0)))
        }

        fn sum(self) -> f32 { (F256(_mm512_castps512_ps256(self.0)) + F256(_mm512_extractf32x8_ps::<1>(self.0))).sum() }
    }
}

//! NEON with the dot-product extension, which Arm cores have had since the Cortex-A75.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

use super::intrinsics::{intrinsics, operators};
use super::{Element, Floats, Grid, Kind, Simd, Words};

#[derive(Clone, Copy)]
pub(crate) struct Neon(());
#[derive(Clone, Copy)]
pub(crate) struct U128(uint32x4_t);
#[derive(Clone, Copy)]
pub(crate) struct F128(float32x4_t);

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

#[inline(always)]
pub(super) fn prefetch(line: *const u8, to_l1: bool) {
    // SAFETY: a prefetch never faults.
    unsafe {
        if to_l1 {
            asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        } else {
            asm!("prfm pldl2keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    const TILE: usize = 8;
    const DOT: bool = true;
    type U = U128;
    type F = F128;

    #[inline(never)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    intrinsics! {
        fn words(self, value: u32) -> U128 { U128(vdupq_n_u32(value)) }
        fn floats(self, value: f32) -> F128 { F128(vdupq_n_f32(value)) }

        #[unsafe] fn quad(self, base: *const u8, stride: usize) -> [U128; 4] {
            let a = self.widen::<4>(base).0;
            let b = self.widen::<4>(base.add(stride)).0;
            let c = self.widen::<4>(base.add(2 * stride)).0;
            let d = self.widen::<4>(base.add(3 * stride)).0;
            let low = vzipq_u32(vzip1q_u32(a, c), vzip1q_u32(b, d));
            let high = vzipq_u32(vzip2q_u32(a, c), vzip2q_u32(b, d));
            [U128(low.0), U128(low.1), U128(high.0), U128(high.1)]
        }

        #[unsafe] fn widen[const BYTES: usize](self, from: *const u8) -> U128 {
            U128(match BYTES {
                1 => vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(from.cast::<u32>().read_unaligned().into())))),
                2 => vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))),
                _ => vreinterpretq_u32_u8(vld1q_u8(from)),
            })
        }

        #[unsafe] fn load[E: Element](self, from: *const E) -> F128 {
            match E::KIND {
                Kind::F32 => self.widen::<4>(from.cast()).as_floats(),
                Kind::F16 => from_halves(vreinterpret_u16_u8(vld1_u8(from.cast()))),
                Kind::Bf16 => (self.widen::<2>(from.cast()) << 16).as_floats(),
                Kind::I8 => {
                    let bytes = vcreate_s8(from.cast::<u32>().read_unaligned().into());
                    F128(vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes)))))
                }
            }
        }
    }
}

#[inline(always)]
fn from_halves(halves: uint16x4_t) -> F128 {
    let floats;
    // SAFETY: every 64-bit Arm has the instruction.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    F128(floats)
}

operators! {
    [] U128: Add::add(a, b: Self) vaddq_u32(a, b.0);
    [] U128: Sub::sub(a, b: Self) vsubq_u32(a, b.0);
    [] U128: BitOr::bitor(a, b: Self) vorrq_u32(a, b.0);
    [] U128: BitXor::bitxor(a, b: Self) veorq_u32(a, b.0);
    [] U128: BitAnd::bitand(a, b: u32) vandq_u32(a, vdupq_n_u32(b));
    [] U128: Shl::shl(a, b: usize) vshlq_u32(a, vdupq_n_s32(b as i32));
    [] U128: Shr::shr(a, b: usize) vshlq_u32(a, vdupq_n_s32(-(b as i32)));
    [] F128: Add::add(a, b: Self) vaddq_f32(a, b.0);
    [] F128: Sub::sub(a, b: Self) vsubq_f32(a, b.0);
    [] F128: Mul::mul(a, b: Self) vmulq_f32(a, b.0);
}

impl U128 {
    intrinsics! {
        fn bytes(self) -> uint8x16_t { vreinterpretq_u8_u32(self.0) }
        fn of_bytes(bytes: uint8x16_t) -> Self { Self(vreinterpretq_u32_u8(bytes)) }
    }
}

impl Words for U128 {
    type F = F128;

    intrinsics! {
        fn to_floats(self) -> F128 { F128(vcvtq_f32_s32(vreinterpretq_s32_u32(self.0))) }
        fn as_floats(self) -> F128 { F128(vreinterpretq_f32_u32(self.0)) }
        fn half(self) -> F128 { from_halves(vmovn_u32(self.0)) }
        fn lookup(self, table: &[u8; 16]) -> Self { Self::of_bytes(vqtbl1q_u8(vld1q_u8(table.as_ptr()), self.bytes())) }

        fn points[const N: usize](self, grid: &Grid<N>) -> [Self; 2] {
            let indices: [[u16; 2]; 4] = std::mem::transmute(self.0);
            let mut points = [[0; 4]; 2];
            for (lane, [low, high]) in indices.into_iter().enumerate() {
                points[0][lane] = grid.points[usize::from(low) % N];
                points[1][lane] = grid.points[usize::from(high) % N];
            }
            [Self(vld1q_u32(points[0].as_ptr())), Self(vld1q_u32(points[1].as_ptr()))]
        }

        fn shift_right(self, bits: Self) -> Self { Self(vshlq_u32(self.0, vnegq_s32(vreinterpretq_s32_u32(bits.0)))) }

        fn spread(self, index: usize) -> Self {
            let first = vld1q_u8([0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12].as_ptr());
            Self::of_bytes(vqtbl1q_u8(self.bytes(), vaddq_u8(first, vdupq_n_u8(index as u8))))
        }

        fn select(self, bits: u32, clear: Self, set: Self) -> Self {
            let has_bit = vtstq_u8(self.bytes(), Self(vdupq_n_u32(bits)).bytes());
            Self::of_bytes(vbslq_u8(has_bit, set.bytes(), clear.bytes()))
        }

        // The instruction takes signed bytes on both sides, so an unsigned one is first moved down by 128.
        fn dot(self, unsigned: Self, signed: Self) -> Self {
            let minus_128 = Self(vdupq_n_u32(0x8080_8080));
            self.dot_small(unsigned ^ minus_128, signed) - Self(vdupq_n_u32(0)).dot_small(minus_128, signed)
        }

        fn dot_small(self, unsigned: Self, signed: Self) -> Self {
            let mut sums = self.0;
            asm!(
                ".arch_extension dotprod",
                "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                inout(vreg) sums, in(vreg) unsigned.0, in(vreg) signed.0,
                options(pure, nomem, nostack, preserves_flags),
            );
            Self(sums)
        }

        fn dot_halves(self, unsigned: Self, signed: Self) -> Self {
            let unsigned = vreinterpretq_u16_u32(unsigned.0);
            let signed = vreinterpretq_s16_u32(signed.0);
            let even = vreinterpretq_s16_u16(vandq_u16(unsigned, vdupq_n_u16(0xff)));
            let odd = vreinterpretq_s16_u16(vshrq_n_u16::<8>(unsigned));
            let sums = vmlaq_s16(vreinterpretq_s16_u32(self.0), even, vshrq_n_s16::<8>(vshlq_n_s16::<8>(signed)));
            Self(vreinterpretq_u32_s16(vmlaq_s16(sums, odd, vshrq_n_s16::<8>(signed))))
        }

        fn sum_halves(self, factor: i16) -> Self {
            Self(vreinterpretq_u32_s32(vmulq_n_s32(vpaddlq_s16(vreinterpretq_s16_u32(self.0)), factor.into())))
        }
    }
}

impl Floats for F128 {
    intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn max(self, other: Self) -> Self { Self(vbslq_f32(vcgtq_f32(self.0, other.0), self.0, other.0)) }
        fn bits_as_exponent(self) -> Self { (U128(vreinterpretq_u32_f32(self.0)) << 23).as_floats() }
        fn store(self, out: &mut [f32]) -> () { vst1q_f32(out[..4].as_mut_ptr(), self.0) }
        fn sum(self) -> f32 { vaddvq_f32(self.0) }

        fn store_bytes(self, out: &mut [i8]) -> () {
            let halves = vmovn_s32(vcvtq_s32_f32(self.0));
            let word = vget_lane_u32::<0>(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves))));
            out[..4].as_mut_ptr().cast::<u32>().write_unaligned(word)
        }
    }
}

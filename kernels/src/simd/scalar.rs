//! One lane of plain arithmetic: the portable path, and the definition of each operation.

use std::ops::{Add, BitAnd, BitOr, BitXor, Shl, Shr, Sub};

use half::f16;

use super::{Element, Floats, Grid, Simd, Words};

#[derive(Clone, Copy)]
pub(crate) struct Scalar;

#[derive(Clone, Copy)]
pub(crate) struct Word(pub u32);

impl Simd for Scalar {
    const LANES: usize = 1;
    const TILE: usize = 4;
    const DOT: bool = true;
    type U = Word;
    type F = f32;

    #[inline(never)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn words(self, value: u32) -> Word {
        Word(value)
    }

    fn floats(self, value: f32) -> f32 {
        value
    }

    unsafe fn quad(self, base: *const u8, _: usize) -> [Word; 4] {
        // SAFETY: the caller's promise.
        unsafe { base.cast::<[u32; 4]>().read_unaligned() }.map(Word)
    }

    unsafe fn widen<const BYTES: usize>(self, from: *const u8) -> Word {
        let mut bytes = [0; 4];
        // SAFETY: the caller's promise.
        bytes[..BYTES].copy_from_slice(unsafe { std::slice::from_raw_parts(from, BYTES) });
        Word(u32::from_le_bytes(bytes))
    }

    unsafe fn load<E: Element>(self, from: *const E) -> f32 {
        // SAFETY: the caller's promise.
        unsafe { from.read_unaligned() }.to_f32()
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident($right:pat_param => $type:ty) |$left:ident| $result:expr;)*) => {$(
        impl $trait<$type> for Word {
            type Output = Self;
            #[inline(always)]
            fn $method(self, $right: $type) -> Self {
                let Self($left) = self;
                Self($result)
            }
        }
    )*};
}

operators! {
    Add::add(Word(b) => Word) |a| a.wrapping_add(b);
    Sub::sub(Word(b) => Word) |a| a.wrapping_sub(b);
    BitOr::bitor(Word(b) => Word) |a| a | b;
    BitXor::bitxor(Word(b) => Word) |a| a ^ b;
    BitAnd::bitand(b => u32) |a| a & b;
    Shl::shl(b => usize) |a| a << b;
    Shr::shr(b => usize) |a| a >> b;
}

impl Word {
    #[inline(always)]
    fn product(self, signed: Self, byte: usize) -> i32 {
        i32::from(self.0.to_le_bytes()[byte]) * i32::from(signed.0.to_le_bytes()[byte].cast_signed())
    }
}

impl Words for Word {
    type F = f32;

    fn to_floats(self) -> f32 {
        self.0.cast_signed() as f32
    }

    fn half(self) -> f32 {
        f16::from_bits(self.0 as u16).to_f32()
    }

    fn as_floats(self) -> f32 {
        f32::from_bits(self.0)
    }

    fn points<const N: usize>(self, grid: &Grid<N>) -> [Self; 2] {
        [Self(grid.points[self.0 as usize % N]), Self(grid.points[(self.0 >> 16) as usize % N])]
    }

    fn lookup(self, table: &[u8; 16]) -> Self {
        Self(u32::from_le_bytes(self.0.to_le_bytes().map(|byte| table[usize::from(byte & 15)])))
    }

    fn shift_right(self, bits: Self) -> Self {
        Self(self.0 >> bits.0)
    }

    fn spread(self, index: usize) -> Self {
        Self(self.byte(index).0 * 0x0101_0101)
    }

    fn select(self, bits: u32, clear: Self, set: Self) -> Self {
        let mask = u32::from_le_bytes((self.0 & bits).to_le_bytes().map(|byte| if byte == 0 { 0 } else { 0xff }));
        Self(clear.0 & !mask | set.0 & mask)
    }

    #[inline(always)]
    fn dot(self, unsigned: Self, signed: Self) -> Self {
        Self(self.0.wrapping_add_signed((0..4).map(|byte| unsigned.product(signed, byte)).sum()))
    }

    fn dot_halves(self, unsigned: Self, signed: Self) -> Self {
        let half = |at: usize| {
            let products = unsigned.product(signed, at) + unsigned.product(signed, at + 1);
            (self.0 >> (8 * at)).wrapping_add_signed(products) & 0xffff
        };
        Self(half(0) | half(2) << 16)
    }

    fn sum_halves(self, factor: i16) -> Self {
        Self(((i32::from(self.0 as i16) + i32::from((self.0 >> 16) as i16)) * i32::from(factor)).cast_unsigned())
    }
}

impl Floats for f32 {
    /// Not fused: without the instruction, that is a slow library call.
    fn mul_add(self, factor: f32, addend: f32) -> f32 {
        self * factor + addend
    }

    fn store(self, out: &mut [f32]) {
        out[0] = self;
    }

    fn max(self, other: f32) -> f32 {
        if self > other { self } else { other }
    }

    fn bits_as_exponent(self) -> f32 {
        f32::from_bits(self.to_bits() << 23)
    }

    fn store_bytes(self, out: &mut [i8]) {
        out[0] = self as i8;
    }

    fn sum(self) -> f32 {
        self
    }
}

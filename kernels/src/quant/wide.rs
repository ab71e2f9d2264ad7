//! IQ3_S and IQ3_XXS with their grid looked up once, at the load. A weight is then a nibble: its sign, and its level's
//! digit. The products are the very same.

use super::block::{Block, Codes, NIBBLES, Sink, block, eight};
use super::codebook::{HALF_LEVELS, Iq3S, Iq3Xxs, odd, signed_codes};
use super::grids::{self, IQ3_S_LEVELS};
use super::panel::Panel;
use super::{Format, Visitor};
use crate::simd::{Simd, Words};

const BYTES: usize = 134;

block! {
    /// f16 scale, eight 4-bit scales, and a word for each 8 weights. Its low nibbles are the first four.
    WideIq3S: 256 in 134, zero 16, Codes<5, 1> => |block, sink| {
        unpack(&block, block.scale(), &const { signed_codes(Self::ZERO, IQ3_S_LEVELS) }, sink);
    }
}

block! {
    /// As [`WideIq3S`].
    WideIq3Xxs: 256 in 134, zero 32, Codes<6, 1> => |block, sink| {
        let scale = block.scale() * block.simd.floats(0.5);
        unpack(&block, scale, &const { signed_codes(Self::ZERO, HALF_LEVELS) }, sink);
    }
}

#[inline(always)]
fn unpack<S: Simd, B: Block>(block: &Panel<S, B>, scale: S::F, codes: &[u8; 16], sink: &mut impl Sink<S>) {
    let mut scales = block.quad(2)[0];
    for group in 0..8 {
        let words = block.quad(6 + 16 * group);
        let codes = eight!(|j| ((words[j / 2] >> (j % 2 * 4)) & NIBBLES).lookup(codes));
        sink.scaled(codes, scale * odd(block.simd, scales & 15));
        scales = scales >> 4;
    }
}

impl Format {
    pub(crate) fn has_wide_form(self) -> bool {
        matches!(self, Self::IQ3_S | Self::IQ3_XXS)
    }

    /// The size of this many weights in the wide form, or as stored if there is none.
    pub fn wide_bytes(self, weights: usize) -> usize {
        if self.has_wide_form() { weights / WideIq3S::WEIGHTS * BYTES } else { self.bytes(weights) }
    }

    pub(crate) fn visit_wide<V: Visitor>(self, visitor: V) -> V::Output {
        assert!(self.has_wide_form());
        if self == Self::IQ3_S { visitor.block::<WideIq3S>() } else { visitor.block::<WideIq3Xxs>() }
    }

    /// Fills `bytes` with wide blocks, from as many stored ones at its start.
    pub(crate) fn widen(self, bytes: &mut [u8]) {
        let stored_bytes = self.block().1;
        for block in (0..bytes.len() / BYTES).rev() {
            let stored = &bytes[block * stored_bytes..][..stored_bytes];
            let words = if self == Self::IQ3_S { widen_iq3_s(stored) } else { widen_iq3_xxs(stored) };
            bytes.copy_within(block * stored_bytes..block * stored_bytes + 2, block * BYTES);
            bytes[block * BYTES + 2..][..BYTES - 2].copy_from_slice(bytemuck::cast_slice(&words));
        }
    }
}

fn widen_iq3_s(stored: &[u8]) -> [u32; 33] {
    assert_eq!(stored.len(), Iq3S::BYTES);
    let mut words = [bytemuck::pod_read_unaligned(&stored[106..]); 33];
    for (at, word) in words[1..].iter_mut().enumerate() {
        let point = |number: usize| {
            let ninth = (stored[66 + number / 8] >> (number % 8)) & 1;
            grids::IQ3_S.points[usize::from(stored[2 + number]) | usize::from(ninth) << 8]
        };
        *word = nibbles(point(2 * at), point(2 * at + 1), stored[74 + at]);
    }
    words
}

fn widen_iq3_xxs(stored: &[u8]) -> [u32; 33] {
    assert_eq!(stored.len(), Iq3Xxs::BYTES);
    let point = |number: usize| grids::IQ3_XXS.points[usize::from(stored[2 + number])];
    let mut words = [0; 33];
    for at in 0..32 {
        let tail: u32 = bytemuck::pod_read_unaligned(&stored[66 + at / 4 * 4..][..4]);
        let seven = (tail >> (at % 4 * 7)) & 0x7f;
        words[0] |= tail >> 28 << (at / 4 * 4);
        words[1 + at] = nibbles(point(2 * at), point(2 * at + 1), (seven | seven.count_ones() << 7) as u8);
    }
    words
}

/// Eight weights, from their two points and a bit for each sign.
#[inline(always)]
fn nibbles(first: u32, second: u32, signs: u8) -> u32 {
    // The product has bit `i` of a nibble at the start of byte `i`.
    let minus = |signs: u32| ((signs * 0x0020_4081) & 0x0101_0101) << 3;
    let low = first | minus(u32::from(signs & 15));
    let high = second | minus(u32::from(signs >> 4));
    low | high << 4
}

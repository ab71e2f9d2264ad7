//! Formats of 256 weights that pick each 4 or 8 from a grid.
//!
//! AVX-512 looks points up in its registers, by an index in each half of a word. The others are fastest if they take an
//! index byte straight from memory.

use super::block::{BIT_OF_WEIGHT, Block, Codes, NIBBLES, ONES, Sink, block, eight, unrolled};
use super::grids::{self, IQ2_LEVELS, IQ3_S_LEVELS, IQ3_XXS_LEVELS};
use super::panel::Panel;
use crate::simd::{Grid, Simd, Words};

const EVEN_BYTES: u32 = 0x00ff_00ff;
/// Half of IQ3_XXS's levels, which are all even. Without VNNI, smaller codes can be summed in 16 bits for longer.
pub(super) const HALF_LEVELS: [u8; 8] = {
    let mut levels = IQ3_XXS_LEVELS;
    let mut digit = 0;
    while digit < 8 {
        levels[digit] /= 2;
        digit += 1;
    }
    levels
};

block! {
    /// f16 scale, 64 low index bytes, 64 ninth bits, 256 signs, eight 4-bit scales.
    Iq3S: 256 in 110, zero 16, Codes<5, 1> => |block, sink| {
        let scale = block.scale();
        let high = block.quad(66);
        let signs = block.octet(74);
        let [.., scales] = block.quad(94);
        for pair in 0..4 {
            let low = block.quad(2 + 16 * pair);
            unrolled!(half in [0, 1] {
                let group = 2 * pair + half;
                let ninths = high[pair / 2].byte(pair % 2 * 2 + half);
                let [a, b, c, d] = iq3_s_points(&block, 2 + 8 * group, low[2 * half], ninths);
                let [e, f, g, h] = iq3_s_points(&block, 6 + 8 * group, low[2 * half + 1], ninths >> 4);
                let codes = iq3_codes(&block, [a, b, c, d, e, f, g, h], signs[group], IQ3_S_LEVELS);
                sink.scaled(codes, scale * odd(block.simd, (scales >> (4 * group)) & 15));
            });
        }
    }
}

block! {
    /// f16 scale, 64 index bytes, and for each 32 a word of four 7-bit signs and a scale.
    Iq3Xxs: 256 in 98, zero 32, Codes<6, 1> => |block, sink| {
        let scale = block.scale() * block.simd.floats(0.5);
        let tails = block.octet(66);
        for pair in 0..4 {
            let indices = block.quad(2 + 16 * pair);
            unrolled!(half in [0, 1] {
                let tail = tails[2 * pair + half];
                let offset = 2 + 16 * pair + 8 * half;
                let [a, b, c, d] = byte_points(&block, offset, indices[2 * half], &grids::IQ3_XXS);
                let [e, f, g, h] = byte_points(&block, offset + 4, indices[2 * half + 1], &grids::IQ3_XXS);
                let codes = iq3_codes(&block, [a, b, c, d, e, f, g, h], packed_signs(tail), HALF_LEVELS);
                sink.scaled(codes, scale * odd(block.simd, tail >> 28));
            });
        }
    }
}

block! {
    /// f16 scale, and for each 32: four index bytes, then a word of four 7-bit signs and a scale.
    Iq2Xxs: 256 in 66, zero 64, Codes<7, 1> => |block, sink| {
        let scale = block.scale() * block.simd.floats(0.125);
        for pair in 0..4 {
            let words = block.quad(2 + 16 * pair);
            unrolled!(half in [0, 1] {
                let points = byte_points(&block, 2 + 16 * pair + 8 * half, words[2 * half], &grids::IQ2_XXS);
                let tail = words[2 * half + 1];
                let codes = iq2_codes(&block, points, packed_signs(tail));
                sink.scaled(codes, scale * odd(block.simd, tail >> 28));
            });
        }
    }
}

block! {
    /// f16 scale, 32 halves of a 9-bit index and 7-bit signs, sixteen 4-bit scales.
    Iq2Xs: 256 in 74, zero 64, Codes<7, 2> => |block, sink| {
        let scale = block.scale() * block.simd.floats(0.125);
        let [_, _, scales @ ..] = block.quad(58);
        for pair in 0..4 {
            let words = block.quad(2 + 16 * pair);
            unrolled!(half in [0, 1] {
                let group = 2 * pair + half;
                let a = words[2 * half];
                let b = words[2 * half + 1];
                let [p, q] = a.points(&grids::IQ2_XS);
                let [r, s] = b.points(&grids::IQ2_XS);
                let signs = ((a >> 9) & 0x7f) | ((a >> 25) << 8) | ((b << 7) & 0x7f_0000) | ((b >> 25) << 24);
                let scales = nibble_scales(block.simd, scale, scales[group / 4].byte(group % 4));
                sink.scaled_by_16(iq2_codes(&block, [p, q, r, s], with_parity(signs)), scales);
            });
        }
    }
}

block! {
    /// f16 scale, 32 low index bytes, 256 signs, 32 high pairs of bits, sixteen 4-bit scales.
    Iq2S: 256 in 82, zero 64, Codes<7, 2> => |block, sink| {
        let scale = block.scale() * block.simd.floats(0.125);
        let low = block.octet(2);
        let signs = block.octet(34);
        let tail = block.quad(66);
        for group in 0..8 {
            let points = points(low[group], tail[group / 4].byte(group % 4), 2, &grids::IQ2_S);
            let scales = nibble_scales(block.simd, scale, tail[2 + group / 4].byte(group % 4));
            sink.scaled_by_16(iq2_codes(&block, points, signs[group]), scales);
        }
    }
}

block! {
    /// f16 scale, 32 low index bytes, and for each 32 a half of four high triples of bits, a scale and a sign.
    Iq1S: 256 in 50, zero 16, Codes<5, 1> => |block, sink| {
        let scale = block.scale() * block.simd.floats(0.125);
        let low = block.octet(2);
        let tails = block.quad(34);
        for group in 0..8 {
            let tail = tails[group / 2] >> (group % 2 * 16);
            let codes = iq1_codes(block.simd, points(low[group], tail, 3, &grids::IQ1), [tail >> 15; 4]);
            sink.scaled(codes, scale * odd(block.simd, (tail >> 12) & 7));
        }
    }
}

block! {
    /// 32 low index bytes, 32 nibbles of a high triple and a sign, and four halves that each hold four 3-bit scales
    /// and a nibble of the f16 scale.
    Iq1M: 256 in 56, zero 16, Codes<5, 2> => |block, sink| {
        let low = block.octet(0);
        let high = block.quad(32);
        let [_, _, a, b] = block.quad(40);
        let scale = ((a >> 12) & 0xf) | ((a >> 24) & 0xf0) | ((b >> 4) & 0xf00) | ((b >> 16) & 0xf000);
        let scale = scale.half() * block.simd.floats(0.125);
        for group in 0..8 {
            let high = high[group / 2] >> (group % 2 * 16);
            let downs = [high >> 3, high >> 7, high >> 11, high >> 15];
            let codes = iq1_codes(block.simd, points(low[group], high, 4, &grids::IQ1), downs);
            let scales = [a, b][group / 4] >> (group / 2 % 2 * 16 + group % 2 * 6);
            sink.scaled_by_16(codes, [scale * odd(block.simd, scales & 7), scale * odd(block.simd, (scales >> 3) & 7)]);
        }
    }
}

/// `2n + 1`, which is how these formats read a small scale.
#[inline(always)]
pub(super) fn odd<S: Simd>(simd: S, n: S::U) -> S::F {
    (n + n + simd.words(1)).to_floats()
}

#[inline(always)]
fn nibble_scales<S: Simd>(simd: S, scale: S::F, byte: S::U) -> [S::F; 2] {
    [scale * odd(simd, byte & 15), scale * odd(simd, byte >> 4)]
}

/// The points of four index bytes, which are `indices` and lie at `offset`.
#[inline(always)]
fn byte_points<S: Simd, B: Block>(block: &Panel<S, B>, offset: usize, indices: S::U, grid: &Grid<256>) -> [S::U; 4] {
    if S::PERMUTES { points(indices, indices, 0, grid) } else { block.gather(offset, &grid.points) }
}

/// As [`byte_points`], with a ninth bit for each.
#[inline(always)]
fn iq3_s_points<S: Simd>(block: &Panel<S, Iq3S>, offset: usize, low: S::U, ninths: S::U) -> [S::U; 4] {
    if S::PERMUTES {
        return points(low, ninths, 1, &grids::IQ3_S);
    }
    let mut points = block.gather(offset, &grids::IQ3_S_PAIRS);
    unrolled!(j in [0, 1, 2, 3] {
        points[j] = points[j].shift_right((ninths << 2 >> j) & 4) & NIBBLES;
    });
    points
}

/// Four points, given a byte of each index, and in `high` a field of `bits` with the rest of each.
#[inline(always)]
fn points<U: Words, const N: usize>(low: U, high: U, bits: usize, grid: &Grid<N>) -> [U; 4] {
    // The first two fields go to the low half, and the others to the high one.
    let high = if bits == 0 { high } else { (high & 0xff) | (high << (16 - 2 * bits)) & 0xffff_0000 };
    let [a, c] = ((low & EVEN_BYTES) | ((high << 8) & !EVEN_BYTES)).points(grid);
    let [b, d] = (((low >> 8) & EVEN_BYTES) | ((high << (8 - bits)) & !EVEN_BYTES)).points(grid);
    [a, b, c, d]
}

/// The codes of the levels, and then of their negatives.
pub(super) const fn signed_codes<const N: usize>(zero: u8, levels: [u8; N]) -> [u8; 16] {
    let mut codes = [zero; 16];
    let mut digit = 0;
    while digit < N {
        codes[digit] = zero + levels[digit];
        codes[8 + digit] = zero - levels[digit];
        digit += 1;
    }
    codes
}

#[inline(always)]
fn with_signs<S: Simd>(simd: S, digits: [S::U; 8], signs: S::U, codes: &[u8; 16]) -> [S::U; 8] {
    let minus = simd.words(8 * ONES);
    eight!(|j| signs.spread(j / 2).select(BIT_OF_WEIGHT[j % 2], digits[j], digits[j] | minus).lookup(codes))
}

#[inline(always)]
fn iq3_codes<S: Simd, B: Block>(block: &Panel<S, B>, points: [S::U; 8], signs: S::U, levels: [u8; 8]) -> [S::U; 8] {
    with_signs(block.simd, points, signs, &signed_codes(B::ZERO, levels))
}

#[inline(always)]
fn iq2_codes<S: Simd, B: Block>(block: &Panel<S, B>, points: [S::U; 4], signs: S::U) -> [S::U; 8] {
    with_signs(block.simd, eight_digits(points), signs, &const { signed_codes(B::ZERO, IQ2_LEVELS) })
}

#[inline(always)]
fn eight_digits<U: Words>(points: [U; 4]) -> [U; 8] {
    eight!(|j| (points[j / 2] >> (j % 2 * 2)) & (3 * ONES))
}

/// 32 signs from four fields of 7 bits.
#[inline(always)]
fn packed_signs<U: Words>(word: U) -> U {
    with_parity((word & 0x7f) | ((word << 1) & 0x7f00) | ((word << 2) & 0x7f_0000) | ((word << 3) & 0x7f00_0000))
}

/// Each byte's eighth sign is the one that makes the count of minus signs even.
#[inline(always)]
fn with_parity<U: Words>(signs: U) -> U {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    signs | ((signs ^ (signs >> 4)) & NIBBLES).lookup(&ODD)
}

/// Weights of -1, 0 or 1, moved up by an eighth, or down if the lowest bit of their point's `down` is set. Codes count
/// eighths.
#[inline(always)]
fn iq1_codes<S: Simd>(simd: S, points: [S::U; 4], downs: [S::U; 4]) -> [S::U; 8] {
    let digits = eight_digits(points);
    eight!(|j| (digits[j] << 3) + simd.words(9 * ONES) - ((downs[j / 2] & 1) << 1).spread(0))
}

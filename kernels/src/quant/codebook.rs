//! Formats of 256 weights that pick each 4 or 8 from a grid.

use super::block::{BIT_OF_WEIGHT, Block, Codes, NIBBLES, ONES, Panel, Sink, block, eight};
use super::grids;
use crate::simd::{Simd, Words};

const IQ2_LEVELS: [u8; 16] = [8, 25, 43, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

block! {
    /// f16 scale, 64 low index bytes, 64 ninth bits, 256 signs, eight 4-bit scales.
    Iq3S: 256 in 110, zero 16, Codes<5, 1> => |block, sink| {
        let (scale, high, signs, scales) = (block.scale(), block.quad(66), block.octet(74), block.word(106));
        for pair in 0..4 {
            let low = block.quad(2 + 16 * pair);
            for half in 0..2 {
                let group = 2 * pair + half;
                let ninths = high[group / 4].byte(group % 4);
                let sizes = eight!(|j| {
                    (low[2 * half + j / 4].byte(j % 4) | ((ninths << (8 - j)) & 256)).gather(&grids::IQ3_S)
                });
                sink.scaled(signed(&block, sizes, signs[group]), scale * odd(block.simd, (scales >> (4 * group)) & 15));
            }
        }
    }
}

block! {
    /// f16 scale, 64 index bytes, and for each 32 a word of four 7-bit signs and a scale.
    Iq3Xxs: 256 in 98, zero 64, Codes<7, 1> => |block, sink| {
        let (scale, tails) = (block.scale() * block.simd.floats(0.25), block.octet(66));
        for pair in 0..4 {
            let indices = block.quad(2 + 16 * pair);
            for half in 0..2 {
                let tail = tails[2 * pair + half];
                let sizes = eight!(|j| indices[2 * half + j / 4].byte(j % 4).gather(&grids::IQ3_XXS));
                sink.scaled(signed(&block, sizes, packed_signs(tail)), scale * odd(block.simd, tail >> 28));
            }
        }
    }
}

block! {
    /// f16 scale, and for each 32: four index bytes, then a word of four 7-bit signs and a scale.
    Iq2Xxs: 256 in 66, zero 64, Codes<7, 1> => |block, sink| {
        let scale = block.scale() * block.simd.floats(0.125);
        for pair in 0..4 {
            let words = block.quad(2 + 16 * pair);
            for half in 0..2 {
                let (low, tail) = (words[2 * half], words[2 * half + 1]);
                let sizes = iq2_sizes([low.byte(0), low.byte(1), low.byte(2), low.byte(3)], &grids::IQ2_XXS);
                sink.scaled(signed(&block, sizes, packed_signs(tail)), scale * odd(block.simd, tail >> 28));
            }
        }
    }
}

block! {
    /// f16 scale, 32 halves of a 9-bit index and 7-bit signs, sixteen 4-bit scales.
    Iq2Xs: 256 in 74, zero 64, Codes<7, 2> => |block, sink| {
        let (scale, [_, _, scales @ ..]) = (block.scale() * block.simd.floats(0.125), block.quad(58));
        for pair in 0..4 {
            let words = block.quad(2 + 16 * pair);
            for half in 0..2 {
                let (group, a, b) = (2 * pair + half, words[2 * half], words[2 * half + 1]);
                let sizes = iq2_sizes([a, a >> 16, b, b >> 16], &grids::IQ2_XS);
                let signs = ((a >> 9) & 0x7f) | ((a >> 25) << 8) | ((b << 7) & 0x7f_0000) | ((b >> 25) << 24);
                let scales = nibble_scales(block.simd, scale, scales[group / 4].byte(group % 4));
                sink.scaled_by_16(signed(&block, sizes, with_parity(signs)), scales);
            }
        }
    }
}

block! {
    /// f16 scale, 32 low index bytes, 256 signs, 32 high pairs of bits, sixteen 4-bit scales.
    Iq2S: 256 in 82, zero 64, Codes<7, 2> => |block, sink| {
        let scale = block.scale() * block.simd.floats(0.125);
        let (low, signs, tail) = (block.octet(2), block.octet(34), block.quad(66));
        for group in 0..8 {
            let high = tail[group / 4].byte(group % 4);
            let mut indices = [high; 4];
            for (i, index) in indices.iter_mut().enumerate() {
                *index = low[group].byte(i) | ((high >> (2 * i)) << 8);
            }
            let scales = nibble_scales(block.simd, scale, tail[2 + group / 4].byte(group % 4));
            sink.scaled_by_16(signed(&block, iq2_sizes(indices, &grids::IQ2_S), signs[group]), scales);
        }
    }
}

block! {
    /// f16 scale, 32 low index bytes, and for each 32 a half of four high triples of bits, a scale and a sign.
    Iq1S: 256 in 50, zero 9, Codes<5, 1> => |block, sink| {
        let (scale, low, tails) = (block.scale() * block.simd.floats(0.125), block.octet(2), block.quad(34));
        for group in 0..8 {
            let tail = tails[group / 2] >> (group % 2 * 16);
            let mut codes = [tail; 8];
            for (i, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
                *codes = iq1_codes(block.simd, low[group].byte(i) | ((tail >> (3 * i)) << 8), tail >> 15);
            }
            sink.scaled(codes, scale * odd(block.simd, (tail >> 12) & 7));
        }
    }
}

block! {
    /// 32 low index bytes, 32 nibbles of a high triple and a sign, and four halves that each hold four 3-bit scales
    /// and a nibble of the f16 scale.
    Iq1M: 256 in 56, zero 9, Codes<5, 2> => |block, sink| {
        let (low, high, [_, _, a, b]) = (block.octet(0), block.quad(32), block.quad(40));
        let scale = ((a >> 12) & 0xf) | ((a >> 24) & 0xf0) | ((b >> 4) & 0xf00) | ((b >> 16) & 0xf000);
        let scale = scale.half() * block.simd.floats(0.125);
        for group in 0..8 {
            let mut codes = [a; 8];
            for (i, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
                let nibble = high[group / 2] >> (group % 2 * 16 + 4 * i);
                *codes = iq1_codes(block.simd, low[group].byte(i) | (nibble << 8), nibble >> 3);
            }
            let scales = [a, b][group / 4] >> (group / 2 % 2 * 16 + group % 2 * 6);
            sink.scaled_by_16(codes, [scale * odd(block.simd, scales & 7), scale * odd(block.simd, (scales >> 3) & 7)]);
        }
    }
}

/// `2n + 1`, which is how these formats read a small scale.
#[inline(always)]
fn odd<S: Simd>(simd: S, n: S::U) -> S::F {
    (n + n + simd.words(1)).to_floats()
}

#[inline(always)]
fn nibble_scales<S: Simd>(simd: S, scale: S::F, byte: S::U) -> [S::F; 2] {
    [scale * odd(simd, byte & 15), scale * odd(simd, byte >> 4)]
}

/// The codes of 32 magnitudes, given a sign bit for each.
#[inline(always)]
fn signed<S: Simd, B: Block>(block: &Panel<S, B>, sizes: [S::U; 8], signs: S::U) -> [S::U; 8] {
    let zero = block.simd.words(u32::from(B::ZERO) * ONES);
    eight!(|j| signs.spread(j / 2).select(BIT_OF_WEIGHT[j % 2], zero + sizes[j], zero - sizes[j]))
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

#[inline(always)]
fn iq2_sizes<U: Words, const N: usize>([a, b, c, d]: [U; 4], grid: &[u32; N]) -> [U; 8] {
    let points = [a.gather(grid), b.gather(grid), c.gather(grid), d.gather(grid)];
    eight!(|j| ((points[j / 2] >> (j % 2 * 4)) & NIBBLES).lookup(&IQ2_LEVELS))
}

/// Eight weights of -1, 0 or 1, moved up by an eighth, or down if the lowest bit of `down` is set. Codes count eighths.
#[inline(always)]
fn iq1_codes<S: Simd>(simd: S, index: S::U, down: S::U) -> [S::U; 2] {
    let point = index.gather(&grids::IQ1);
    let shift = simd.words(2 * ONES) - ((down & 1) << 1).spread(0);
    [((point & NIBBLES) << 3) + shift, ((point >> 1) & (24 * ONES)) + shift]
}

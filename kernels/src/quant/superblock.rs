//! Formats of 256 weights, in which an f16 scales a small integer scale for each 16 or 32.

use super::block::{Block, Codes, Group, NIBBLES, ONES, Sink, block, eight, unrolled};
use super::panel::Panel;
use super::plain::IQ4_LEVELS;
use crate::simd::{Simd, Words};

const PAIRS: u32 = 3 * ONES;

block! {
    /// f16 scale and min, eight 6-bit scales and mins, 256 nibbles.
    Q4K: 256 in 144, zero 0, Codes<4, 1> => |block, sink| {
        let scales = SixBitScales::<S>::new(block.quad(0));
        for pair in 0..4 {
            let bytes = block.octet(16 + 32 * pair);
            scales.give(sink, 2 * pair, eight!(|j| bytes[j] & NIBBLES));
            scales.give(sink, 2 * pair + 1, eight!(|j| (bytes[j] >> 4) & NIBBLES));
        }
    }
}

block! {
    /// As Q4_K, with 256 fifth bits before the nibbles.
    Q5K: 256 in 176, zero 0, Codes<5, 1> => |block, sink| {
        let scales = SixBitScales::<S>::new(block.quad(0));
        let high = block.octet(16);
        for pair in 0..4 {
            let bytes = block.octet(48 + 32 * pair);
            unrolled!(half in [0, 1] {
                let group = 2 * pair + half;
                let codes = eight!(|j| ((bytes[j] >> (4 * half)) & NIBBLES) | (((high[j] >> group) & ONES) << 4));
                scales.give(sink, group, codes);
            });
        }
    }
}

/// The first 16 bytes of Q4_K and Q5_K, with a byte for each group's scale and min.
struct SixBitScales<S: Simd> {
    scale: S::F,
    min: S::F,
    scales: [S::U; 2],
    mins: [S::U; 2],
}

impl<S: Simd> SixBitScales<S> {
    #[inline(always)]
    fn new([halves, scales, mins, rest]: [S::U; 4]) -> Self {
        Self {
            scale: halves.half(),
            min: (halves >> 16).half(),
            scales: [scales & (63 * ONES), (rest & NIBBLES) | ((scales >> 2) & (48 * ONES))],
            mins: [mins & (63 * ONES), ((rest >> 4) & NIBBLES) | ((mins >> 2) & (48 * ONES))],
        }
    }

    #[inline(always)]
    fn give(&self, sink: &mut impl Sink<S>, group: usize, codes: [S::U; 8]) {
        let scale = self.scales[group / 4].byte(group % 4);
        let min = self.mins[group / 4].byte(group % 4);
        sink.offset(codes, self.scale * scale.to_floats(), self.min * min.to_floats());
    }
}

block! {
    /// 256 nibbles, 256 high pairs of bits, 16 signed scales, f16 scale.
    Q6K: 256 in 210, scale at 208, zero 32, Codes<6, 2> => |block, sink| {
        let scale = block.scale();
        let scales = block.quad(192);
        for half in 0..2 {
            let low = [block.octet(64 * half), block.octet(64 * half + 32)];
            let high = block.octet(128 + 32 * half);
            unrolled!(part in [0, 1, 2, 3] {
                let codes = eight!(|j| {
                    ((low[part % 2][j] >> (part / 2 * 4)) & NIBBLES) | (((high[j] >> (2 * part)) & PAIRS) << 4)
                });
                let biased = scales[2 * half + part / 2] ^ block.simd.words(128 * ONES);
                sink.scaled_by_16(codes, byte_scales(block.simd, scale, biased, part % 2, 128));
            });
        }
    }
}

block! {
    /// 256 third bits, 256 pairs of bits, 16 six-bit scales, f16 scale.
    Q3K: 256 in 110, scale at 108, zero 4, Codes<4, 2> => |block, sink| {
        let scale = block.scale();
        let high = block.octet(0);
        let [_, first, second, top] = block.quad(92);
        for half in 0..2 {
            let low = block.octet(32 + 32 * half);
            unrolled!(part in [0, 1, 2, 3] {
                let group = 4 * half + part;
                let codes = eight!(|j| ((low[j] >> (2 * part)) & PAIRS) | (((high[j] >> group) & ONES) << 2));
                let nibbles = ([first, second][part / 2] >> (4 * half)) & NIBBLES;
                let biased = nibbles | (((top >> (group / 2 * 2)) & PAIRS) << 4);
                sink.scaled_by_16(codes, byte_scales(block.simd, scale, biased, part % 2, 32));
            });
        }
    }
}

block! {
    /// 16 bytes of scale and min nibbles, 256 pairs of bits, f16 scale and min.
    Q2K: 256 in 84, zero 0, Codes<4, 2> => |block, sink| {
        let [.., halves] = block.quad(68);
        let nibbles = block.quad(0);
        let scale = halves.half();
        let min = (halves >> 16).half();
        for half in 0..2 {
            let bytes = block.octet(16 + 32 * half);
            unrolled!(part in [0, 1, 2, 3] {
                let both = nibbles[2 * half + part / 2];
                sink.take(Group {
                    codes: eight!(|j| (bytes[j] >> (2 * part)) & PAIRS),
                    scales: byte_scales(block.simd, scale, both & NIBBLES, part % 2, 0),
                    mins: Some(byte_scales(block.simd, min, (both >> 4) & NIBBLES, part % 2, 0)),
                });
            });
        }
    }
}

/// `scale * (byte - bias)` for the first or second pair of bytes.
#[inline(always)]
fn byte_scales<S: Simd>(simd: S, scale: S::F, bytes: S::U, pair: usize, bias: u32) -> [S::F; 2] {
    let first = bytes.byte(2 * pair) - simd.words(bias);
    let second = bytes.byte(2 * pair + 1) - simd.words(bias);
    [scale * first.to_floats(), scale * second.to_floats()]
}

block! {
    /// f16 scale, eight 6-bit scales (high pairs, then nibbles), 256 nibbles that index uneven levels.
    Iq4Xs: 256 in 136, zero 128, Codes<8, 1> => |block, sink| {
        let [head, low, ..] = block.quad(0);
        let scale = head.half();
        for group in 0..8 {
            let biased = ((low >> (4 * group)) & 15) | (((head >> (16 + 2 * group)) & 3) << 4);
            let nibbles = block.nibbles(8 + 16 * group);
            let codes = eight!(|j| nibbles[j].lookup(&IQ4_LEVELS));
            sink.scaled(codes, scale * (biased - block.simd.words(32)).to_floats());
        }
    }
}

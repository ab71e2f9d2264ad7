//! Formats with one scale for the whole block.

use super::block::{BIT_OF_WEIGHT, Block, Codes, ONES, Sink, block, eight};
use super::panel::Panel;
use crate::simd::{Simd, Words};

/// The levels of IQ4_NL and IQ4_XS, plus 128.
pub(crate) const IQ4_LEVELS: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];
/// Twice the values of E2M1, plus 16.
pub(crate) const FP4_LEVELS: [u8; 16] = [16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4];

block! {
    /// f16 scale, 32 signed bytes.
    Q8_0: 32 in 34, zero 128, Codes<8, 1> => |block, sink| {
        let bytes = block.octet(2);
        sink.scaled(eight!(|j| bytes[j] ^ block.simd.words(128 * ONES)), block.scale());
    }
}

block! {
    /// f16 scale, 32 nibbles.
    Q4_0: 32 in 18, zero 8, Codes<4, 1> => |block, sink| {
        sink.scaled(block.nibbles(2), block.scale());
    }
}

block! {
    /// f16 scale, f16 offset, 32 nibbles.
    Q4_1: 32 in 20, zero 0, Codes<4, 1> => |block, sink| {
        let head = block.quad(0)[0];
        sink.offset(block.nibbles(4), head.half(), (head >> 16).half() * block.simd.floats(-1.0));
    }
}

block! {
    /// f16 scale, 32 fifth bits, 32 nibbles.
    Q5_0: 32 in 22, zero 16, Codes<5, 1> => |block, sink| {
        sink.scaled(five_bits(&block, 2), block.scale());
    }
}

block! {
    /// f16 scale, f16 offset, 32 fifth bits, 32 nibbles.
    Q5_1: 32 in 24, zero 0, Codes<5, 1> => |block, sink| {
        let head = block.quad(0)[0];
        sink.offset(five_bits(&block, 4), head.half(), (head >> 16).half() * block.simd.floats(-1.0));
    }
}

#[inline(always)]
fn five_bits<S: Simd, B: Block>(block: &Panel<S, B>, offset: usize) -> [S::U; 8] {
    let high = block.quad(offset)[0];
    let low = block.nibbles(offset + 4);
    let fifth = block.simd.words(16 * ONES);
    eight!(|j| high.spread(j / 2).select(BIT_OF_WEIGHT[j % 2], low[j], low[j] | fifth))
}

block! {
    /// f16 scale, 64 pairs of bits in the weights' own order.
    Q2_0: 64 in 18, zero 1, Codes<4, 1> => |block, sink| {
        // The value of a nibble in which only one pair of bits is left.
        const PAIR: [u8; 16] = [0, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0];
        let scale = block.scale();
        let bytes = block.quad(2);
        for group in 0..2 {
            let codes = eight!(|j| {
                let byte = bytes[2 * group + j / 4].spread(j % 4);
                ((byte & 0x0000_0c03) | ((byte >> 4) & 0x0c03_0000)).lookup(&PAIR)
            });
            sink.scaled(codes, scale);
        }
    }
}

block! {
    /// f16 scale, 32 nibbles that index uneven levels.
    Iq4Nl: 32 in 18, zero 128, Codes<8, 1> => |block, sink| {
        let nibbles = block.nibbles(2);
        sink.scaled(eight!(|j| nibbles[j].lookup(&IQ4_LEVELS)), block.scale());
    }
}

block! {
    /// An exponent byte, 32 four-bit floats.
    Mxfp4: 32 in 17, zero 16, Codes<5, 1> => |block, sink| {
        // 2^(exponent - 128) can be subnormal, so it is made from two normal factors.
        let exponent = block.scale_bits().byte(0);
        let bias = block.simd.words(127 - 64);
        let a = exponent >> 1;
        let b = exponent - (exponent >> 1);
        let scale = ((a + bias) << 23).as_floats() * ((b + bias) << 23).as_floats();
        let nibbles = block.nibbles(1);
        sink.scaled(eight!(|j| nibbles[j].lookup(&FP4_LEVELS)), scale);
    }
}

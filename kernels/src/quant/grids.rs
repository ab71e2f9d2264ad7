//! The codebooks of the IQ formats, from the ggml project. In the files, a point is one digit per weight, and a digit
//! names a level.
//!
//! Here a point is 16 bits. Weights 0 to 3 are in the nibbles 0, 2, 1 and 3, from where two shifts take them to their
//! bytes. Any weights 4 to 7 are in the upper halves of the same nibbles.

use crate::simd::Grid;

pub(crate) static IQ3_S: Grid<512> = points(include_bytes!("grids/iq3_s.txt"));
pub(crate) static IQ3_XXS: Grid<256> = points(include_bytes!("grids/iq3_xxs.txt"));
pub(crate) static IQ2_S: Grid<1024> = points(include_bytes!("grids/iq2_s.txt"));
pub(crate) static IQ2_XS: Grid<512> = points(include_bytes!("grids/iq2_xs.txt"));
pub(crate) static IQ2_XXS: Grid<256> = points(include_bytes!("grids/iq2_xxs.txt"));
pub(crate) static IQ1: Grid<2048> = points(include_bytes!("grids/iq1.txt"));

/// For each low byte of an index: the point without the ninth bit in the low nibbles, and that with it in the high ones.
pub(crate) static IQ3_S_PAIRS: [u32; 256] = {
    let mut pairs = [0; 256];
    let mut low = 0;
    while low < 256 {
        pairs[low] = IQ3_S.points[low] | IQ3_S.points[256 + low] << 4;
        low += 1;
    }
    pairs
};

pub(crate) const IQ3_S_LEVELS: [u8; 8] = [1, 3, 5, 7, 9, 11, 13, 15];
pub(crate) const IQ3_XXS_LEVELS: [u8; 8] = [4, 12, 20, 28, 36, 44, 52, 62];
pub(crate) const IQ2_LEVELS: [u8; 4] = [8, 25, 43, 0];

/// Where a weight's digit is in its point.
pub(crate) const fn shift(weight: usize) -> usize {
    [0, 8, 4, 12][weight % 4] + weight / 4 * 2
}

const fn points<const N: usize>(mut text: &[u8]) -> Grid<N> {
    let mut points = [0; N];
    let mut point = 0;
    let mut weight = 0;
    while let [character, rest @ ..] = text {
        if character.is_ascii_digit() {
            points[point] |= ((*character - b'0') as u16) << shift(weight);
            weight += 1;
        } else if weight > 0 {
            point += 1;
            weight = 0;
        }
        text = rest;
    }
    assert!(point == N);
    Grid::new(points)
}

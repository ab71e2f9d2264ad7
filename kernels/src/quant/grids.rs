//! The codebooks of the IQ formats, from the ggml project. In the files, a point is one digit per weight, and a digit
//! names a level.

/// A byte for each of four weights.
pub(crate) static IQ3_S: [u32; 512] = points(include_bytes!("grids/iq3_s.txt"), &[1, 3, 5, 7, 9, 11, 13, 15]);
pub(crate) static IQ3_XXS: [u32; 256] = points(include_bytes!("grids/iq3_xxs.txt"), &[4, 12, 20, 28, 36, 44, 52, 62]);

/// The digits of eight weights: four in the bytes' low nibbles, then four in their high ones.
pub(crate) static IQ2_S: [u32; 1024] = points(include_bytes!("grids/iq2_s.txt"), &[0, 1, 2]);
pub(crate) static IQ2_XS: [u32; 512] = points(include_bytes!("grids/iq2_xs.txt"), &[0, 1, 2]);
pub(crate) static IQ2_XXS: [u32; 256] = points(include_bytes!("grids/iq2_xxs.txt"), &[0, 1, 2]);
pub(crate) static IQ1: [u32; 2048] = points(include_bytes!("grids/iq1.txt"), &[0, 1, 2]);

const fn points<const N: usize>(mut text: &[u8], levels: &[u32]) -> [u32; N] {
    let (mut points, mut point, mut weight) = ([0; N], 0, 0);
    while let [character, rest @ ..] = text {
        if character.is_ascii_digit() {
            points[point] |= levels[(*character - b'0') as usize] << (weight % 4 * 8 + weight / 4 * 4);
            weight += 1;
        } else if weight > 0 {
            (point, weight) = (point + 1, 0);
        }
        text = rest;
    }
    assert!(point == N);
    points
}

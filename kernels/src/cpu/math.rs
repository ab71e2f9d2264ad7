//! Scalar functions without branches or calls, so that loops over them vectorize.

/// Adding this rounds a small float to an integer, which is left in the low bits.
pub const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Within 3e-7 of the true value. Below -87 it is exactly 0.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let capped = if x > 88.0 { 88.0 } else { x };
    let rounded = capped * std::f32::consts::LOG2_E + ROUNDER;
    let power = rounded - ROUNDER;
    let r = capped - power * LN_2[0] - power * LN_2[1];
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    let result = series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { result }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// Not for loops that should vectorize.
pub fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

#[inline(always)]
pub fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(1.595_769_2 * (x + 0.044_715 * x * x * x))
}

/// With the error function of Abramowitz and Stegun, 7.1.26, which is within 2e-7.
#[inline(always)]
pub fn gelu_erf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    let (whole, rest) = values.as_chunks::<16>();
    let mut lanes = [0.0; 16];
    for values in whole {
        for lane in 0..16 {
            lanes[lane] += values[lane];
        }
    }
    total(lanes) + rest.iter().sum::<f32>()
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<16>();
    let (b, b_rest) = b.as_chunks::<16>();
    let mut lanes = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..16 {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    let mut sum = total(lanes);
    for (a, b) in a_rest.iter().zip(b_rest) {
        sum += a * b;
    }
    sum
}

#[inline(always)]
fn total<const N: usize>(lanes: [f32; N]) -> f32 {
    reduce(lanes, |a, b| a + b)
}

#[inline(always)]
pub fn highest<const N: usize>(lanes: [f32; N]) -> f32 {
    reduce(lanes, |a, b| if b > a { b } else { a })
}

/// A tree is both shorter and more exact than a chain.
#[inline(always)]
fn reduce<const N: usize>(mut lanes: [f32; N], join: impl Fn(f32, f32) -> f32) -> f32 {
    let mut half = N / 2;
    while half > 0 {
        for lane in 0..half {
            lanes[lane] = join(lanes[lane], lanes[lane + half]);
        }
        half /= 2;
    }
    lanes[0]
}

/// Covers `0..$count` with the largest register tiles that fit, running `$body` for each with its `$first` index and
/// its size as the constant `$size`.
macro_rules! tiles {
    ($count:expr, $largest:expr, |$first:ident, $size:ident| $body:expr) => {{
        let (count, mut $first) = ($count, 0);
        tiles!(@each count, $largest, $first, $size, $body, 8 6 4 2 1);
    }};
    (@each $count:ident, $largest:expr, $first:ident, $size:ident, $body:expr, $($tile:literal)*) => {$(
        if const { $tile <= $largest } {
            while $count - $first >= $tile {
                const $size: usize = $tile;
                $body;
                $first += $tile;
            }
        }
    )*};
}
pub(super) use tiles;

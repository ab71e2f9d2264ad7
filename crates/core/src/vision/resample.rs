//! Resizing with the arithmetic of Pillow, which the models' processors use: one axis at a time, in fixed point, and
//! rounded to bytes after each.

use std::f64::consts::PI;

use image::RgbImage;

const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

#[derive(Clone, Copy)]
pub enum Filter {
    Bicubic,
    Lanczos,
}

/// What one new pixel takes from the old ones, from `first` on.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match (self, distance.abs()) {
            (_, x) if x >= self.radius() => 0.0,
            (Self::Lanczos, x) => sinc(x) * sinc(x / 3.0),
            (Self::Bicubic, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x) => -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0),
        }
    }

    /// In shrinking, the filter widens to cover every old pixel.
    fn taps(self, from: usize, to: usize) -> impl Iterator<Item = Taps> {
        let step = from as f64 / to as f64;
        let stretch = step.max(1.0);
        let reach = step.max(1.0) * self.radius();
        (0..to).map(move |new| {
            let centre = (new as f64 + 0.5) * step;
            let near = (centre - reach + 0.5) as usize..from.min((centre + reach + 0.5) as usize);
            let weights = Vec::from_iter(near.clone().map(|old| self.weight((old as f64 + 0.5 - centre) / stretch)));
            let total: f64 = weights.iter().sum();
            let fixed = |weight: &f64| (weight / total * f64::from(1 << FRACTION_BITS)).round() as i32;
            Taps { first: near.start, weights: weights.iter().map(fixed).collect() }
        })
    }

    pub fn resize(self, image: &RgbImage, [width, height]: [usize; 2]) -> RgbImage {
        let old_width = image.width() as usize;
        let old_height = image.height() as usize;
        // The order shows in the rounding. Pillow 13 goes down first if that drops many more rows than columns.
        let bytes = if old_height.saturating_sub(height) > 2 * old_width.saturating_sub(width) {
            self.across(&self.down(image, 3 * old_width, height), old_width, width)
        } else {
            self.down(&self.across(image, old_width, width), 3 * width, height)
        };
        RgbImage::from_raw(width as u32, height as u32, bytes).expect("every pixel was computed")
    }

    fn across(self, bytes: &[u8], from: usize, to: usize) -> Vec<u8> {
        if from == to {
            return bytes.into();
        }
        let all_taps = Vec::from_iter(self.taps(from, to));
        let mut new = Vec::with_capacity(bytes.len() / from * to);
        for row in bytes.as_chunks::<3>().0.chunks_exact(from) {
            for Taps { first, weights } in &all_taps {
                let mut sums = [HALF; 3];
                for (pixel, weight) in row[*first..].iter().zip(weights) {
                    for (sum, &old) in sums.iter_mut().zip(pixel) {
                        *sum += i32::from(old) * weight;
                    }
                }
                new.extend_from_slice(&sums.map(byte));
            }
        }
        new
    }

    fn down(self, bytes: &[u8], row_bytes: usize, to: usize) -> Vec<u8> {
        if bytes.len() == row_bytes * to {
            return bytes.into();
        }
        let mut sums = vec![0; row_bytes];
        let mut new = Vec::with_capacity(row_bytes * to);
        for Taps { first, weights } in self.taps(bytes.len() / row_bytes, to) {
            sums.fill(HALF);
            for (row, weight) in bytes.chunks_exact(row_bytes).skip(first).zip(weights) {
                for (sum, &old) in sums.iter_mut().zip(row) {
                    *sum += i32::from(old) * weight;
                }
            }
            new.extend(sums.iter().copied().map(byte));
        }
        new
    }
}

fn byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

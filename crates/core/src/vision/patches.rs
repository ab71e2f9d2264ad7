//! The inputs of a vision transformer, a row for each patch of a view.
//!
//! Patches are ordered so that those of one token are neighbours, which makes merging them a change of shape.

use image::RgbImage;

use super::Processor;

const QWEN_ROPE_BASE: f32 = 10_000.0;

pub(super) struct Patches<'a> {
    processor: &'a Processor,
    view: &'a RgbImage,
    /// Columns and rows.
    grid: [usize; 2],
}

impl<'a> Patches<'a> {
    pub fn new(processor: &'a Processor, view: &'a RgbImage) -> Self {
        Self { processor, view, grid: [view.width(), view.height()].map(|pixels| pixels as usize / processor.patch) }
    }

    pub fn count(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// Normalized, as `[colour][y][x]`.
    pub fn pixels(&self, index: usize, values: &mut [f32]) {
        let Processor { patch, mean, deviation, .. } = *self.processor;
        let [column, row] = self.place(index);
        for (line, values) in values.chunks_exact_mut(patch).enumerate() {
            let colour = line / patch;
            let y = row * patch + line % patch;
            let pixels = &self.view.as_raw().as_chunks::<3>().0[y * self.view.width() as usize + column * patch..];
            for (value, pixel) in values.iter_mut().zip(pixels) {
                *value = (f32::from(pixel[colour]) / 255.0 - mean[colour]) / deviation[colour];
            }
        }
    }

    /// Bilinear in a square `table` of embeddings, with its corners on those of the grid.
    pub fn position(&self, index: usize, table: &[f32], values: &mut [f32]) {
        let side = (table.len() / values.len()).isqrt();
        let place = self.place(index);
        let [across, down] = [0, 1].map(|axis| {
            let at = (place[axis] * (side - 1)) as f32 / (self.grid[axis] - 1).max(1) as f32;
            [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(side - 1), at.fract())]
        });
        values.fill(0.0);
        for (y, y_share) in down {
            for (x, x_share) in across {
                let corner = &table[(y * side + x) * values.len()..];
                for (value, corner) in values.iter_mut().zip(corner) {
                    *value += x_share * y_share * corner;
                }
            }
        }
    }

    /// Cosines, then sines. The first half of each turns with the row, and the second with the column.
    pub fn angles(&self, index: usize, values: &mut [f32]) {
        let [column, row] = self.place(index);
        let (cosines, sines) = values.split_at_mut(values.len() / 2);
        let per_axis = cosines.len() / 2;
        for (pair, (cosine, sine)) in cosines.iter_mut().zip(sines).enumerate() {
            let frequency = QWEN_ROPE_BASE.powf((pair % per_axis) as f32 / per_axis as f32).recip();
            let position = if pair < per_axis { row } else { column };
            (*sine, *cosine) = (position as f32 * frequency).sin_cos();
        }
    }

    /// A patch's column and row.
    fn place(&self, index: usize) -> [usize; 2] {
        let merge = self.processor.merge;
        let token = index / merge.pow(2);
        let within = index % merge.pow(2);
        let columns = self.grid[0] / merge;
        [token % columns * merge + within % merge, token / columns * merge + within / merge]
    }
}

//! The angles of rotary position embedding. The host computes them, so every device gets the same.

use std::f32::consts::TAU;

use super::{Sight, Wiring};
use crate::store::Error;

pub struct Rope {
    frequencies: Vec<f32>,
    magnitude: f32,
    /// How many frequencies follow time, the row and the column, if an image's tokens have such positions.
    sections: Option<[usize; 3]>,
    /// The context that scaling extends the model to.
    pub scaled_context: Option<usize>,
}

impl Rope {
    pub fn new(w: &mut Wiring) -> Result<Self, Error> {
        let dim = w.size_or("rope.dimension_count", w.layout.head_dim)?;
        let smallest_head =
            Some(w.layout.index_dim).filter(|&dim| dim > 0).unwrap_or(usize::MAX).min(w.layout.head_dim);
        if dim % 2 == 1 || dim > smallest_head {
            return Err(w.wrong("rope.dimension_count", dim, "even, and no larger than a head"));
        }
        let base = w.get("rope.freq_base")?.unwrap_or(10_000f32);
        let frequencies = (0..dim / 2).map(|pair| base.powf((2 * pair) as f32 / dim as f32).recip()).collect();
        let sections = w.get::<Vec<usize>>("rope.dimension_sections")?.and_then(|all| all.first_chunk().copied());
        let mut rope = Self { frequencies, magnitude: 1.0, sections, scaled_context: None };
        if w.find("rope_freqs").is_some() {
            let divisors = w.tensor("rope_freqs", &[dim / 2])?.floats(0..1)?;
            rope.frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
        }
        let factor = w.get("rope.scaling.factor")?.filter(|&factor| factor > 0.0).unwrap_or(1f32);
        match w.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => {}
            "linear" => rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor),
            "yarn" => rope.apply_yarn(w, base, factor)?,
            other => return Err(w.wrong("rope.scaling.type", other, "none, linear or yarn")),
        }
        Ok(rope)
    }

    /// YaRN (Peng et al., 2023): waves that turn often within the original context are kept, slow ones are stretched.
    fn apply_yarn(&mut self, w: &Wiring, base: f32, factor: f32) -> Result<(), Error> {
        let original = w.size("rope.scaling.original_context_length")? as f32;
        let pairs = self.frequencies.len() as f32;
        let pair_with_turns = |turns: f32| pairs * (original / (turns * TAU)).ln() / base.ln();
        let mut low = pair_with_turns(w.get("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0));
        let mut high = pair_with_turns(w.get("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0));
        if w.get("rope.scaling.yarn_truncate")?.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let stretched = ((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
            *frequency *= stretched / factor + (1.0 - stretched);
        }
        self.magnitude = w.get("rope.scaling.yarn_attn_factor")?.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln());
        self.scaled_context = Some((original * factor) as usize);
        Ok(())
    }

    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Cosines, then sines, for the token at `index` of its sequence. The axes take turns until their sections end.
    pub fn angles(&self, index: usize, sight: &Sight, row: &mut [f32]) {
        let (sections, axes) = self.sections.map_or(([0; 3], [index; 3]), |sections| (sections, sight.position(index)));
        let (cosines, sines) = row.split_at_mut(self.frequencies.len());
        for (pair, ((cosine, sine), frequency)) in cosines.iter_mut().zip(sines).zip(&self.frequencies).enumerate() {
            let position = axes[if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 }];
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (*cosine, *sine) = (self.magnitude * cos, self.magnitude * sin);
        }
    }
}

//! The angles of rotary position embedding. The host computes them, so every device gets the same.

use std::f32::consts::TAU;

use strata_kernels::{Device, Rope};

use super::{BatchTokens, Builder};
use crate::store::Error;

const DEFAULT_BASE: f32 = 10_000.0;

#[derive(Clone, Copy)]
pub struct RopeId(pub(super) usize);

#[derive(Clone, PartialEq)]
pub struct RopeSpec {
    /// The values of a head that are rotated.
    pub dim: usize,
    /// Of each pair of them, scaled.
    pub(super) frequencies: Vec<f32>,
    pub(super) magnitude: f32,
    /// 1 without YaRN.
    pub(super) yarn_factor: f32,
    /// The context that scaling extends the model to.
    pub scaled_context: Option<usize>,
    /// M-RoPE: how many frequencies follow time, the row and the column of an image's token.
    pub sections: Option<[usize; 3]>,
    /// Each block of this many tokens has the position of its first.
    pub block: usize,
}

struct Yarn {
    factor: f32,
    original_context: f32,
    beta_fast: f32,
    beta_slow: f32,
    truncate: bool,
}

impl RopeSpec {
    pub(super) fn unscaled(dim: usize, base: f32) -> Self {
        let frequencies = (0..dim / 2).map(|pair| base.powf((2 * pair) as f32 / dim as f32).recip()).collect();
        Self { dim, frequencies, magnitude: 1.0, yarn_factor: 1.0, scaled_context: None, sections: None, block: 1 }
    }

    /// From the model's `rope.*` settings.
    pub fn read(builder: &mut Builder, head_dim: usize) -> Result<Self, Error> {
        let base = Self::base(builder)?;
        Self::read_with(builder, head_dim, base, true)
    }

    pub(super) fn base(builder: &Builder) -> Result<f32, Error> {
        Ok(builder.get("rope.freq_base")?.unwrap_or(DEFAULT_BASE))
    }

    /// For the sliding layers of a model that gives them their own.
    pub(super) fn read_local(builder: &Builder, head_dim: usize) -> Result<Self, Error> {
        let dim = builder.size_or("rope.dimension_count_swa", head_dim)?;
        Self::check_dim(builder, dim, head_dim)?;
        Ok(Self::unscaled(dim, builder.get("rope.freq_base_swa")?.unwrap_or(DEFAULT_BASE)))
    }

    /// `truncate` is the default for YaRN's.
    pub(super) fn read_with(builder: &mut Builder, head_dim: usize, base: f32, truncate: bool) -> Result<Self, Error> {
        let dim = builder.size_or("rope.dimension_count", head_dim)?;
        Self::check_dim(builder, dim, head_dim)?;
        let mut rope = Self::unscaled(dim, base);
        let sections = builder.get::<Vec<usize>>("rope.dimension_sections")?;
        rope.sections = sections.and_then(|all| all.first_chunk().copied());
        rope.magnitude = builder.get("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let divisors = builder.outside_layer(|builder| match builder.find("rope_freqs") {
            Some(_) => builder.tensor("rope_freqs", &[dim / 2])?.floats(0..1),
            None => Ok(Vec::new()),
        })?;
        for (frequency, divisor) in rope.frequencies.iter_mut().zip(divisors) {
            *frequency /= divisor;
        }
        let factor = builder.get("rope.scaling.factor")?.or(builder.get("rope.scale_linear")?);
        let factor = factor.filter(|&factor| factor > 0.0).unwrap_or(1.0);
        match builder.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => {}
            "linear" => {
                for frequency in &mut rope.frequencies {
                    *frequency /= factor;
                }
            }
            "yarn" => Yarn::read(builder, factor, truncate)?.apply(&mut rope, base),
            other => return Err(builder.invalid("rope.scaling.type", other, "none, linear or yarn")),
        }
        Ok(rope)
    }

    pub(super) fn without_yarn_magnitude(self) -> Self {
        Self { magnitude: self.magnitude / yarn_magnitude(self.yarn_factor), ..self }
    }

    /// Turns back what this one has turned.
    pub(super) fn inverse(&self) -> Self {
        let frequencies = self.frequencies.iter().map(|frequency| -frequency).collect();
        Self { frequencies, magnitude: self.magnitude.recip(), ..self.clone() }
    }

    /// As DeepSeek places it: neighbouring values at the end of each head.
    pub(super) fn at_end_of(&self, head_dim: usize) -> Rope {
        Rope { head_dim, offset: head_dim - self.dim, interleaved: true }
    }

    pub(super) fn check_dim(builder: &Builder, dim: usize, head_dim: usize) -> Result<(), Error> {
        if dim % 2 == 1 || dim > head_dim {
            return Err(builder.invalid("rope.dimension_count", dim, "even, and no larger than a head"));
        }
        Ok(())
    }

    /// Cosines, then sines, for each row. The axes take turns until their sections end.
    pub(super) fn angles<D: Device>(&self, device: &D, tokens: &BatchTokens) -> D::Buffer {
        let sections = self.sections.unwrap_or_default();
        device.input(self.dim, &|row, angles| {
            let index = (tokens.histories[row].len() - 1) / self.block * self.block;
            let axes = if self.sections.is_some() { tokens.images[row].position(index) } else { [index; 3] };
            let (cosines, sines) = angles.split_at_mut(self.frequencies.len());
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                let axis = if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
                let (sin, cos) = (axes[axis] as f32 * frequency).sin_cos();
                cosines[pair] = self.magnitude * cos;
                sines[pair] = self.magnitude * sin;
            }
        })
    }
}

/// What YaRN multiplies turned queries and keys by, before `rope.scaling.attn_factor` does.
pub fn yarn_magnitude(factor: f32) -> f32 {
    1.0 + 0.1 * factor.max(1.0).ln()
}

impl Yarn {
    fn read(builder: &Builder, factor: f32, truncate: bool) -> Result<Self, Error> {
        let context = builder.require::<u32>("context_length")? as usize;
        Ok(Self {
            factor,
            original_context: builder.size_or("rope.scaling.original_context_length", context)? as f32,
            beta_fast: builder.get("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
            beta_slow: builder.get("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
            truncate: builder.get("rope.scaling.yarn_truncate")?.unwrap_or(truncate),
        })
    }

    fn apply(&self, rope: &mut RopeSpec, base: f32) {
        for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
            *frequency *= self.scale(pair, rope.dim / 2, base);
        }
        rope.yarn_factor = self.factor.max(1.0);
        rope.magnitude *= yarn_magnitude(self.factor);
        rope.scaled_context = Some((self.original_context * self.factor) as usize);
    }

    /// What a pair's frequency is multiplied by.
    fn scale(&self, pair: usize, pairs: usize, base: f32) -> f32 {
        let pair_with_turns = |turns: f32| pairs as f32 * (self.original_context / (turns * TAU)).ln() / base.ln();
        let mut low = pair_with_turns(self.beta_fast);
        let mut high = pair_with_turns(self.beta_slow);
        if self.truncate {
            low = low.floor();
            high = high.ceil();
        }
        low = low.max(0.0);
        high = high.min(2.0 * pairs as f32 - 1.0);
        let stretched = ((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
        stretched / self.factor + (1.0 - stretched)
    }
}

//! The sampling settings that the config file and requests can each lay over the model's own.

use std::ops::RangeInclusive;

use strata_core::protocol::engine::Sampling;

pub struct Number {
    /// The config file takes only the first.
    pub names: &'static [&'static str],
    pub range: RangeInclusive<f32>,
    field: fn(&mut Sampling) -> &mut f32,
}

pub const NUMBERS: [Number; 6] = [
    Number { names: &["temperature"], range: 0.0..=100.0, field: |sampling| &mut sampling.temperature },
    Number { names: &["top_p"], range: 0.0..=1.0, field: |sampling| &mut sampling.top_p },
    Number { names: &["min_p"], range: 0.0..=1.0, field: |sampling| &mut sampling.min_p },
    Number {
        names: &["repetition_penalty", "repeat_penalty"],
        range: 0.01..=100.0,
        field: |sampling| &mut sampling.repetition_penalty,
    },
    Number { names: &["presence_penalty"], range: -2.0..=2.0, field: |sampling| &mut sampling.presence_penalty },
    Number { names: &["frequency_penalty"], range: -2.0..=2.0, field: |sampling| &mut sampling.frequency_penalty },
];

/// `None` leaves a setting as it is.
#[derive(Debug, Clone, Default)]
pub struct Overrides {
    /// In the order of [`NUMBERS`].
    pub numbers: [Option<f32>; NUMBERS.len()],
    /// `Some(None)` lifts the limit.
    pub top_k: Option<Option<usize>>,
    pub penalty_last_n: Option<Option<usize>>,
    pub spares_prompt: bool,
}

impl Overrides {
    pub fn apply(&self, sampling: &mut Sampling) {
        for (number, value) in NUMBERS.iter().zip(self.numbers) {
            if let Some(value) = value {
                *(number.field)(sampling) = value;
            }
        }
        sampling.spares_prompt |= self.spares_prompt;
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.penalty_last_n = self.penalty_last_n.unwrap_or(sampling.penalty_last_n);
    }
}

//! The config file's defaults for replies. They rank above the model's own and below a request's.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};
use strata_core::protocol::engine::Sampling;

use super::file::{count, number};

#[derive(Debug, Clone, Default)]
pub struct ReplyDefaults {
    pub reasoning_effort: Option<String>,
    pub reasoning_budget_tokens: Option<usize>,
    pub(super) sampling: SamplingDefaults,
}

#[derive(Debug, Clone, Default)]
pub(super) struct SamplingDefaults {
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    penalty_last_n: Option<usize>,
}

impl SamplingDefaults {
    pub const KEYS: [&str; 8] = [
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
        "penalty_last_n",
    ];

    /// Leaves the keys that it does not know.
    pub fn take(entries: &mut Map<String, Value>) -> Result<Self, String> {
        let (top_k, penalty_last_n) = (count(entries, "top_k")?, count(entries, "penalty_last_n")?);
        let mut within = |key, range: RangeInclusive<f32>| match number(entries, key, "a number")? {
            Some(value) if !range.contains(&value) => {
                Err(format!("{key} is {value}, but must be from {} to {}", range.start(), range.end()))
            }
            value => Ok(value),
        };
        Ok(Self {
            temperature: within("temperature", 0.0..=100.0)?,
            top_k,
            top_p: within("top_p", 0.0..=1.0)?,
            min_p: within("min_p", 0.0..=1.0)?,
            repetition_penalty: within("repetition_penalty", 0.01..=100.0)?,
            presence_penalty: within("presence_penalty", -2.0..=2.0)?,
            frequency_penalty: within("frequency_penalty", -2.0..=2.0)?,
            penalty_last_n,
        })
    }
}

impl ReplyDefaults {
    pub fn apply(&self, sampling: &mut Sampling) {
        let ours = &self.sampling;
        for (value, default) in [
            (&mut sampling.temperature, ours.temperature),
            (&mut sampling.top_p, ours.top_p),
            (&mut sampling.min_p, ours.min_p),
            (&mut sampling.repetition_penalty, ours.repetition_penalty),
            (&mut sampling.presence_penalty, ours.presence_penalty),
            (&mut sampling.frequency_penalty, ours.frequency_penalty),
        ] {
            *value = default.unwrap_or(*value);
        }
        for (limit, default) in [(&mut sampling.top_k, ours.top_k), (&mut sampling.penalty_last_n, ours.penalty_last_n)]
        {
            *limit = default.or(*limit).filter(|&count| count > 0);
        }
    }
}

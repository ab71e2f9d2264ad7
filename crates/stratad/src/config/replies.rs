//! The config file's defaults for replies. They rank above the model's own and below a request's.

use serde::Deserialize;
use strata_core::protocol::engine::Sampling;

#[derive(Debug, Clone, Default)]
pub struct ReplyDefaults {
    pub reasoning_effort: Option<String>,
    pub reasoning_budget_tokens: Option<usize>,
    pub(super) sampling: SamplingDefaults,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(expecting = "an object")]
pub(super) struct SamplingDefaults {
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    penalty_last_n: Option<usize>,
    #[serde(flatten)]
    pub unknown: serde_json::Map<String, serde_json::Value>,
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

    pub fn checked(self) -> Result<Self, String> {
        for (name, value, range) in [
            ("temperature", self.temperature, 0.0..=100.0),
            ("top_p", self.top_p, 0.0..=1.0),
            ("min_p", self.min_p, 0.0..=1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01..=100.0),
            ("presence_penalty", self.presence_penalty, -2.0..=2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0..=2.0),
        ] {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err(format!("{name} is {value}, but must be from {} to {}", range.start(), range.end()));
            }
        }
        Ok(self)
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

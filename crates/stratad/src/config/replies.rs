//! The config file's defaults for replies. They rank above the model's own and below a request's.

use serde_json::{Map, Value};

use super::file::{count, number};
use crate::sampling::{NUMBERS, Number, Overrides};

#[derive(Debug, Clone, Default)]
pub struct ReplyDefaults {
    pub reasoning_effort: Option<String>,
    pub reasoning_budget_tokens: Option<usize>,
    pub repeat_limit: usize,
    pub sampling: Overrides,
}

impl ReplyDefaults {
    /// In the Python server, penalties cover the answer's last 64 tokens, and a budget of 0 is no budget.
    pub(super) fn follow_upstream(&mut self) {
        self.sampling.spares_prompt = true;
        self.sampling.penalty_last_n.get_or_insert(Some(64));
        self.reasoning_budget_tokens.take_if(|tokens| *tokens == 0);
    }
}

pub(super) fn sampling_keys() -> Vec<&'static str> {
    NUMBERS.iter().map(|number| number.names[0]).chain(["top_k", "penalty_last_n"]).collect()
}

/// Leaves the keys that it does not know.
pub(super) fn take_sampling(entries: &mut Map<String, Value>) -> Result<Overrides, String> {
    let limit = |count: usize| (count > 0).then_some(count);
    let mut overrides = Overrides {
        top_k: count(entries, "top_k")?.map(limit),
        penalty_last_n: count(entries, "penalty_last_n")?.map(limit),
        ..Overrides::default()
    };
    for (value, Number { names, range, .. }) in overrides.numbers.iter_mut().zip(&NUMBERS) {
        let key = names[0];
        *value = number(entries, key, "a number")?;
        if let Some(value) = value
            && !range.contains(value)
        {
            return Err(format!("{key} is {value}, but must be from {} to {}", range.start(), range.end()));
        }
    }
    Ok(overrides)
}

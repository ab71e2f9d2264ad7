//! The config file's defaults for replies. They rank above the model's own and below a request's.

use serde_json::{Map, Value};

use super::file::{count, number, take};
use crate::api::{MAX_STOP_BYTES, MAX_STOP_STRINGS};
use crate::sampling::{NUMBERS, Number, Overrides};

#[derive(Debug, Clone, Default)]
pub struct ReplyDefaults {
    pub reasoning_effort: Option<String>,
    pub reasoning_budget_tokens: Option<usize>,
    pub repeat_limit: usize,
    pub logs_prompts: bool,
    pub sampling: Overrides,
    pub max_tokens: Option<usize>,
    pub stop_strings: Vec<String>,
    /// For a conversation without a system message.
    pub system: String,
    pub template_kwargs: Map<String, Value>,
}

impl ReplyDefaults {
    /// Lays these keys of a file over what it has, but for `sampling`.
    pub(super) fn take(&mut self, entries: &mut Map<String, Value>) -> Result<(), String> {
        self.reasoning_budget_tokens = count(entries, "reasoning_budget_tokens")?.or(self.reasoning_budget_tokens);
        if let Some(tokens) = number::<i64>(entries, "max_tokens", "a whole number, or -1 for no limit")? {
            self.max_tokens = usize::try_from(tokens).ok().filter(|&tokens| tokens > 0);
        }
        if let Some(one @ Value::String(_)) = entries.get_mut("stop") {
            *one = Value::Array(vec![one.take()]);
        }
        if let Some(strings) =
            take::<Vec<String>>(entries, "stop").map_err(|_| "stop must be text, or a list of texts")?
        {
            if strings.len() > MAX_STOP_STRINGS || strings.iter().any(|string| string.len() > MAX_STOP_BYTES) {
                return Err(format!("stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes each"));
            }
            self.stop_strings = strings;
        }
        if let Some(system) = take(entries, "system")? {
            self.system = system;
        }
        self.template_kwargs.extend(take::<Map<_, _>>(entries, "chat_template_kwargs")?.unwrap_or_default());
        match ["messages", "tools"].into_iter().find(|&key| self.template_kwargs.contains_key(key)) {
            Some(key) => Err(format!("chat_template_kwargs: {key} would replace every request's own; leave it out")),
            None => Ok(()),
        }
    }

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
pub(super) fn take_sampling(entries: &mut Map<String, Value>, overrides: &mut Overrides) -> Result<(), String> {
    let limit = |count: usize| (count > 0).then_some(count);
    overrides.top_k = count(entries, "top_k")?.map(limit).or(overrides.top_k);
    overrides.penalty_last_n = count(entries, "penalty_last_n")?.map(limit).or(overrides.penalty_last_n);
    for (value, Number { names, range, .. }) in overrides.numbers.iter_mut().zip(&NUMBERS) {
        let key = names[0];
        *value = number(entries, key, "a number")?.or(*value);
        if let Some(value) = value
            && !range.contains(value)
        {
            return Err(format!("{key} is {value}, but must be from {} to {}", range.start(), range.end()));
        }
    }
    Ok(())
}

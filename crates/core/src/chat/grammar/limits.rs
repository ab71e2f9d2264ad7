//! The keywords that hold no schema. Which of them llguidance can enforce is found out by trying.

use std::collections::HashMap;

use llguidance::api::TopLevelGrammar;
use serde_json::{Value, json};

use super::compile_grammar;
use super::json::plain_schema;
use super::shapes::{NEVER, Plain};
use crate::chat::schema::keywords::{BOUNDS, COUNTS, bound, count, list};
use crate::chat::schema::{Allowance, Fault, MAX_PATTERN_BYTES};

/// A larger bound on a length takes long to compile, and an answer hardly reaches it.
pub(super) const MAX_COUNT: usize = 10_000;
/// To count properties, llguidance writes the object once for each that is optional.
const MAX_COUNTED_PROPERTIES: usize = 32;
/// A lexer has a state for each remainder. The decimal point makes no difference.
const MAX_DIVISOR: u32 = 4096;
const MAX_REPEATS: usize = 4;
const TRIAL_PARTS: usize = 16;
const OTHERS: [&str; 3] = ["multipleOf", "format", "pattern"];
/// A format costs as much as a pattern of this length.
const FORMAT_BYTES: usize = 128;

pub(super) type Limit = (&'static str, Value);

/// Whether each schema that was tried compiles.
#[derive(Default)]
pub(super) struct Trials(HashMap<String, bool>);

pub(super) fn keywords() -> impl Iterator<Item = &'static str> {
    BOUNDS.into_iter().chain(COUNTS).chain(OTHERS)
}

pub(super) fn of(parts: &[&Value], properties: usize) -> Vec<Limit> {
    let mut limits = Vec::new();
    for keyword in keywords() {
        // Bounds only narrow one range, but the cost of intersecting patterns is exponential in their number.
        let max_values = if OTHERS.contains(&keyword) { 1 } else { MAX_REPEATS };
        let values = parts.iter().filter_map(|part| read(part, keyword, properties));
        limits.extend(values.take(max_values).map(|value| (keyword, value)));
    }
    limits
}

pub(super) fn spend(limits: &[Limit], allowance: &mut Allowance) -> Result<(), Fault> {
    for (keyword, limit) in limits {
        match *keyword {
            "enum" => {
                for value in list(limit) {
                    match value {
                        Value::String(text) => allowance.spend_text(text.len())?,
                        // A number becomes a pattern, and a list or an object becomes rules.
                        _ => allowance.spend_pattern(value.to_string().len())?,
                    }
                }
            }
            "format" => allowance.spend_pattern(FORMAT_BYTES)?,
            _ => allowance.spend_pattern(limit.as_str().map_or(0, str::len))?,
        }
    }
    Ok(())
}

impl Trials {
    /// Drops each limit that llguidance refuses beside the earlier ones.
    pub fn keep_enforceable(&mut self, plain: &mut Plain, allowance: &mut Allowance) -> Result<(), Fault> {
        let is_words = |(keyword, value): &Limit| *keyword == "enum" && list(value).iter().all(Value::is_string);
        if plain.limits.iter().all(is_words) {
            return Ok(());
        }
        // A trial may cost no more than the grammar could.
        plain.spend(&mut allowance.clone())?;
        if self.passes(plain, allowance)? {
            return Ok(());
        }
        for limit in std::mem::take(&mut plain.limits) {
            plain.limits.push(limit);
            if !self.passes(plain, allowance)? {
                plain.limits.pop();
            }
        }
        Ok(())
    }

    pub fn are_disjoint<'a>(
        &mut self,
        patterns: impl Iterator<Item = &'a String>,
        allowance: &mut Allowance,
    ) -> Result<bool, Fault> {
        let patterns: Value = patterns.map(|pattern| (pattern, true)).collect();
        self.compiles(json!({ "type": "object", "patternProperties": patterns }), allowance)
    }

    fn passes(&mut self, plain: &Plain, allowance: &mut Allowance) -> Result<bool, Fault> {
        self.compiles(plain_schema(plain, &mut |inner| (inner != NEVER).into()), allowance)
    }

    fn compiles(&mut self, schema: Value, allowance: &mut Allowance) -> Result<bool, Fault> {
        let text = schema.to_string();
        if let Some(&known) = self.0.get(&text) {
            return Ok(known);
        }
        allowance.spend(TRIAL_PARTS)?;
        Ok(*self.0.entry(text).or_insert(compile_grammar(TopLevelGrammar::from_json_schema(schema)).is_ok()))
    }
}

/// `None` for a limit that is absent, malformed, or too costly to try.
fn read(schema: &Value, keyword: &str, properties: usize) -> Option<Value> {
    let value = schema.get(keyword)?;
    match keyword {
        "pattern" | "format" => value.as_str().filter(|text| text.len() <= MAX_PATTERN_BYTES).map(Value::from),
        "multipleOf" => {
            let digits = value.as_f64()?.to_string().replace('.', "").parse().ok()?;
            (1..=MAX_DIVISOR).contains(&digits).then(|| value.clone())
        }
        _ if BOUNDS.contains(&keyword) => bound(schema, keyword).cloned(),
        _ if keyword.ends_with("Properties") && properties > MAX_COUNTED_PROPERTIES => None,
        _ => count(value).filter(|&count| count <= MAX_COUNT).map(Value::from),
    }
}

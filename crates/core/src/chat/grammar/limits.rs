//! The keywords that hold no schema. Which of them llguidance can enforce is found out by trying.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::json::{plain_schema, rule_for};
use super::shapes::{NEVER, Plain};
use super::{Spacing, compile};
use crate::chat::schema::keywords::{BOUNDS, COUNTS, bound, count, list};
use crate::chat::schema::{Allowance, Fault, MAX_PATTERN_BYTES};

/// A larger bound on a length takes long to compile, and an answer hardly reaches it.
pub(super) const MAX_COUNT: usize = 10_000;
/// To count properties, llguidance writes the object once for each that is optional.
const MAX_COUNTED_PROPERTIES: usize = 32;
const MAX_LIMITS: usize = 16;
const OTHERS: [&str; 3] = ["multipleOf", "format", "pattern"];
/// A format is a pattern of up to this length.
const FORMAT_BYTES: usize = 128;

pub(super) type Limit = (&'static str, Value);

/// Whether each schema that was tried compiles.
#[derive(Default)]
pub(super) struct Trials(HashMap<String, bool>);

pub(super) fn keywords() -> impl Iterator<Item = &'static str> {
    BOUNDS.into_iter().chain(COUNTS).chain(OTHERS)
}

/// Each listed value is tested against each of the other limits.
pub(super) fn spend(limits: &[Limit], allowance: &mut Allowance) -> Result<(), Fault> {
    let values = limits.iter().find(|limit| limit.0 == "enum").map_or(&[][..], |limit| list(&limit.1));
    for value in values {
        // A number becomes a pattern, and a list or an object becomes rules.
        match value.as_str() {
            Some(text) => allowance.spend_text(text.len())?,
            None => allowance.spend_pattern(value.to_string().len())?,
        }
    }
    for (keyword, limit) in limits.iter().filter(|limit| limit.0 != "enum") {
        let bytes = if *keyword == "format" { FORMAT_BYTES } else { limit.as_str().map_or(0, str::len) };
        for _ in 0..values.len().max(1) {
            allowance.spend_pattern(bytes)?;
        }
    }
    Ok(())
}

impl Trials {
    /// Gives `plain` the limits of these schemas, but for those that llguidance refuses beside the earlier ones.
    pub fn add_enforceable(
        &mut self,
        parts: &[&Value],
        plain: &mut Plain,
        allowance: &mut Allowance,
    ) -> Result<(), Fault> {
        for keyword in keywords() {
            for part in parts {
                let limit = read(part, keyword, plain).map(|value| (keyword, value));
                if let Some(limit) =
                    limit.filter(|limit| plain.limits.len() < MAX_LIMITS && !plain.limits.contains(limit))
                {
                    plain.limits.push(limit);
                }
            }
        }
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
        allowance: &Allowance,
    ) -> Result<bool, Fault> {
        let patterns: Value = patterns.map(|pattern| (pattern, true)).collect();
        self.compiles(json!({ "type": "object", "patternProperties": patterns }), allowance)
    }

    fn passes(&mut self, plain: &Plain, allowance: &Allowance) -> Result<bool, Fault> {
        self.compiles(plain_schema(plain, &mut |inner| (inner != NEVER).into()), allowance)
    }

    fn compiles(&mut self, schema: Value, allowance: &Allowance) -> Result<bool, Fault> {
        allowance.proceed()?;
        let lark = format!("start: {}", rule_for(schema, Spacing::Python));
        Ok(*self.0.entry(lark).or_insert_with_key(|lark| compile(lark).is_ok()))
    }
}

/// `None` for a limit that is absent, malformed, or too costly to try.
fn read(schema: &Value, keyword: &str, plain: &Plain) -> Option<Value> {
    let value = schema.get(keyword)?;
    match keyword {
        "pattern" | "format" => value.as_str().filter(|text| text.len() <= MAX_PATTERN_BYTES).map(Value::from),
        "multipleOf" => value.as_f64().is_some_and(|divisor| divisor > 0.0).then(|| value.clone()),
        _ if BOUNDS.contains(&keyword) => bound(schema, keyword).cloned(),
        _ if keyword.ends_with("Properties") && plain.properties.len() > MAX_COUNTED_PROPERTIES => None,
        _ => count(value).filter(|&count| count <= MAX_COUNT).map(Value::from),
    }
}

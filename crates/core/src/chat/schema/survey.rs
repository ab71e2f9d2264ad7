//! Finds out, before any token is generated, whether answers can be checked against a schema.

use std::collections::HashMap;

use serde_json::Value;

use super::keywords::{Form, members};
use super::strings::Strings;
use super::{Allowance, Fault, MAX_DEPTH, References};

struct Survey<'a> {
    references: References<'a>,
    strings: Strings,
    allowance: Allowance,
    /// The levels below each subschema that was reached. It is 0 while they are being counted, which ends a cycle.
    heights: HashMap<*const Value, usize>,
}

/// Visits once each subschema that can apply. That is only a trial, so it spends a copy of the allowance.
pub fn survey(schema: &Value, allowance: &Allowance) -> Result<(), Fault> {
    let mut survey = Survey {
        references: References::new(schema),
        strings: Strings::default(),
        allowance: allowance.clone(),
        heights: HashMap::new(),
    };
    survey.visit(schema, 0).map(drop)
}

impl<'a> Survey<'a> {
    fn visit(&mut self, schema: &'a Value, depth: usize) -> Result<usize, Fault> {
        self.allowance.spend(1)?;
        let known = self.heights.get(&std::ptr::from_ref(schema)).copied();
        if depth + known.unwrap_or(0) > MAX_DEPTH {
            return Err(Fault::TooDeep);
        }
        if let Some(height) = known {
            return Ok(height);
        }
        self.heights.insert(schema, 0);
        let mut height = 0;
        for inner in self.below(schema)? {
            height = height.max(1 + self.visit(inner, depth + 1)?);
        }
        self.heights.insert(schema, height);
        Ok(height)
    }

    /// Checks a subschema's own keywords, and returns the schemas in them.
    fn below(&mut self, schema: &'a Value) -> Result<Vec<&'a Value>, Fault> {
        let mut below = Vec::new();
        for (key, value) in members(schema).filter(|(_, value)| !value.is_null()) {
            let Some((keyword, form)) = Form::of(key) else { continue };
            form.check(value).map_err(|expected| Fault::Malformed { keyword, expected })?;
            below.extend(form.subschemas(value));
        }
        for target in self.references.targets(schema) {
            below.push(target.map_err(|reference| Fault::Dangling(reference.chars().take(200).collect()))?);
        }
        let of_names = members(&schema["patternProperties"]).map(|(pattern, _)| pattern.as_str());
        for pattern in of_names.chain(schema["pattern"].as_str()) {
            self.strings.matches(pattern, "")?;
            self.allowance.spend_pattern(pattern.len())?;
        }
        Ok(below)
    }
}

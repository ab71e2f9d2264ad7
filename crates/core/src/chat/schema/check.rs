//! Checks a finished value against its schema. No validator crate can be stopped in mid-walk, and a schema of a few
//! lines can make a walk take for ever.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::keywords::{self, allows_type, count, identity, is_schema, list, members, type_of};
use super::strings::Strings;
use super::{Allowance, Fault, MAX_DEPTH, References};

/// Levels of the value and of references add up.
const MAX_LEVELS: usize = 8 * MAX_DEPTH;
/// When every option of a choice fails, these only say that the value was meant for another.
const DISCRIMINATORS: [&str; 5] = ["type", "const", "enum", "required", "additionalProperties"];

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("breaks its schema's `{keyword}`{}{}", place(pointer), choice.map_or(String::new(), |choice| format!(" (within `{choice}`)")))]
    Broken { keyword: &'static str, pointer: String, choice: Option<&'static str> },
    #[error("cannot be checked, because its schema {0}")]
    Fault(#[from] Fault),
}

/// The positions of the members or items that a schema has dealt with.
type Evaluated = HashSet<usize>;
type Verdict = Result<Evaluated, Failure>;

pub struct Checker<'a> {
    root: &'a Value,
    pub references: References<'a>,
    strings: Strings,
    allowance: Allowance,
    level: usize,
}

fn place(pointer: &str) -> String {
    if pointer.is_empty() { String::new() } else { format!(" at {pointer}") }
}

fn require(keyword: &'static str, holds: bool) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Broken { keyword, pointer: String::new(), choice: None }) }
}

fn require_count(schema: &Value, [min_key, max_key]: [&'static str; 2], found: usize) -> Result<(), Failure> {
    require(min_key, count(&schema[min_key]).is_none_or(|min| found >= min))?;
    require(max_key, count(&schema[max_key]).is_none_or(|max| found <= max))
}

impl<'a> Checker<'a> {
    pub fn new(root: &'a Value, allowance: Allowance) -> Self {
        Self { root, references: References::new(root), strings: Strings::default(), allowance, level: 0 }
    }

    /// The schema must have passed its survey.
    pub fn check(&mut self, value: &Value) -> Result<(), Failure> {
        self.apply("false", self.root, value).map(drop)
    }

    /// Whether a subschema's limits on numbers and strings, or its `not`, are sure to refuse a value.
    pub fn rules_out(&mut self, schema: &'a Value, value: &Value) -> bool {
        let limits = match value {
            Value::Number(_) => number(schema, value),
            Value::String(text) => self.string(schema, text),
            _ => Ok(()),
        };
        matches!(limits, Err(Failure::Broken { .. }))
            || (is_schema(&schema["not"]) && self.apply("not", &schema["not"], value).is_ok())
    }

    /// `keyword` holds the schema, and is blamed if that is `false`. What is no schema allows everything.
    fn apply(&mut self, keyword: &'static str, schema: &'a Value, value: &Value) -> Verdict {
        self.allowance.check_time()?;
        require(keyword, *schema != false)?;
        if !schema.is_object() {
            return Ok(Evaluated::new());
        }
        if self.level == MAX_LEVELS {
            return Err(Fault::TooDeep.into());
        }
        self.level += 1;
        let verdict = self.keywords(schema, value);
        self.level -= 1;
        verdict
    }

    /// For a schema that is allowed to fail.
    fn attempt(&mut self, keyword: &'static str, schema: &'a Value, value: &Value) -> Result<Verdict, Fault> {
        match self.apply(keyword, schema, value) {
            Err(Failure::Fault(fault)) => Err(fault),
            verdict => Ok(verdict),
        }
    }

    /// For a member or an item. Returns whether there was a schema.
    fn descend(
        &mut self,
        keyword: &'static str,
        schema: &'a Value,
        name: &str,
        value: &Value,
    ) -> Result<bool, Failure> {
        let mut verdict = self.apply(keyword, schema, value);
        if let Err(Failure::Broken { pointer, .. }) = &mut verdict {
            pointer.insert_str(0, &format!("/{name}"));
        }
        verdict.map(|_| is_schema(schema))
    }

    fn keywords(&mut self, schema: &'a Value, value: &Value) -> Verdict {
        require("type", allows_type(schema, type_of(value)))?;
        if let Some(only) = schema.get("const") {
            require("const", identity(only) == identity(value))?;
        }
        if let Some(listed) = schema["enum"].as_array() {
            let wanted = identity(value);
            require("enum", listed.contains(value) || listed.iter().any(|each| identity(each) == wanted))?;
        }
        let mut evaluated = self.in_place(schema, value)?;
        match value {
            Value::Null | Value::Bool(_) => {}
            Value::Number(_) => number(schema, value)?,
            Value::String(text) => self.string(schema, text)?,
            Value::Array(items) => self.array(schema, items, &mut evaluated)?,
            Value::Object(members) => self.object(schema, members, &mut evaluated)?,
        }
        Ok(evaluated)
    }

    /// The keywords whose schemas apply to the value itself.
    fn in_place(&mut self, schema: &'a Value, value: &Value) -> Verdict {
        let mut evaluated = Evaluated::new();
        for target in self.references.targets(schema).into_iter().flatten() {
            evaluated.extend(self.apply("$ref", target, value)?);
        }
        for part in list(&schema["allOf"]) {
            evaluated.extend(self.apply("allOf", part, value)?);
        }
        evaluated.extend(self.choice("anyOf", schema, value)?);
        evaluated.extend(self.choice("oneOf", schema, value)?);
        if is_schema(&schema["not"]) {
            require("not", self.attempt("not", &schema["not"], value)?.is_err())?;
        }
        if is_schema(&schema["if"]) {
            let condition = self.attempt("if", &schema["if"], value)?;
            let branch = if condition.is_ok() { "then" } else { "else" };
            evaluated.extend(condition.unwrap_or_default());
            evaluated.extend(self.apply(branch, &schema[branch], value).map_err(|failure| failure.within(branch))?);
        }
        for keyword in ["dependencies", "dependentRequired", "dependentSchemas"] {
            for (_, needs) in members(&schema[keyword]).filter(|(name, _)| value.get(name).is_some()) {
                require(keyword, list(needs).iter().filter_map(Value::as_str).all(|name| value.get(name).is_some()))?;
                evaluated.extend(self.apply(keyword, needs, value).map_err(|failure| failure.within(keyword))?);
            }
        }
        Ok(evaluated)
    }

    fn choice(&mut self, keyword: &'static str, schema: &'a Value, value: &Value) -> Verdict {
        let mut evaluated = Evaluated::new();
        let mut matches = 0;
        let mut nearest: Option<Failure> = None;
        for option in list(&schema[keyword]) {
            match self.attempt(keyword, option, value)? {
                Ok(more) => {
                    evaluated.extend(more);
                    matches += 1;
                }
                Err(failure) if nearest.as_ref().is_none_or(Failure::is_mismatch) => nearest = Some(failure),
                Err(_) => {}
            }
        }
        if matches == 0
            && let Some(failure) = nearest
        {
            return Err(failure.within(keyword));
        }
        require(keyword, keyword == "anyOf" || matches <= 1)?;
        Ok(evaluated)
    }

    fn string(&mut self, schema: &Value, text: &str) -> Result<(), Failure> {
        require_count(schema, ["minLength", "maxLength"], text.chars().count())?;
        if let Some(pattern) = schema["pattern"].as_str() {
            require("pattern", self.strings.matches(pattern, text)?)?;
        }
        require("format", schema["format"].as_str().is_none_or(|format| self.strings.has_format(format, text)))
    }

    fn array(&mut self, schema: &'a Value, items: &[Value], evaluated: &mut Evaluated) -> Result<(), Failure> {
        require_count(schema, ["minItems", "maxItems"], items.len())?;
        if schema["uniqueItems"] == true {
            require("uniqueItems", HashSet::<_>::from_iter(items.iter().map(identity)).len() == items.len())?;
        }
        let (first, rest) = keywords::items(schema);
        let wanted = Some(&schema["contains"]).filter(|wanted| is_schema(wanted));
        let mut contained = 0;
        for (index, item) in items.iter().enumerate() {
            let name = index.to_string();
            let mut is_evaluated = self.descend("items", first.get(index).unwrap_or(rest), &name, item)?;
            if let Some(wanted) = wanted
                && self.attempt("contains", wanted, item)?.is_ok()
            {
                contained += 1;
                is_evaluated = true;
            }
            let is_left = !is_evaluated && !evaluated.contains(&index);
            if !is_left || self.descend("unevaluatedItems", &schema["unevaluatedItems"], &name, item)? {
                evaluated.insert(index);
            }
        }
        if wanted.is_some() {
            require_count(schema, ["minContains", "maxContains"], contained)?;
            require("contains", contained > 0 || count(&schema["minContains"]) == Some(0))?;
        }
        Ok(())
    }

    fn object(
        &mut self,
        schema: &'a Value,
        object: &Map<String, Value>,
        evaluated: &mut Evaluated,
    ) -> Result<(), Failure> {
        require_count(schema, ["minProperties", "maxProperties"], object.len())?;
        let mut required = list(&schema["required"]).iter().filter_map(Value::as_str);
        require("required", required.all(|name| object.contains_key(name)))?;
        for (index, (name, member)) in object.iter().enumerate() {
            let of_name = self.descend("propertyNames", &schema["propertyNames"], name, &name.as_str().into());
            of_name.map_err(|failure| failure.within("propertyNames"))?;
            let mut is_evaluated = self.descend("properties", &schema["properties"][name], name, member)?;
            for (pattern, inner) in members(&schema["patternProperties"]) {
                self.allowance.check_time()?;
                if self.strings.matches(pattern, name)? {
                    is_evaluated |= self.descend("patternProperties", inner, name, member)?;
                }
            }
            if !is_evaluated {
                is_evaluated = self.descend("additionalProperties", &schema["additionalProperties"], name, member)?;
            }
            let is_left = !is_evaluated && !evaluated.contains(&index);
            if !is_left || self.descend("unevaluatedProperties", &schema["unevaluatedProperties"], name, member)? {
                evaluated.insert(index);
            }
        }
        Ok(())
    }
}

fn number(schema: &Value, value: &Value) -> Result<(), Failure> {
    let number = value.as_f64().unwrap_or_default();
    let comparisons = [f64::ge, f64::le, f64::gt, f64::lt];
    for (keyword, holds) in keywords::BOUNDS.into_iter().zip(comparisons) {
        let bound = keywords::bound(schema, keyword).and_then(Value::as_f64);
        require(keyword, bound.is_none_or(|bound| holds(&number, &bound)))?;
    }
    let divisor = &schema["multipleOf"];
    if let (Some(whole), Some(divisor @ 1..)) = (value.as_i64(), divisor.as_i64()) {
        return require("multipleOf", whole % divisor == 0);
    }
    // 0.3 is a multiple of 0.1, though not as floats.
    let is_whole = |quotient: f64| {
        quotient.is_infinite() || (quotient - quotient.round()).abs() <= 4.0 * f64::EPSILON * quotient.abs()
    };
    require("multipleOf", divisor.as_f64().is_none_or(|divisor| is_whole(number / divisor)))
}

impl Failure {
    fn within(mut self, keyword: &'static str) -> Self {
        if let Self::Broken { choice, .. } = &mut self {
            *choice = Some(keyword);
        }
        self
    }

    fn is_mismatch(&self) -> bool {
        matches!(self, Self::Broken { keyword, .. } if DISCRIMINATORS.contains(keyword))
    }
}

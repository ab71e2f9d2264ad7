//! What a JSON schema says about the types of its values.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use super::keywords::{list, type_of};
use super::references::follow;
use crate::chat::notation::Translator;

/// Bounds the walk through references, which may form cycles.
const MAX_BRANCHES: usize = 256;

/// A place in a schema. A place that the schema does not describe allows everything.
#[derive(Clone)]
pub struct Schema<'a> {
    root: &'a Value,
    /// The subschemas that apply here, with references and `anyOf`, `oneOf` and `allOf` followed.
    branches: Vec<&'a Value>,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self::at(root, vec![root])
    }

    fn at(root: &'a Value, mut branches: Vec<&'a Value>) -> Self {
        let mut next = 0;
        while next < branches.len() && branches.len() < MAX_BRANCHES {
            let branch = branches[next];
            branches.extend(branch["$ref"].as_str().and_then(|target| follow(root, target.strip_prefix('#')?)));
            let listed = ["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| list(&branch[key]));
            branches.extend(listed.take(MAX_BRANCHES));
            next += 1;
        }
        branches.truncate(MAX_BRANCHES);
        Self { root, branches }
    }

    pub fn member(&self, key: &str) -> Self {
        self.below(|branch| branch["properties"].get(key).or(branch.get("additionalProperties")))
    }

    fn item(&self, index: usize) -> Self {
        self.below(|branch| branch["prefixItems"].get(index).or(branch.get("items")))
    }

    fn below(&self, step: impl Fn(&'a Value) -> Option<&'a Value>) -> Self {
        Self::at(self.root, self.branches.iter().copied().filter_map(step).collect())
    }

    /// The JSON types named here; none if any will do.
    pub fn types(&self) -> Vec<&'a str> {
        let mut types: Vec<_> = self.branches.iter().flat_map(|branch| types_of(branch)).collect();
        types.sort_unstable();
        types.dedup();
        types
    }

    /// The value that `text` stands for, in a syntax that writes strings without quotes.
    pub fn read_bare(&self, text: &str) -> Value {
        let types = self.types();
        let fits = |value: &Value| !value.is_string() && (types.is_empty() || allows(&types, value));
        // Some templates show lists and objects as Python prints them.
        let is_nested = (types.contains(&"array") || types.contains(&"object")) && !types.contains(&"string");
        let value = parse(text).or_else(|| parse(&is_nested.then(|| Translator::python_to_json(text))?));
        match value.map(|value| self.coerce(value)) {
            Some(value) if fits(&value) => value,
            _ => text.into(),
        }
    }

    /// Gives a value the type that the schema asks for, where that is the same value written another way.
    pub fn coerce(&self, value: Value) -> Value {
        let types = self.types();
        if types.is_empty() {
            return value;
        }
        if allows(&types, &value) {
            return match value {
                Value::Array(items) => {
                    items.into_iter().enumerate().map(|(at, item)| self.item(at).coerce(item)).collect()
                }
                Value::Object(members) => {
                    members.into_iter().map(|(key, member)| (key.clone(), self.member(&key).coerce(member))).collect()
                }
                plain => plain,
            };
        }
        match &value {
            Value::String(text) => self.read_bare(text),
            Value::Number(number) if types.contains(&"integer") => {
                number.to_string().strip_suffix(".0").and_then(|whole| whole.parse().ok()).unwrap_or(value)
            }
            Value::Null => value,
            other if types.contains(&"string") => other.to_string().into(),
            _ => value,
        }
    }
}

fn types_of(branch: &Value) -> Vec<&str> {
    match (&branch["type"], &branch["enum"], branch.get("const")) {
        (Value::String(name), ..) => vec![name],
        (Value::Array(names), ..) => names.iter().take(MAX_BRANCHES).filter_map(Value::as_str).collect(),
        (_, Value::Array(values), _) => values.iter().take(MAX_BRANCHES).map(type_name).collect(),
        (.., Some(value)) => vec![type_name(value)],
        _ if branch.get("properties").is_some() => vec!["object"],
        _ => Vec::new(),
    }
}

/// JSON, or one of Python's words for the same values: templates show past arguments to the model in those.
fn parse(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => parse_json(json).ok(),
    }
}

fn allows(types: &[&str], value: &Value) -> bool {
    types.contains(&type_name(value)) || (value.is_number() && types.contains(&"number"))
}

/// As written: 2.0 is not yet an integer, unless no integer type could hold it.
fn type_name(value: &Value) -> &'static str {
    let is_float = value.is_f64() && value.as_f64().is_some_and(|number| number.abs() < u64::MAX as f64);
    if is_float { "number" } else { type_of(value) }
}

/// JSON has numbers beyond any float, which serde_json refuses. They are read as the largest.
pub fn parse_json(json: &str) -> serde_json::Result<Value> {
    serde_json::from_str(json).or_else(|_| serde_json::from_str(&clamp_numbers(json)))
}

fn clamp_numbers(json: &str) -> Cow<'_, str> {
    static LITERAL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|[0-9][0-9.eE+-]*"#).expect("a pattern of ours"));
    LITERAL.replace_all(json, |found: &Captures| match found[0].parse() {
        Ok(f64::INFINITY) => format!("{:e}", f64::MAX),
        _ => found[0].into(),
    })
}

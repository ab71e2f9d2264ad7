//! A JSON schema as a grammar rule. What llguidance cannot enforce is loosened, so that no schema fails a request.

use serde_json::{Map, Value, json};

use super::compiles;

/// A larger bound on a length is dropped. It takes long to compile, and an answer does not reach it.
pub(super) const MAX_BOUND: u64 = 10_000;
/// llguidance follows references by recursion, on the caller's stack.
const MAX_REFERENCES: usize = 200;

const BOUNDS: [&str; 6] = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];
/// The keywords that hold no other schema, and so can be tried by themselves. The more telling come first.
const LIMITS: [&str; 15] = [
    "type",
    "required",
    "enum",
    "const",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "format",
    "pattern",
];
const SHAPE: [&str; 12] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "$ref",
    "$defs",
    "definitions",
];

#[derive(Clone, Copy)]
pub(super) enum Spacing {
    /// Any layout, with gaps short enough that a model cannot get lost in one.
    Free,
    /// As templates show past calls, so that the next prompt starts with what the model wrote.
    Python,
}

/// How much of a schema is kept, from most to least.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Keep {
    All,
    /// All but the limits that llguidance refuses.
    Enforceable,
    Shape,
    ShapeWithoutReferences,
}

pub(super) fn rule(schema: &Value, spacing: Spacing) -> String {
    let mut options = match spacing {
        Spacing::Free => json!({ "whitespace_pattern": r" |\n{1,2}[ \t]{0,32}" }),
        Spacing::Python => json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": " }),
    };
    options["lenient"] = true.into();
    options["coerce_one_of"] = true.into();
    let write = |schema| {
        let mut schema = if let Value::Object(keywords) = schema { keywords } else { Map::new() };
        schema.insert("x-guidance".into(), options.clone());
        format!("%json {}", Value::Object(schema))
    };

    let mut references = Vec::new();
    collect_references(schema, &mut references);
    references.sort_unstable();
    references.dedup();
    let first = if references.len() > MAX_REFERENCES { Keep::ShapeWithoutReferences } else { Keep::All };
    let levels = [Keep::All, Keep::Enforceable, Keep::Shape, Keep::ShapeWithoutReferences];
    let attempts = levels.into_iter().filter(|&keep| keep >= first).map(|keep| loosen(schema, keep));
    let mut rules = attempts.chain([json!({ "type": schema["type"] })]).map(write);
    rules.find(|rule| compiles(&format!("start: {rule}"))).unwrap_or_else(|| write(Value::Null))
}

fn loosen(schema: &Value, keep: Keep) -> Value {
    let Some(keywords) = schema.as_object() else { return schema.clone() };
    let is_kept = |(key, value): &(&String, &Value)| match key.as_str() {
        "$schema" => false,
        "$ref" => keep < Keep::ShapeWithoutReferences,
        key if keep >= Keep::Shape => SHAPE.contains(&key),
        "patternProperties" => keep == Keep::All,
        key => !BOUNDS.contains(&key) || value.as_u64().is_some_and(|bound| bound <= MAX_BOUND),
    };
    let inner = |(key, value): (&String, &Value)| {
        let loosened = match (key.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                named.iter().map(|(name, schema)| (name, loosen(schema, keep))).collect()
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(listed)) => {
                listed.iter().map(|schema| loosen(schema, keep)).collect()
            }
            ("items" | "additionalProperties", schema) => loosen(schema, keep),
            _ => value.clone(),
        };
        (key.clone(), loosened)
    };
    let mut kept: Map<_, _> = keywords.iter().filter(is_kept).map(inner).collect();
    if keep > Keep::All {
        drop_refused_limits(&mut kept);
    }
    kept.into()
}

fn drop_refused_limits(keywords: &mut Map<String, Value>) {
    let mut accepted = Map::new();
    for key in LIMITS {
        let Some(limit) = keywords.get(key) else { continue };
        accepted.insert(key.into(), limit.clone());
        if !compiles(&format!("start: %json {}", Value::Object(accepted.clone()))) {
            accepted.shift_remove(key);
            keywords.shift_remove(key);
        }
    }
}

fn collect_references<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
    found.extend(value["$ref"].as_str());
    let members = value.as_object().into_iter().flat_map(Map::values);
    members.chain(value.as_array().into_iter().flatten()).for_each(|inner| collect_references(inner, found));
}

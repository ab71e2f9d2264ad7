//! A tool's schema as a rule for XML parameters, in which strings are bare and every other value is JSON.

use serde_json::{Map, Value, json};

use super::json::{self, Spacing};
use super::{Rules, TERMINALS, any_of, compiles, literal};
use crate::chat::schema::types_of;
use crate::chat::syntax::{END_PARAMETER, PARAMETER};

/// Bounds the walk through references, which may form cycles, and through choices, which multiply.
const MAX_STEPS: usize = 128;
/// Beside a pattern, a larger bound on a bare string's length exhausts llguidance's lexer.
const MAX_PATTERN_BOUND: u64 = 32;

const DATE: &str = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
const TIME: &str = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const UUID: &str = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}";

impl Rules {
    /// The parameters, in the schema's order.
    pub(super) fn parameters(&mut self, root: &Value) -> String {
        any_of(Vec::from_iter(alternatives(root, root).iter().map(|object| self.members(root, object))))
    }

    fn members(&mut self, root: &Value, object: &Value) -> String {
        let Some(mut properties) = object["properties"].as_object().cloned() else {
            return format!("({} /[^<>\\n]+>\\n/ {})*", literal(PARAMETER), self.bare("ANY"));
        };
        let required = Vec::from_iter(object["required"].as_array().into_iter().flatten().filter_map(Value::as_str));
        required.iter().for_each(|&key| _ = properties.entry(key).or_insert(true.into()));
        let mut sequence = String::from("\"\"");
        for (key, property) in properties.iter().filter(|&(_, property)| *property != false) {
            let optional = if required.contains(&key.as_str()) { "" } else { "?" };
            sequence += &format!(" ({} {}){optional}", parameter_start(key), self.value(root, property));
        }
        sequence
    }

    /// A parameter's value and closing tag.
    fn value(&mut self, root: &Value, property: &Value) -> String {
        let (alternatives, mut choices, mut others) = (alternatives(root, property), Vec::new(), Vec::new());
        for alternative in &alternatives {
            let types = types_of(alternative);
            if types.is_empty() || types.contains(&"string") {
                choices.push(self.bare(&bare_string(alternative)));
            }
            others.extend(types.into_iter().filter(|&name| name != "string"));
        }
        others.sort_unstable();
        others.dedup();
        if !others.is_empty() {
            let mut part = json!({ "type": others, "allOf": [rerooted(property)] });
            if part["allOf"][0] != *property {
                part["$defs"] = json!({ "root": rerooted(root) });
            }
            choices.push(format!("{} {}", self.add(&json::rule(&part, Spacing::Python)), parameter_end()));
        }
        any_of(choices)
    }

    fn bare(&mut self, terminal: &str) -> String {
        self.add_lazy(&format!("{terminal} {}", parameter_end()))
    }
}

/// One plain schema for each way to choose among the `anyOf`s and `oneOf`s, with `$ref` and `allOf` merged in.
fn alternatives(root: &Value, schema: &Value) -> Vec<Value> {
    let (mut done, mut open) = (Vec::new(), vec![(Map::new(), vec![schema], Vec::<&Vec<Value>>::new())]);
    let mut steps = 0;
    while let Some((mut merged, mut parts, mut choices)) = open.pop() {
        while let Some(part) = parts.pop() {
            steps += 1;
            if steps > MAX_STEPS {
                return vec![json!({})];
            }
            parts.extend(part["allOf"].as_array().into_iter().flatten().rev());
            parts.extend(part["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)));
            choices
                .extend(["anyOf", "oneOf"].iter().filter_map(|key| part[key].as_array()).filter(|it| !it.is_empty()));
            merge(&mut merged, part);
        }
        match choices.pop() {
            None => done.push(merged.into()),
            Some(listed) => {
                open.extend(
                    listed.iter().take(MAX_STEPS).map(|chosen| (merged.clone(), vec![chosen], choices.clone())),
                );
            }
        }
    }
    done
}

fn merge(merged: &mut Map<String, Value>, part: &Value) {
    let is_own = |key: &str| !["allOf", "anyOf", "oneOf", "$defs", "definitions"].contains(&key);
    for (key, value) in part.as_object().into_iter().flatten().filter(|(key, _)| is_own(key)) {
        match (key.as_str(), merged.get_mut(key), value) {
            ("required", Some(Value::Array(names)), Value::Array(more)) => names.extend_from_slice(more),
            ("properties", Some(Value::Object(properties)), Value::Object(more)) => {
                for (name, schema) in more {
                    let both = properties.get(name).map(|earlier| json!({ "allOf": [earlier, schema] }));
                    properties.insert(name.clone(), both.unwrap_or_else(|| schema.clone()));
                }
            }
            _ => _ = merged.insert(key.clone(), value.clone()),
        }
    }
}

/// The schema with its references pointing into a copy of their root at `$defs/root`.
fn rerooted(schema: &Value) -> Value {
    let member = |(key, value): (&String, &Value)| match value.as_str().and_then(|target| target.strip_prefix('#')) {
        Some(pointer) if key == "$ref" => (key.clone(), format!("#/$defs/root{pointer}").into()),
        _ => (key.clone(), rerooted(value)),
    };
    match schema {
        Value::Object(members) => members.iter().map(member).collect(),
        Value::Array(items) => items.iter().map(rerooted).collect(),
        plain => plain.clone(),
    }
}

/// A terminal for the strings that a schema allows, written without quotes.
fn bare_string(schema: &Value) -> String {
    let listed = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
    let listed: Vec<_> = listed.filter_map(Value::as_str).map(literal).collect();
    if !listed.is_empty() {
        return any_of(listed);
    }
    let mut limits = Vec::new();
    if let Some(pattern) = schema["pattern"].as_str() {
        let (before, pattern) = pattern.strip_prefix('^').map_or(("ANY", pattern), |rest| ("", rest));
        let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
        let (after, pattern) = anchored.map_or(("ANY", pattern), |rest| ("", rest));
        limits.push(format!("({before} /{}/ {after})", llguidance::regex_to_lark(pattern, "dw")));
    }
    limits.extend(match schema["format"].as_str() {
        Some("date") => Some(format!("/{DATE}/")),
        Some("time") => Some(format!("/{TIME}/")),
        Some("date-time") => Some(format!("/{DATE}T{TIME}/")),
        Some("uuid") => Some(format!("/{UUID}/")),
        _ => None,
    });
    let largest = if limits.is_empty() { json::MAX_BOUND } else { MAX_PATTERN_BOUND };
    let bound = |key| schema[key].as_u64().filter(|&bound| bound <= largest);
    let least = bound("minLength").unwrap_or(0);
    let more = bound("maxLength").map(|most| most.saturating_sub(least).to_string()).unwrap_or_default();
    // No line ends, and so no closing tag starts, before the value is long enough.
    let length = format!("/[^\\n]{{{least}}}(?s:.){{0,{more}}}/");
    let terminal = format!("({} & {length} & ~(ANY {} ANY))", limits.join(" & "), literal(END_PARAMETER));
    let works = !limits.is_empty() && compiles(&format!("start: VALUE\nVALUE: {terminal}\n{TERMINALS}"));
    if works { terminal } else { length }
}

pub(super) fn parameter_start(key: &str) -> String {
    literal(&format!("{PARAMETER}{key}>\n"))
}

pub(super) fn parameter_end() -> String {
    literal(&format!("\n{END_PARAMETER}\n"))
}

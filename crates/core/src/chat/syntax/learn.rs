//! Finds a template's syntax in the calls that it renders, so that a family's relatives need no code.

use std::sync::Arc;

use regex::Regex;
use serde_json::{Map, Value, json};

use super::{Body, Parameter, Syntax, Tagged};
use crate::chat::Call;
use crate::chat::notation::Notation;
use crate::chat::pattern::{KEY, NAME, Pattern, WORD, lexemes, shared_start};

/// No template has these words.
const TOOL: &str = "probetool";
const ID: &str = "probeid0";
const KEYS: [&str; 2] = ["probekeya", "probekeyb"];
const TEXT: &str = "probetext";
const NUMBER: u32 = 70707;

/// `render` gives what the model would write for these calls, up to the token that ends the turn.
pub fn learn(render: &dyn Fn(Vec<Call>) -> Option<String>) -> Option<Syntax> {
    let sample = |arguments: &Map<String, Value>, calls: usize| {
        let call = |number| Call { id: format!("{ID}{number}"), name: TOOL.into(), arguments: arguments.clone() };
        render((0..calls).map(call).collect()).map(|text| with_holes(&text))
    };
    let one = sample(&arguments(TEXT.into()), 1)?;
    let Some((body, found)) = bracketed_body(&one) else { return tagged(sample) };
    let (opening, closing) = one.split_once(found)?;
    let two = sample(&arguments(TEXT.into()), 2).unwrap_or_default();
    let syntax = match Vec::from_iter(two.split(found))[..] {
        [_, between, closing] => Syntax::new(opening, Some(between), closing, body),
        _ => Syntax::new(opening, None, closing, body),
    };
    opening.contains(NAME).then_some(syntax)
}

fn arguments(first: Value) -> Map<String, Value> {
    Map::from_iter([(KEYS[0].into(), first), (KEYS[1].into(), json!(NUMBER))])
}

fn with_holes(text: &str) -> String {
    let text = text.replace(TOOL, NAME).replace(&format!("{ID}0"), WORD).replace(&format!("{ID}1"), WORD);
    lexemes(&text).map(|lexeme| if ["0", "1", "2"].contains(&lexeme) { WORD } else { lexeme }).collect()
}

/// The kind and the text of arguments that stand in brackets.
fn bracketed_body(sample: &str) -> Option<(Body, &str)> {
    let [a, b] = KEYS;
    let find = |pattern: String| Regex::new(&pattern).expect("a pattern of ours").captures(sample);
    if let Some(found) = find(format!(r#"\{{\s*"{a}":(\s*)"{TEXT}",\s*"{b}":\s*{NUMBER}\s*\}}"#)) {
        return Some((Body::Json { may_be_compact: found[1].is_empty() }, found.get_match().as_str()));
    }
    if let Some(found) = find(format!(r"\{{{a}:(\S+){TEXT}\S+,{b}:{NUMBER}\}}")) {
        return Some((Body::Literal(Notation::Gemma { quote: found[1].into() }), found.get_match().as_str()));
    }
    let found = find(format!(r#"\({a}=['"]{TEXT}['"], {b}={NUMBER}\)"#))?;
    Some((Body::Literal(Notation::Python), found.get_match().as_str()))
}

/// A call's head ends where one with parameters parts from one without.
fn tagged(sample: impl Fn(&Map<String, Value>, usize) -> Option<String>) -> Option<Syntax> {
    let bare = sample(&Map::new(), 1)?;
    let full = sample(&arguments(TEXT.into()), 1)?;
    let before_key = full.split_once(KEYS[0])?.0;
    let (opening, key_start) = before_key.split_at(shared_start(&bare, before_key));
    let name_end = &opening[opening.rfind(NAME)?..];

    let parameter = |value: Value, written: &str| {
        let text = sample(&arguments(value), 1)?;
        let (key_end, rest) = text.split_once(KEYS[0])?.1.split_once(written)?;
        let end = rest.split_once(KEYS[1])?.0.strip_suffix(key_start)?;
        // Some name the value's type.
        let start = format!("{key_start}{KEY}{}", key_end.replace("number", WORD));
        Some(Parameter { start: Pattern::new(&start), end: Pattern::new(end) }).filter(|form| !form.end.is_empty())
    };
    let mut strings = vec![parameter(TEXT.into(), TEXT)?];
    let markup = format!("{TEXT}<\n&{TEXT}");
    strings.extend(parameter(markup.as_str().into(), &markup));
    strings.dedup();
    let others = parameter(json!(NUMBER), &NUMBER.to_string())?;

    let two = sample(&Map::new(), 2).unwrap_or_default();
    let later = two.strip_prefix(opening).and_then(|rest| Some(rest.split_at(rest.rfind(name_end)? + name_end.len())));
    let between = later.map(|(between, _)| between.trim_start());
    let closing = later.map_or(&bare[opening.len()..], |(_, closing)| closing).trim_start();
    Some(Syntax::new(opening, between, closing, Body::Tagged(Arc::new(Tagged::new(strings, others, closing)))))
}

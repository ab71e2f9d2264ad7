//! Jinja as transformers sets it up for chat templates.

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Serde, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use regex::Regex;
use serde_json::Value as Json;

use super::{Interest, guard};

const NAME: &str = "chat template";
/// Fuel is instructions, and bytes by the 64. A runaway template must end quickly on a short conversation.
const BASE_FUEL: u64 = 10_000_000;
/// Many templates go over the history, or copy the text so far, once for each message.
const FUEL_PER_PAIR: u64 = 200;
/// A rendering cannot be broken off, so it gets this much, a few seconds' worth, before anyone asks if it is still wanted.
const FIRST_ROUND_FUEL: u64 = 200_000_000;
const ROUND_GROWTH: u64 = 8;

pub(super) struct Jinja(Environment<'static>);

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_debug(false);
        environment.set_unknown_method_callback(python_method);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", strftime_now);
        environment.add_function("namespace", namespace);
        environment.add_filter("tojson", tojson);
        environment.add_filter("string", python_string);
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
        });
        // `generation` blocks only mark the assistant's text for training.
        let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("a pattern of ours");
        let source = source.trim_start_matches('\u{FEFF}').replace("\r\n", "\n");
        environment.add_template_owned(NAME, generation.replace_all(&source, "${1}with${2}").into_owned())?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &serde_json::Map<String, Json>, interest: &Interest) -> Result<String, Error> {
        let limit = fuel_for(variables);
        let variables = Value::from(Serde(variables));
        let mut environment = self.0.clone();
        let mut fuel = FIRST_ROUND_FUEL;
        loop {
            environment.set_fuel(Some(fuel.min(limit)));
            match environment.get_template(NAME)?.render(&variables) {
                Err(error) if is_out_of_fuel(&error) && fuel < limit && !interest.has_ended() => {
                    fuel = fuel.saturating_mul(ROUND_GROWTH);
                }
                rendered => return rendered,
            }
        }
    }
}

/// A macro's error comes wrapped in its caller's.
pub(super) fn is_out_of_fuel(error: &Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    error.kind() == ErrorKind::OutOfFuel || cause.is_some_and(is_out_of_fuel)
}

/// Enough to visit everything once for each message, call and tool, and a few times more.
fn fuel_for(variables: &serde_json::Map<String, Json>) -> u64 {
    let listed = |value: Option<&Json>| value.and_then(Json::as_array).map_or(0, Vec::len);
    let messages = variables.get("messages").and_then(Json::as_array).into_iter().flatten();
    let entries: usize = messages.map(|message| 1 + listed(message.get("tool_calls"))).sum();
    let passes = (entries + listed(variables.get("tools")) + 1) as u64;
    let size: u64 = variables.values().map(size).sum();
    BASE_FUEL.saturating_add(passes.saturating_mul(size).saturating_mul(FUEL_PER_PAIR))
}

/// In values, with long strings counting as several.
fn size(value: &Json) -> u64 {
    1 + match value {
        Json::String(text) => text.len() as u64 / 256,
        Json::Array(items) => items.iter().map(size).sum(),
        Json::Object(members) => members.values().map(size).sum(),
        _ => 0,
    }
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
}

/// An empty list in a namespace can be changed in place, as Kimi's templates do.
fn namespace(members: Option<ValueOrKwargs>) -> Result<Value, Error> {
    let Some(members) = members else { return minijinja::functions::namespace(None) };
    let mut changeable = Vec::new();
    for key in members.try_iter()? {
        let value = members.get_item(&key)?;
        let is_empty_list = value.kind() == ValueKind::Seq && value.len() == Some(0);
        changeable.push((key, if is_empty_list { Value::from_object(List::default()) } else { value }));
    }
    minijinja::functions::namespace(Some(Value::from_pairs(changeable).into()))
}

#[derive(Debug, Default)]
struct List(Mutex<VecDeque<Value>>);

impl List {
    fn items(&self) -> MutexGuard<'_, VecDeque<Value>> {
        self.0.lock().expect("no holder panics")
    }
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.items().get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items().len())
    }
}

fn python_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let list = value.downcast_object_ref::<List>();
    match (value.as_str(), method) {
        // Only plain values, so that no list comes to hold itself.
        (None, "append")
            if let (Some(list), [item]) = (list, args)
                && item.as_object().is_none() =>
        {
            list.items().push_back(item.clone());
            Ok(().into())
        }
        (None, "pop") if let Some(list) = list => {
            let (place,): (Option<usize>,) = from_args(args)?;
            let item = if let Some(place) = place { list.items().remove(place) } else { list.items().pop_back() };
            item.ok_or_else(|| invalid("pop from an empty list"))
        }
        (Some(text), "rsplit") => {
            let (separator, splits): (&str, Option<usize>) = from_args(args)?;
            let pieces: Vec<_> = text.rsplitn(splits.map_or(usize::MAX, |n| n.saturating_add(1)), separator).collect();
            Ok(pieces.into_iter().rev().collect())
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
    }
}

fn python_string(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(number) if value.is_number() && !value.is_integer() => python_float(number),
        _ => value.to_string(),
    }
}

fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(64)));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (item, key) = match separators.as_deref() {
        Some([item, key]) => (item.as_str(), key.as_str()),
        _ => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut value = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let mut text = String::new();
    Dumps { indent: indent.as_deref(), item, key, ascii }.write(&value, 0, &mut text);
    Ok(text)
}

/// Python's `json.dumps`, with `ensure_ascii=False`.
pub(super) fn dumps(value: &Json) -> String {
    let mut text = String::new();
    Dumps { indent: None, item: ", ", key: ": ", ascii: false }.write(value, 0, &mut text);
    text
}

struct Dumps<'a> {
    indent: Option<&'a str>,
    item: &'a str,
    key: &'a str,
    ascii: bool,
}

impl Dumps<'_> {
    fn write(&self, value: &Json, depth: usize, out: &mut String) {
        match value {
            Json::Array(items) if !items.is_empty() => {
                self.nest("[]", items.iter().map(|item| (None, item)), depth, out)
            }
            Json::Object(members) if !members.is_empty() => {
                self.nest("{}", members.iter().map(|(key, item)| (Some(key), item)), depth, out);
            }
            Json::String(text) => self.string(text, out),
            Json::Number(number) if number.is_f64() => out.push_str(&python_float(number.as_f64().unwrap_or_default())),
            plain => out.push_str(&plain.to_string()),
        }
    }

    fn nest<'v>(
        &self,
        brackets: &str,
        members: impl Iterator<Item = (Option<&'v String>, &'v Json)>,
        depth: usize,
        out: &mut String,
    ) {
        let line = |depth| self.indent.map(|indent| format!("\n{}", indent.repeat(depth)));
        for (index, (key, item)) in members.enumerate() {
            out.push_str(if index == 0 { &brackets[..1] } else { self.item });
            out.extend(line(depth + 1));
            if let Some(key) = key {
                self.string(key, out);
                out.push_str(self.key);
            }
            self.write(item, depth + 1, out);
        }
        out.extend(line(depth));
        out.push_str(&brackets[1..]);
    }

    fn string(&self, text: &str, out: &mut String) {
        for character in Json::from(text).to_string().chars() {
            if character.is_ascii() || !self.ascii || guard::is_mark(character) {
                out.push(character);
                continue;
            }
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(out, "\\u{unit:04x}");
            }
        }
    }
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

//! Turns a call's parameters, in whichever syntax the model wrote them, into the events of one call with typed JSON.

use serde_json::Value;

use super::{Event, Events};
use crate::chat::notation::escaped;
use crate::chat::schema::{Schema, parse_json};
use crate::chat::{Tool, ToolInput};

/// No word for null is longer, so a longer value that may be a string or null is a string.
const NULL_BYTES: usize = "null".len();

pub struct Arguments {
    /// `None` for a tool that takes bare text, which is passed on as it is.
    schema: Option<Value>,
    members: usize,
    open: Option<Text>,
}

/// A value that the model is writing as text.
enum Text {
    /// It is a string, and goes out as it comes.
    Streamed,
    /// Its type is known only at its end.
    Held {
        key: String,
        text: String,
        string_or_null: bool,
    },
    Ignored,
}

impl Arguments {
    /// Starts a call. A tool that was never declared is called all the same: the client tells the model.
    pub fn start(name: &str, tools: &[Tool], out: &mut Events) -> Self {
        out.push(Event::Call(name.into()));
        let schema = match tools.iter().find(|tool| tool.name == name).map(|tool| &tool.input) {
            Some(ToolInput::Json(schema)) => Some(schema.clone()),
            Some(ToolInput::Text { .. }) => None,
            None => Some(Value::Null),
        };
        Self { schema, members: 0, open: None }
    }

    /// Starts a value that is `quoted` as a JSON string, or else bare.
    pub fn start_text(&mut self, key: &str, quoted: bool, out: &mut Events) {
        self.write_key(key, out);
        let Some(schema) = &self.schema else {
            self.open = Some(if self.members == 1 { Text::Streamed } else { Text::Ignored });
            return;
        };
        let types = Schema::new(schema).member(key).types();
        let only = |names: &[&str]| types.contains(&"string") && types.iter().all(|name| names.contains(name));
        self.open = Some(if only(&["string"]) || (quoted && (types.is_empty() || types.contains(&"string"))) {
            out.arguments("\"");
            Text::Streamed
        } else {
            Text::Held { key: key.into(), text: String::new(), string_or_null: only(&["string", "null"]) }
        });
    }

    pub fn text(&mut self, piece: &str, out: &mut Events) {
        match &mut self.open {
            Some(Text::Streamed) if self.schema.is_none() => out.arguments(piece),
            Some(Text::Streamed) => out.arguments(escaped(piece).as_str()),
            Some(Text::Held { text, string_or_null, .. }) => {
                text.push_str(piece);
                if *string_or_null && text.len() > NULL_BYTES {
                    out.arguments(&format!("\"{}", escaped(text)));
                    self.open = Some(Text::Streamed);
                }
            }
            Some(Text::Ignored) | None => {}
        }
    }

    pub fn end_text(&mut self, out: &mut Events) {
        match (self.open.take(), &self.schema) {
            (Some(Text::Streamed), Some(_)) => out.arguments("\""),
            (Some(Text::Held { key, text, .. }), Some(schema)) => {
                out.arguments(&spelling(&Schema::new(schema).member(&key).read_bare(&text), &text));
            }
            _ => {}
        }
    }

    /// A whole value that the model wrote as JSON, or tried to.
    pub fn json(&mut self, key: &str, text: &str, out: &mut Events) {
        self.write_key(key, out);
        match &self.schema {
            Some(schema) => {
                let schema = Schema::new(schema).member(key);
                let value = parse_json(text).map_or_else(|_| schema.read_bare(text), |value| schema.coerce(value));
                out.arguments(&spelling(&value, text));
            }
            None if self.members == 1 => out.arguments(text),
            None => {}
        }
    }

    pub fn close(&mut self, out: &mut Events) {
        if self.schema.is_some() {
            out.arguments(if self.members == 0 { "{}" } else { "}" });
        }
        out.push(Event::CallEnd);
    }

    fn write_key(&mut self, key: &str, out: &mut Events) {
        if self.schema.is_some() {
            out.arguments(&format!("{}{}: ", if self.members == 0 { "{" } else { ", " }, Value::from(key)));
        }
        self.members += 1;
    }
}

/// The model's own JSON where it means `value`, so that a long number keeps every digit.
fn spelling(value: &Value, written: &str) -> String {
    let is_same = serde_json::from_str::<Value>(written).is_ok_and(|parsed| parsed == *value);
    if is_same { written.trim().into() } else { value.to_string() }
}

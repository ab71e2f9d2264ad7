//! Turns messages into the `messages` variable, in the form that a template can render.

use std::collections::HashMap;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::guard::{Guard, IMAGE, guarded_members};
use super::jinja::dumps;
use super::syntax::Syntax;
use super::{Call, Content, Message, Turn, images};

const SHORT_ID_BYTES: usize = 9;

/// What a template renders by itself.
#[derive(Debug, Clone, Copy)]
pub(super) struct Caps {
    pub system: bool,
    /// A system message after the first message, in its place.
    pub late_system: bool,
    pub tools: bool,
    /// Tools without a description.
    pub bare_tools: bool,
    pub calls: bool,
    /// In one turn.
    pub several_calls: bool,
    /// Both beside a call.
    pub text_with_reasoning: bool,
    /// Gemma's template puts a call's text after its result, and ends the turn that the model should go on with.
    pub text_before_results: bool,
    pub results: bool,
    /// Neighbours with one role, and a conversation that no user opens.
    pub any_order: bool,
    /// Content as a string, and as a list of parts.
    pub strings: bool,
    pub parts: bool,
    pub reasoning: ReasoningField,
    pub quirks: Quirks,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ReasoningField {
    Key(&'static str),
    /// A part of the content.
    Part,
}

/// What a template needs of a turn before it renders its calls.
#[derive(Debug, Clone, Copy)]
pub(super) struct Quirks {
    pub ids: Ids,
    pub arguments_as_text: bool,
    pub null_content: bool,
    /// Even if it is empty.
    pub always_reasoning: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Ids {
    /// The client's.
    Given,
    /// Nine letters and digits, for Mistral.
    Short,
    /// The tool's name and the call's place in its turn, for Kimi.
    Named,
}

impl Caps {
    pub const ALL: Self = Self {
        system: true,
        late_system: true,
        tools: true,
        bare_tools: true,
        calls: true,
        several_calls: true,
        text_with_reasoning: true,
        text_before_results: true,
        results: true,
        any_order: true,
        strings: true,
        parts: false,
        reasoning: ReasoningField::ALL[0],
        quirks: Quirks { ids: Ids::Given, arguments_as_text: false, null_content: false, always_reasoning: false },
    };
}

impl ReasoningField {
    pub const ALL: [Self; 5] = [
        Self::Key("reasoning_content"),
        Self::Key("thinking"),
        Self::Key("reasoning"),
        Self::Key("tool_plan"),
        Self::Part,
    ];
}

impl Quirks {
    /// The plainest first.
    pub fn all() -> Vec<Self> {
        let none = Caps::ALL.quirks;
        let mut all = Vec::new();
        for ids in [Ids::Given, Ids::Short, Ids::Named] {
            for null_content in [false, true] {
                all.extend([false, true].map(|arguments_as_text| Self {
                    ids,
                    arguments_as_text,
                    null_content,
                    ..none
                }));
            }
        }
        all.push(Self { always_reasoning: true, ..none });
        all
    }
}

impl Ids {
    pub fn named(tool: &str, place: usize) -> String {
        format!("functions.{tool}:{place}")
    }
}

pub(super) struct Shaper<'a> {
    caps: Caps,
    syntax: &'a Syntax,
    guard: &'a Guard,
    messages: Vec<Value>,
    /// How many have been marked so far.
    images: usize,
    /// By the client's ids.
    named_ids: HashMap<String, String>,
}

impl<'a> Shaper<'a> {
    pub fn new(caps: Caps, syntax: &'a Syntax, guard: &'a Guard) -> Self {
        Self { caps, syntax, guard, messages: Vec::new(), images: 0, named_ids: HashMap::new() }
    }

    pub fn add(&mut self, message: &Message) {
        let guard = self.guard;
        match message {
            Message::System(text) if self.caps.late_system => self.push("system", guard.user(text)),
            Message::System(text) if self.messages.iter().all(|earlier| earlier["role"] == "system") => {
                self.instruct(&guard.user(text));
            }
            Message::System(text) => self.push("user", guard.user(text)),
            Message::User(content) => {
                let text = self.marked(content);
                self.push("user", text);
            }
            Message::Assistant(turn) => self.add_turn(turn),
            Message::ToolResult { call_id, content } if self.caps.results => {
                let content = self.marked(content);
                let id = self.id(call_id);
                self.messages.push(json!({ "role": "tool", "content": content, "tool_call_id": id }));
            }
            Message::ToolResult { content, .. } => {
                let text = self.marked(content);
                self.push("user", format!("<tool_response>\n{text}\n</tool_response>"));
            }
        }
    }

    /// The guarded text, with a mark for each image.
    fn marked(&mut self, content: &Content) -> String {
        let mut text = String::new();
        let mut done = 0;
        for &(at, _) in &content.pictures {
            text += &(self.guard.user(&content.text[done..at]) + &images::mark(self.images));
            done = at;
            self.images += 1;
        }
        text + &self.guard.user(&content.text[done..])
    }

    fn id(&self, given: &str) -> String {
        let is_short = given.len() == SHORT_ID_BYTES && given.bytes().all(|byte| byte.is_ascii_alphanumeric());
        match self.caps.quirks.ids {
            Ids::Short if !is_short => {
                let digest = Sha256::digest(given);
                digest[..SHORT_ID_BYTES].iter().map(|byte| char::from(b'a' + byte % 26)).collect()
            }
            _ => self.guard.user(self.named_ids.get(given).map_or(given, String::as_str)),
        }
    }

    fn add_turn(&mut self, turn: &Turn) {
        let Caps { quirks, .. } = self.caps;
        let guard = |text: &str| self.guard.model(text);
        let mut calls = Vec::new();
        for (place, call) in turn.calls.iter().enumerate() {
            if quirks.ids == Ids::Named {
                self.named_ids.insert(call.id.clone(), Ids::named(&call.name, place));
            }
            let arguments = guarded_members(&call.arguments, &guard);
            calls.push(Call { id: self.id(&call.id), name: guard(&call.name), arguments });
        }
        let has_own_calls = self.caps.calls && !calls.is_empty();
        let mut message = json!({ "role": "assistant", "content": guard(&turn.text) });
        let mut reasoning = guard(&turn.reasoning);
        if has_own_calls && !turn.text.is_empty() && !(self.caps.text_with_reasoning && self.caps.text_before_results) {
            let both = format!("{}\n\n{}", std::mem::take(&mut reasoning), guard(&turn.text));
            if self.caps.text_before_results {
                message["content"] = both.trim_start().into();
            } else {
                message["content"] = "".into();
                reasoning = both.trim_start().into();
            }
        }

        if has_own_calls && quirks.null_content {
            if !turn.text.is_empty() {
                self.messages.push(message.clone());
            }
            message["content"] = Value::Null;
        }
        if has_own_calls {
            let entry = |Call { id, name, arguments }| {
                let arguments = Value::Object(arguments);
                let arguments = if quirks.arguments_as_text { dumps(&arguments).into() } else { arguments };
                json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
            };
            message["tool_calls"] = calls.into_iter().map(entry).collect();
        } else if !calls.is_empty() {
            append(&mut message, &self.syntax.write(&calls));
        }
        if !reasoning.is_empty() || quirks.always_reasoning {
            // Most templates read this one, if only in cases that no probe meets.
            message["reasoning_content"] = reasoning.as_str().into();
            if let ReasoningField::Key(key) = self.caps.reasoning {
                message[key] = reasoning.into();
            }
        }
        self.messages.push(message);
    }

    fn push(&mut self, role: &str, content: String) {
        self.messages.push(json!({ "role": role, "content": content }));
    }

    /// Adds to the leading system message.
    pub fn instruct(&mut self, text: &str) {
        match self.messages.first_mut().filter(|first| first["role"] == "system") {
            Some(first) => append(first, text),
            None => self.messages.insert(0, json!({ "role": "system", "content": text })),
        }
    }

    pub fn finish(mut self) -> Vec<Value> {
        if let Some(first) = self.messages.first_mut().filter(|first| first["role"] == "system" && !self.caps.system) {
            first["role"] = "user".into();
        }
        if !self.caps.any_order {
            let start = self.messages.iter().take_while(|message| message["role"] == "system").count();
            self.messages.insert(start, json!({ "role": "user", "content": "" }));
            self.messages.dedup_by(|next, kept| {
                let same = next["role"] == kept["role"];
                if same {
                    append(kept, next["content"].as_str().unwrap_or_default());
                }
                same
            });
        }
        if self.caps.calls && !self.caps.several_calls {
            self.messages = one_call_each(self.messages);
        }
        for message in &mut self.messages {
            let Some(text) = message["content"].as_str() else { continue };
            let has_images = message["role"] == "user" && text.contains(IMAGE);
            if self.caps.reasoning == ReasoningField::Part && message.get("reasoning_content").is_some() {
                let thinking = json!({ "type": "thinking", "thinking": message["reasoning_content"] });
                message["content"] = json!([thinking, { "type": "text", "text": text }]);
            } else if self.caps.parts && (!self.caps.strings || has_images) {
                message["content"] = parts(text);
            }
        }
        self.messages
    }
}

/// Makes a turn of each call, followed by its result.
fn one_call_each(messages: Vec<Value>) -> Vec<Value> {
    let mut split = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls = match message.get_mut("tool_calls") {
            Some(Value::Array(calls)) if calls.len() > 1 => std::mem::take(calls),
            _ => {
                split.push(message);
                continue;
            }
        };
        // A result without a call stays with the last.
        let places: HashMap<_, _> = calls.iter().enumerate().map(|(place, call)| (call["id"].clone(), place)).collect();
        let mut results = vec![Vec::new(); calls.len()];
        while let Some(result) = messages.next_if(|next| next["role"] == "tool") {
            results[places.get(&result["tool_call_id"]).copied().unwrap_or(calls.len() - 1)].push(result);
        }
        for (call, results) in calls.into_iter().zip(results) {
            message["tool_calls"] = json!([call]);
            let content = if message["content"].is_null() { Value::Null } else { "".into() };
            split.push(std::mem::replace(&mut message, json!({ "role": "assistant", "content": content })));
            split.extend(results);
        }
    }
    split
}

/// An image's mark follows its part, to say which image the template's placeholder stands for.
fn parts(text: &str) -> Value {
    let part = |text: String| json!({ "type": "text", "text": text });
    let (first, marks) = images::split(text);
    let first = (!text.starts_with(IMAGE)).then(|| part(first.into()));
    let later = marks.flat_map(|(number, rest)| [json!({ "type": "image" }), part(images::mark(number) + rest)]);
    first.into_iter().chain(later).collect()
}

fn append(message: &mut Value, text: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.push_str(if content.is_empty() || text.is_empty() { "" } else { "\n\n" });
        content.push_str(text);
    }
}

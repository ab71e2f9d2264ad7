//! Turns messages into the `messages` variable, in the form that a template can render.

use serde_json::{Value, json};

use super::guard::{Guard, IMAGE, guarded_members};
use super::syntax::Syntax;
use super::template::Caps;
use super::{Call, Content, Message, Turn, images};

pub(super) struct Shaper<'a> {
    caps: Caps,
    syntax: Syntax,
    guard: &'a Guard,
    messages: Vec<Value>,
    /// How many have been marked so far.
    images: usize,
}

impl<'a> Shaper<'a> {
    pub fn new(caps: Caps, syntax: Syntax, guard: &'a Guard) -> Self {
        Self { caps, syntax, guard, messages: Vec::new(), images: 0 }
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
                let id = guard.user(call_id);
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

    fn add_turn(&mut self, turn: &Turn) {
        let guard = |text: &str| self.guard.model(text);
        let guard_call = |call: &Call| Call {
            id: guard(&call.id),
            name: guard(&call.name),
            arguments: guarded_members(&call.arguments, &guard),
        };
        let calls: Vec<_> = turn.calls.iter().map(guard_call).collect();
        let mut message = json!({ "role": "assistant", "content": guard(&turn.text) });
        if !turn.reasoning.is_empty() {
            message["reasoning_content"] = guard(&turn.reasoning).into();
        }
        if !calls.is_empty() && self.caps.calls {
            let entry = |Call { id, name, arguments }| {
                let function = json!({ "name": name, "arguments": arguments });
                json!({ "id": id, "type": "function", "function": function })
            };
            message["tool_calls"] = calls.into_iter().map(entry).collect();
        } else if !calls.is_empty() {
            append(&mut message, &self.syntax.write(&calls));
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
        if !self.caps.parts {
            return self.messages;
        }
        for message in &mut self.messages {
            let text = message["content"].as_str().unwrap_or_default();
            if !self.caps.strings || (message["role"] == "user" && text.contains(IMAGE)) {
                message["content"] = parts(text);
            }
        }
        self.messages
    }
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

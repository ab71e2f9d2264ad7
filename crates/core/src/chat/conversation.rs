//! What every chat API's request is translated into.

use std::collections::HashSet;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::protocol::ImageFile;

#[derive(Debug, Clone, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The start of the answer, which the model continues.
    pub prefill: String,
    pub tools: Vec<Tool>,
    /// Those of them that a message describes, so that the list at the prompt's start can stay as it is.
    pub unlisted_tools: HashSet<String>,
    /// The request has a list of tools, and that is empty.
    pub withdraws_tools: bool,
    pub tool_choice: ToolChoice,
    pub single_call: bool,
    /// A JSON schema that the answer's text must follow.
    pub format: Option<Value>,
    pub thinking: Thinking,
    /// Further variables for the chat template.
    pub template_kwargs: Map<String, Value>,
    /// See [`Job::cache_scope`](crate::protocol::engine::Job::cache_scope).
    pub cache_scope: String,
}

#[derive(Debug, Clone)]
pub enum Message {
    System(String),
    User(Content),
    Assistant(Turn),
    ToolResult { call_id: String, content: Content },
}

/// Text with images in it.
#[derive(Debug, Clone, Default)]
pub struct Content {
    pub text: String,
    /// Each with the length of the text before it.
    pub(super) pictures: Vec<(usize, Picture)>,
    /// It came with the results of tools, so no person can take it back.
    pub is_from_tools: bool,
    /// For the first part that a note stands in for: its place in the request, and what is wrong with it.
    pub unreadable: Option<(String, String)>,
}

#[derive(Debug, Clone)]
pub struct Picture {
    /// Its place in the request, for errors.
    pub name: String,
    pub file: ImageFile,
}

/// What the model said in one turn.
#[derive(Debug, Clone, Default)]
pub struct Turn {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<Call>,
}

#[derive(Debug, Clone)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    pub input: ToolInput,
    /// Calls must follow the schema even when the model is free not to call.
    pub strict: bool,
}

#[derive(Debug, Clone, Serialize)]
pub enum ToolInput {
    /// Arguments under this JSON schema.
    Json(Value),
    /// Bare text, perhaps under a Lark grammar. The model sees a function with one parameter, [`Tool::TEXT_PARAMETER`].
    Text { grammar: Option<String> },
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    /// One call, of the tool with this name.
    Named(String),
}

/// Hints. What is `None` is left to the template.
#[derive(Debug, Clone, Copy, Default)]
pub struct Thinking {
    pub enabled: Option<bool>,
    pub effort: Option<Effort>,
    pub budget_tokens: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    None,
    Low,
    Medium,
    High,
    Max,
}

impl Conversation {
    pub(super) fn pictures(&self) -> impl Iterator<Item = &Picture> {
        let contents = self.messages.iter().filter_map(|message| match message {
            Message::User(content) | Message::ToolResult { content, .. } => Some(content),
            Message::System(_) | Message::Assistant(_) => None,
        });
        contents.flat_map(|content| content.pictures.iter().map(|(_, picture)| picture))
    }
}

impl Content {
    pub fn labelled(mut self, label: &str) -> Self {
        self.text.insert_str(0, label);
        for (at, _) in &mut self.pictures {
            *at += label.len();
        }
        self
    }

    /// Texts are joined by a line break, but nothing parts a text from an image.
    pub fn append(&mut self, other: Self) {
        let ends_in_text = self.text.len() > self.pictures.last().map_or(0, |&(at, _)| at);
        let starts_with_text = other.pictures.first().map_or(other.text.len(), |&(at, _)| at) > 0;
        if ends_in_text && starts_with_text {
            self.text.push('\n');
        }
        self.pictures.extend(other.pictures.into_iter().map(|(at, picture)| (self.text.len() + at, picture)));
        self.text += &other.text;
        self.unreadable = self.unreadable.take().or(other.unreadable);
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

impl From<Picture> for Content {
    fn from(picture: Picture) -> Self {
        Self { pictures: vec![(0, picture)], ..Self::default() }
    }
}

impl Call {
    /// Arguments that are no JSON object stay in the history as they were written, since it cannot be refused.
    pub fn parse_arguments(text: &str) -> Map<String, Value> {
        match serde_json::from_str(text) {
            Ok(arguments) => arguments,
            Err(_) if text.trim().is_empty() => Map::new(),
            Err(_) => Map::from_iter([("arguments".into(), text.into())]),
        }
    }
}

impl Tool {
    pub const TEXT_PARAMETER: &str = "input";

    /// As templates take it.
    pub fn definition(&self) -> Value {
        let mut function = Map::from_iter([("name".into(), self.name.as_str().into())]);
        function.extend(self.description.as_deref().map(|text| ("description".into(), text.into())));
        function.insert("parameters".into(), self.parameters());
        serde_json::json!({ "type": "function", "function": function })
    }

    /// The schema of the arguments, as the model is shown it.
    pub(super) fn parameters(&self) -> Value {
        let grammar = match &self.input {
            ToolInput::Json(schema) => return schema.clone(),
            ToolInput::Text { grammar } => grammar,
        };
        let mut description = String::from("The tool's whole input, as plain text.");
        description.extend(grammar.iter().map(|grammar| format!(" It must follow this Lark grammar:\n{grammar}")));
        serde_json::json!({
            "type": "object",
            "properties": { Self::TEXT_PARAMETER: { "type": "string", "description": description } },
            "required": [Self::TEXT_PARAMETER],
            "additionalProperties": false,
        })
    }
}

impl ToolChoice {
    pub(super) fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

impl Thinking {
    /// Fills in what the other hints imply.
    pub(super) fn resolved(self) -> Self {
        let by_budget = self.budget_tokens.map(|tokens| match tokens {
            0 => Effort::None,
            1..2048 => Effort::Low,
            2048..8192 => Effort::Medium,
            _ => Effort::High,
        });
        let effort = self.effort.or(by_budget);
        let enabled = if effort == Some(Effort::None) { Some(false) } else { self.enabled.or(effort.map(|_| true)) };
        let effort = if enabled == Some(true) { effort } else { None };
        Self { enabled, effort, ..self }
    }
}

impl Effort {
    pub fn parse(word: &str) -> Option<Self> {
        match word {
            "none" | "minimal" => Some(Self::None),
            "low" => Some(Self::Low),
            "medium" => Some(Self::Medium),
            "high" => Some(Self::High),
            "xhigh" | "max" => Some(Self::Max),
            _ => None,
        }
    }

    /// What templates call this level, the usual word first.
    pub(super) fn words(self) -> &'static [&'static str] {
        match self {
            Self::None => &["none"],
            Self::Low => &["low"],
            Self::Medium => &["medium"],
            Self::High => &["high", "xhigh"],
            Self::Max => &["xhigh", "max", "high"],
        }
    }
}

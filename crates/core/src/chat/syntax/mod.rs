//! How a model writes tool calls. The writer of past calls, the grammar and the parser all work from this description.

mod habits;
pub(super) mod known;
mod learn;

use std::sync::Arc;

pub(super) use learn::learn;
use serde_json::{Map, Value};

use super::Call;
use super::jinja::dumps;
use super::notation::Notation;
use super::pattern::{KEY, NAME, Pattern, WORD, is_tag};

/// Calls are an opening, a body, then `between` and a body for each further call, and the closing.
#[derive(Debug, Clone)]
pub(super) struct Syntax {
    /// The ways in which a forced call may start. The first is the template's.
    pub openings: Vec<Pattern>,
    /// Models stray into these.
    pub rare_openings: Vec<Pattern>,
    /// `None` if a turn has only one call.
    pub between: Option<Pattern>,
    pub closing: Pattern,
    pub body: Body,
    /// What the parser takes for the start of a call, which is more than a grammar allows.
    pub starts: Vec<Start>,
}

/// How a call's arguments are written.
#[derive(Debug, Clone)]
pub(super) enum Body {
    /// With Python's spaces, unless it `may_be_compact`.
    Json {
        may_be_compact: bool,
    },
    Tagged(Arc<Tagged>),
    Literal(Notation),
}

/// Each parameter stands between tags, with strings bare and every other value as JSON.
#[derive(Debug)]
pub(super) struct Tagged {
    /// The ways to write a string, the usual one first.
    pub strings: Vec<Parameter>,
    pub others: Parameter,
    /// The tags that may follow the last parameter.
    pub ends: Vec<Pattern>,
}

/// The spaces at the end of `start` and at the start of `end` are no part of the value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Parameter {
    pub start: Pattern,
    pub end: Pattern,
}

#[derive(Debug, Clone)]
pub(super) struct Start {
    pub pattern: Pattern,
    /// So many bytes at its end are the start of what is read next.
    pub lookahead: usize,
    /// `None` for a JSON object that holds the name too.
    pub body: Option<Body>,
    pub place: Place,
}

/// Where in an answer a start counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Anywhere,
    /// Where no text precedes it.
    First,
    /// The same, but not under a grammar, which such a call would escape.
    FirstIfFree,
    AfterCall,
}

impl Syntax {
    fn new(opening: &str, between: Option<&str>, closing: &str, body: Body) -> Self {
        let mut syntax = Self {
            openings: vec![Pattern::new(opening.trim_start_matches('\n'))],
            rare_openings: Vec::new(),
            between: between.map(Pattern::new),
            closing: Pattern::new(closing),
            body,
            starts: Vec::new(),
        };
        habits::add(&mut syntax);
        syntax
    }

    /// Calls as the model would have written them, for templates that leave them out.
    pub fn write(&self, calls: &[Call]) -> String {
        let mut text = String::new();
        for (number, call) in calls.iter().enumerate() {
            let opening = &self.openings[0].text;
            let head = match &self.between {
                _ if number == 0 => opening.clone(),
                Some(between) => between.text.clone(),
                None => format!("{}\n{opening}", self.closing.text),
            };
            text += &head.replace(WORD, &number.to_string()).replace(NAME, &call.name);
            text += &self.body.write(&call.arguments);
        }
        text + self.closing.text.replace(WORD, &calls.len().to_string()).trim_end()
    }

    pub fn example(&self) -> String {
        let arguments = Map::from_iter([("PARAMETER".into(), "VALUE".into())]);
        self.write(&[Call { id: String::new(), name: "NAME".into(), arguments }])
    }

    /// Describes the tools to a model whose template does not.
    pub fn instructions(&self, tools: &[Value]) -> String {
        let tools = Vec::from_iter(tools.iter().map(dumps)).join("\n");
        format!("You can call these tools:\n{tools}\n\nTo call one, answer in this form:\n{}", self.example())
    }

    /// The tag that starts every usual call, so that banning it as a token prevents them.
    pub fn call_tag(&self) -> Option<&str> {
        let first = self.openings[0].first();
        (is_tag(first) && self.openings.iter().all(|opening| opening.first() == first)).then_some(first)
    }

    fn patterns(&self) -> Vec<&Pattern> {
        let mut patterns = vec![&self.closing];
        patterns.extend(self.openings.iter().chain(&self.between));
        patterns.extend(self.starts.iter().map(|start| &start.pattern));
        if let Body::Tagged(tagged) = &self.body {
            patterns.extend(tagged.parameters().flat_map(|parameter| [&parameter.start, &parameter.end]));
        }
        patterns
    }

    /// Whether the text is part of this markup.
    pub fn spells(&self, text: &str) -> bool {
        let is_quote = matches!(&self.body, Body::Literal(Notation::Gemma { quote }) if quote.contains(text));
        is_quote || self.patterns().iter().any(|pattern| pattern.text.contains(text))
    }
}

impl Body {
    fn write(&self, arguments: &Map<String, Value>) -> String {
        match self {
            Self::Json { .. } => dumps(&arguments.clone().into()),
            Self::Tagged(tagged) => arguments.iter().map(|(key, value)| tagged.write(key, value)).collect(),
            Self::Literal(notation) => notation.write(arguments, true),
        }
    }
}

impl Tagged {
    fn new(strings: Vec<Parameter>, others: Parameter, closing: &str) -> Self {
        Self { strings, others, ends: Pattern::new(closing).tags().map(Pattern::new).collect() }
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.strings.iter().chain([&self.others])
    }

    /// What Qwen writes after a value when it forgets the value's own closing tag.
    pub fn early_end(&self) -> Option<&'static str> {
        self.others.end.text.starts_with('\n').then_some("\n</function>\n</tool_call>")
    }

    /// The starts of parameters, then the ends of the call.
    pub fn next_tags(&self) -> impl Iterator<Item = &Pattern> {
        self.parameters().map(|parameter| &parameter.start).chain(&self.ends)
    }

    fn write(&self, key: &str, value: &Value) -> String {
        let (form, text) = match value {
            Value::String(text) => (&self.strings[0], text.clone()),
            other => (&self.others, dumps(other)),
        };
        let start = form.start.text.replace(WORD, super::schema::keywords::type_of(value)).replace(KEY, key);
        format!("{start}{text}{}", form.end.text)
    }
}

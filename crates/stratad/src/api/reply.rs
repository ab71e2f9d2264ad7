//! An answer so far, and what a dialect does with it.

use std::fmt::Write;
use std::sync::Arc;

use serde_json::{Value, json};
use strata_core::chat::Event;
use strata_core::protocol::admin::Usage;

use super::field::Field;
use super::generation::GenerationRequest;
use super::responses::Shelf;
use super::run::{End, Progress, Score, Update};
use crate::error::ApiError;
use crate::setup::Model;

pub trait Dialect: Sized + Send + 'static {
    const STREAM_TYPE: &str = "text/event-stream; charset=utf-8";

    fn read(request: &Field, shelf: Shelf) -> Result<(GenerationRequest, Self), ApiError>;

    /// The JSON of an unstreamed answer, with a reply for each choice.
    fn whole(&self, replies: &[Reply]) -> String;

    fn stream(&mut self, moment: Moment, reply: &Reply, out: &mut Frames);
}

/// A point in a stream. A part is the reply's last one, with its index.
#[derive(Clone, Copy)]
pub enum Moment<'a> {
    Open,
    Progress(Progress),
    PartStart(usize, &'a Part),
    Delta(usize, &'a Part, &'a str),
    PartEnd(usize, &'a Part),
    /// Nothing has been sent for a while.
    KeepAlive,
    End,
    /// After the end of every choice.
    AllEnded(&'a [Reply]),
    Failed(&'a ApiError),
}

impl Moment<'_> {
    pub fn progress(self) -> Option<Progress> {
        if let Self::Progress(progress) = self { Some(progress) } else { None }
    }
}

pub struct Reply {
    /// All of a request's have one id.
    pub id: String,
    pub choice: usize,
    pub created: i64,
    pub model: Arc<Model>,
    pub parts: Vec<Part>,
    pub scores: Vec<Score>,
    pub usage: Usage,
    pub reasoning_tokens: usize,
    pub end: Option<End>,
}

pub struct Part {
    pub id: String,
    pub kind: Kind,
    pub text: String,
    pub status: Status,
}

#[derive(PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    /// A call of this tool. The part's text is its arguments.
    Call(String),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Growing,
    Whole,
    Cut,
}

impl Reply {
    pub fn for_choices(count: usize, model: &Arc<Model>) -> Vec<Self> {
        let id = random_id();
        let created = jiff::Timestamp::now().as_second();
        let reply = |choice| Self {
            id: id.clone(),
            choice,
            created,
            model: model.clone(),
            parts: Vec::new(),
            scores: Vec::new(),
            usage: Usage::default(),
            reasoning_tokens: 0,
            end: None,
        };
        (0..count).map(reply).collect()
    }

    /// Adds an update, and tells `watch` of each change as it is made.
    pub fn apply(&mut self, update: Update, watch: &mut impl FnMut(Moment, &Self)) {
        self.usage = update.usage;
        self.reasoning_tokens = update.reasoning_tokens;
        self.scores.extend(update.scores);
        if let Some(progress) = update.progress {
            watch(Moment::Progress(progress), self);
        }
        for event in update.events {
            match event {
                Event::Reasoning(text) => self.grow(Some(Kind::Reasoning), &text, watch),
                Event::Text(text) => self.grow(Some(Kind::Text), &text, watch),
                Event::Arguments(text) => self.grow(None, &text, watch),
                Event::Call(name) => self.start_part(Kind::Call(name), watch),
                Event::CallEnd => self.end_part(|_| true, watch),
            }
        }
        let Some(end) = update.end else { return };
        self.end_part(|part| !part.is_call() && !end.is_cut(), watch);
        let mut calls = self.parts.iter().filter(|part| part.is_call()).peekable();
        let has_calls = calls.peek().is_some() && calls.all(|call| call.status == Status::Whole);
        let end = if has_calls && !end.is_cut() { End::Calls } else { end };
        self.end = Some(end);
        watch(Moment::End, self);
    }

    pub fn text(&self, kind: &Kind) -> String {
        self.parts.iter().filter(|part| part.kind == *kind).map(|part| part.text.as_str()).collect()
    }

    pub fn timings(&self) -> Value {
        timings(self.usage)
    }

    fn grow(&mut self, kind: Option<Kind>, text: &str, watch: &mut impl FnMut(Moment, &Self)) {
        if let Some(kind) = kind.filter(|kind| self.parts.last().is_none_or(|last| last.kind != *kind)) {
            self.start_part(kind, watch);
        }
        let Some(last) = self.parts.len().checked_sub(1) else { return };
        self.parts[last].text.push_str(text);
        watch(Moment::Delta(last, &self.parts[last], text), self);
    }

    fn start_part(&mut self, kind: Kind, watch: &mut impl FnMut(Moment, &Self)) {
        self.end_part(|part| !part.is_call(), watch);
        let index = self.parts.len();
        self.parts.push(Part { id: random_id(), kind, text: String::new(), status: Status::Growing });
        watch(Moment::PartStart(index, &self.parts[index]), self);
    }

    fn end_part(&mut self, is_whole: impl Fn(&Part) -> bool, watch: &mut impl FnMut(Moment, &Self)) {
        let Some(last) = self.parts.last_mut().filter(|last| last.status == Status::Growing) else { return };
        last.status = if is_whole(last) { Status::Whole } else { Status::Cut };
        let index = self.parts.len() - 1;
        watch(Moment::PartEnd(index, &self.parts[index]), self);
    }
}

impl Part {
    pub fn is_call(&self) -> bool {
        matches!(self.kind, Kind::Call(_))
    }
}

/// llama.cpp's `timings` object.
pub fn timings(usage: Usage) -> Value {
    let per_second = |tokens: usize, ms: f64| if ms > 0.0 { tokens as f64 * 1e3 / ms } else { 0.0 };
    let computed_tokens = usage.prompt_tokens - usage.cached_tokens;
    json!({
        "cache_n": usage.cached_tokens,
        "prompt_n": computed_tokens,
        "prompt_ms": usage.prompt_ms,
        "prompt_per_second": per_second(computed_tokens, usage.prompt_ms),
        "predicted_n": usage.generated_tokens,
        "predicted_ms": usage.generation_ms,
        // The first token comes with the prompt, before this clock starts.
        "predicted_per_second": per_second(usage.generated_tokens.saturating_sub(1), usage.generation_ms),
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_tokens,
    })
}

fn random_id() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(24).collect()
}

/// Server-sent events, or lines of JSON.
#[derive(Default)]
pub struct Frames(pub String);

impl Frames {
    pub fn data(&mut self, data: impl std::fmt::Display) {
        let _ = write!(self.0, "data: {data}\n\n");
    }

    /// An event that has its name as its `type` too.
    pub fn named(&mut self, name: &str, fields: Value) {
        let _ = writeln!(self.0, "event: {name}");
        self.data(merged(json!({ "type": name }), fields));
    }

    pub fn line(&mut self, json: &Value) {
        let _ = writeln!(self.0, "{json}");
    }

    pub fn comment(&mut self) {
        self.0.push_str(": keep-alive\n\n");
    }
}

/// An object with the members of two.
pub fn merged(mut first: Value, second: Value) -> Value {
    if let (Some(members), Value::Object(more)) = (first.as_object_mut(), second) {
        members.extend(more);
    }
    first
}

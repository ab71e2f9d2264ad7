//! Sorts an answer into reasoning, text and tool calls.
//!
//! It works a character at a time, so its events cannot depend on how the answer was cut into tokens. Markup is held
//! back until it is known to be markup; what only looked like it is released as text.

use std::mem::take;
use std::sync::Arc;

use super::cues::{Cue, Situation, cues};
use super::json_call::{BracketedCall, JsonCall};
use super::tagged_call::TaggedCall;
use super::{Arguments, Event, Events, Step};
use crate::chat::Tool;
use crate::chat::framing::Framing;
use crate::chat::pattern::{Match, Pattern, longest};
use crate::chat::syntax::{Body, Syntax};

/// Where the prompt leaves the model.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::chat) enum Opening {
    #[default]
    Answer,
    Reasoning,
    /// The model may open its reasoning itself.
    Either,
}

/// What to look for in an answer. The default is nothing.
#[derive(Clone, Default)]
pub(in crate::chat) struct Rules {
    pub opening: Opening,
    pub framing: Arc<Framing>,
    /// `None` if there are no tools.
    pub syntax: Option<Arc<Syntax>>,
    pub tools: Arc<[Tool]>,
    /// A grammar holds the answer, so a call that seems to start inside the reasoning is only talked about.
    pub constrained: bool,
    /// The text is JSON, so a call can only come in its place.
    pub json_text: bool,
    /// Spaces before the first word are no part of the answer.
    pub trim_start: bool,
}

enum State {
    Prose,
    Object(JsonCall),
    /// After an object, where its list may go on.
    Listing,
    Bracketed(BracketedCall),
    Tagged(TaggedCall),
}

pub(super) struct Parser {
    rules: Rules,
    state: State,
    situation: Situation,
    cues: Vec<(Pattern, Cue)>,
    /// It may be the start of markup.
    unread: String,
    /// Spaces next to markup are markup.
    trim_start: bool,
    spaces: String,
    /// An object's text until it has named a tool.
    unnamed: String,
}

impl Parser {
    pub fn new(rules: Rules) -> Self {
        let is_reasoning = rules.opening == Opening::Reasoning;
        let may_reason = rules.opening == Opening::Either;
        let situation = Situation { is_reasoning, may_reason, has_words: false, has_called: false };
        Self {
            state: State::Prose,
            situation,
            cues: cues(&rules, situation),
            unread: String::new(),
            trim_start: is_reasoning || rules.trim_start,
            spaces: String::new(),
            unnamed: String::new(),
            rules,
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.situation.is_reasoning && matches!(self.state, State::Prose)
    }

    pub fn push(&mut self, character: char, out: &mut Events) {
        self.unread.push(character);
        self.read(false, out);
    }

    /// Ends the answer. If it was `cut` short, what may be the start of markup is dropped, and a call stays open.
    pub fn finish(&mut self, cut: bool, out: &mut Events) {
        let is_lone_mark = self.unread.len() == 1 && matches!(self.state, State::Prose) && !self.rules.constrained;
        if cut && !is_lone_mark {
            self.unread.clear();
        }
        self.read(true, out);
        match &mut self.state {
            State::Object(call) if !call.is_named() => {
                if !cut || (call.is_untagged() && !self.rules.constrained) {
                    self.release(out);
                    self.finish(cut, out);
                }
            }
            State::Object(call) if !cut => call.finish(out),
            State::Bracketed(call) if !cut => call.finish(out),
            State::Tagged(call) if !cut => call.finish(out),
            State::Prose if !self.situation.is_reasoning && (self.situation.has_words || !self.trim_start) => {
                out.push(Event::Text(take(&mut self.spaces)));
            }
            State::Prose | State::Object(_) | State::Listing | State::Bracketed(_) | State::Tagged(_) => {}
        }
    }

    fn read(&mut self, is_over: bool, out: &mut Events) {
        while let Some(character) = self.unread.chars().next() {
            let step = match &mut self.state {
                State::Prose => self.prose(is_over, out),
                State::Object(call) => call.push(character, &self.rules.tools, out),
                State::Listing => self.listing(character),
                State::Bracketed(call) => call.push(character, out),
                State::Tagged(call) => call.read(&self.unread, is_over, out),
            };
            let (Step::Took(length) | Step::Ended(length)) = step else { return };
            let taken: String = self.unread.drain(..length).collect();
            match (&self.state, step) {
                (State::Object(call), Step::Took(_)) if !call.is_named() => self.unnamed += &taken,
                (State::Object(call), _) if !call.is_named() => self.release(out),
                (State::Object(_), Step::Ended(_)) => self.end_call(State::Listing),
                (_, Step::Ended(_)) => self.end_call(State::Prose),
                _ => {}
            }
        }
    }

    fn prose(&mut self, is_over: bool, out: &mut Events) -> Step {
        let (place, found) = longest(self.cues.iter().map(|(pattern, _)| pattern), &self.unread, is_over);
        let (length, name) = match found {
            Match::Undecided => return Step::Waits,
            Match::Whole { length, name } => (length, name),
            Match::No => {
                let character = self.unread[..self.unread.ceil_char_boundary(1)].to_string();
                self.say(&character, out);
                return Step::Took(character.len());
            }
        };
        match self.cues[place].1.clone() {
            Cue::Reasoning => self.begin(true),
            Cue::Text => self.begin(false),
            Cue::Nothing => {}
            Cue::Call { body, lookahead } => {
                self.unread.drain(..length - lookahead);
                match body {
                    Some(body) => self.open_call(&name, body, out),
                    None => self.open_object(length == lookahead),
                }
                return Step::Took(0);
            }
        }
        Step::Took(length)
    }

    fn listing(&mut self, character: char) -> Step {
        if matches!(character, ',' | ';' | '}') || character.is_whitespace() {
            return Step::Took(character.len_utf8());
        }
        if character == '{' {
            self.open_object(false);
        } else {
            self.state = State::Prose;
        }
        Step::Took(usize::from(character == ']'))
    }

    fn open_call(&mut self, name: &str, body: Body, out: &mut Events) {
        let call = Arguments::start(name, &self.rules.tools, out);
        self.state = match body {
            Body::Json { .. } => State::Bracketed(BracketedCall::new(call, None)),
            Body::Literal(notation) => State::Bracketed(BracketedCall::new(call, Some(notation))),
            Body::Tagged(tagged) => State::Tagged(TaggedCall::new(tagged, call)),
        };
    }

    fn open_object(&mut self, is_untagged: bool) {
        self.unnamed.clear();
        self.state = State::Object(JsonCall::new(is_untagged));
    }

    fn end_call(&mut self, next: State) {
        self.situation.has_called = true;
        self.begin(false);
        self.state = next;
    }

    /// An object turned out to be no call. Its text is kept, and any tags around it are still markup.
    fn release(&mut self, out: &mut Events) {
        if matches!(&self.state, State::Object(call) if !call.is_untagged()) {
            self.situation.has_called = true;
            self.cues = cues(&self.rules, self.situation);
        }
        self.state = State::Prose;
        let text = take(&mut self.unnamed);
        // The rest is not searched for calls again, which would take quadratic time.
        let tail = text.rfind('<').unwrap_or(text.len());
        self.say(&text[..tail], out);
        self.unread.insert_str(0, &text[tail..]);
    }

    /// Starts a stretch of reasoning or text, after markup.
    fn begin(&mut self, is_reasoning: bool) {
        self.situation = Situation { is_reasoning, may_reason: false, has_words: false, ..self.situation };
        self.cues = cues(&self.rules, self.situation);
        self.trim_start = true;
        self.spaces.clear();
    }

    fn say(&mut self, text: &str, out: &mut Events) {
        let words = text.trim_end();
        if !words.is_empty() {
            let mut said = take(&mut self.spaces) + words;
            if !self.situation.has_words {
                if self.trim_start {
                    said = said.trim_start().into();
                }
                self.situation.has_words = true;
                self.cues = cues(&self.rules, self.situation);
            }
            out.push(if self.situation.is_reasoning { Event::Reasoning(said) } else { Event::Text(said) });
        }
        self.spaces.push_str(&text[words.len()..]);
        if self.cues.is_empty() && (self.situation.has_words || !self.trim_start) {
            out.push(Event::Text(take(&mut self.spaces)));
        }
    }
}

//! Sorts an answer into reasoning, text and tool calls.
//!
//! It works a character at a time, so its events cannot depend on how the answer was cut into tokens. Markup is held
//! back until it is known to be markup; what only looked like it is released as text.

use std::mem::take;
use std::sync::Arc;

use super::json_call::JsonCall;
use super::{CallMarkup, CallReader, Event, Events, Progress, Scanner, Untagged};
use crate::chat::Tool;
use crate::chat::reasoning::ReasoningMarkers;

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
    pub reasoning: ReasoningMarkers,
    /// `None` if there are no tools.
    pub markup: Option<CallMarkup>,
    pub tools: Arc<[Tool]>,
    /// A grammar holds the answer, so a call that seems to start inside the reasoning is only talked about.
    pub constrained: bool,
    /// The text is JSON, so a call can only come in its place.
    pub json_text: bool,
    /// Spaces before the first word are no part of the answer.
    pub trim_start: bool,
}

enum State {
    /// Reasoning may yet be opened.
    Start,
    Prose,
    /// After a call's opener. The text is the start of a tag.
    Opened(String),
    Json(Box<dyn CallReader>),
    /// In a call that is not JSON.
    Tagged(Box<dyn CallReader>),
    /// After a JSON call, where its list may go on.
    Listing,
}

pub(super) struct Parser {
    rules: Rules,
    state: State,
    scanner: Scanner,
    markers: Vec<&'static str>,
    reasoning: bool,
    /// Whether the present stretch of reasoning or text has a word yet. Spaces next to markup are markup.
    has_words: bool,
    trim_start: bool,
    spaces: String,
    /// The opener and the body of a call that has no name yet.
    opener: &'static str,
    unnamed: String,
    called: bool,
}

impl Parser {
    pub fn new(rules: Rules) -> Self {
        let reasoning = rules.opening == Opening::Reasoning;
        let mut parser = Self {
            state: if rules.opening == Opening::Either { State::Start } else { State::Prose },
            scanner: Scanner::default(),
            markers: Vec::new(),
            reasoning,
            has_words: false,
            trim_start: reasoning || rules.trim_start,
            spaces: String::new(),
            opener: "",
            unnamed: String::new(),
            called: false,
            rules,
        };
        parser.choose_markers();
        parser
    }

    pub fn is_reasoning(&self) -> bool {
        self.reasoning && matches!(self.state, State::Prose)
    }

    pub fn push(&mut self, character: char, out: &mut Events) {
        match &mut self.state {
            State::Start => self.start(character, out),
            State::Prose => self.prose(character, out),
            State::Opened(tag) => {
                self.unnamed.push(character);
                let body_tag = self.rules.markup.map_or("", |markup| markup.body_tag);
                match character {
                    '{' if tag.is_empty() => self.state = State::Json(Box::new(JsonCall::new(self.opener.is_empty()))),
                    _ if tag.is_empty() && (character == '[' || character.is_whitespace()) => {}
                    _ if !self.opener.is_empty() && body_tag[tag.len()..].starts_with(character) => {
                        tag.push(character);
                        if tag == body_tag {
                            self.state = State::Tagged((self.markup().body_reader)());
                        }
                    }
                    _ => self.release(true, out),
                }
            }
            State::Json(call) | State::Tagged(call) => {
                let progress = call.push(character, &self.rules.tools, out);
                let named = call.is_named();
                self.advance(character, progress, named, out);
            }
            State::Listing => match character {
                '{' => self.open_object(false),
                ']' => self.state = State::Prose,
                _ if matches!(character, ',' | ';' | '}') || character.is_whitespace() => {}
                _ => {
                    self.state = State::Prose;
                    self.prose(character, out);
                }
            },
        }
    }

    /// Ends the answer. If it was `cut` short, what may be the start of markup is dropped, and a call stays open.
    pub fn finish(&mut self, cut: bool, out: &mut Events) {
        let untagged = self.opener.is_empty() && !self.rules.constrained;
        match &mut self.state {
            State::Json(call) | State::Tagged(call) if call.is_named() && !cut => call.finish(out),
            State::Json(_) | State::Tagged(_) | State::Opened(_) if !cut || (untagged && !self.unnamed.is_empty()) => {
                self.release(matches!(self.state, State::Opened(_)), out);
                self.finish(cut, out);
            }
            State::Start | State::Prose => {
                let held = self.scanner.take() + &take(&mut self.unnamed);
                if !cut || (held.len() == 1 && !self.rules.constrained) {
                    self.say(&held, out);
                }
                if !self.reasoning && (self.has_words || !self.trim_start) {
                    out.push(Event::Text(take(&mut self.spaces)));
                }
            }
            State::Json(_) | State::Tagged(_) | State::Opened(_) | State::Listing => {}
        }
    }

    fn start(&mut self, character: char, out: &mut Events) {
        if self.unnamed.is_empty() && character.is_whitespace() {
            return self.spaces.push(character);
        }
        self.unnamed.push(character);
        if self.unnamed == self.rules.reasoning.start {
            self.unnamed.clear();
            self.begin(true);
        } else if !self.rules.reasoning.start.starts_with(&self.unnamed) {
            self.release(false, out);
        }
    }

    fn prose(&mut self, character: char, out: &mut Events) {
        if !self.has_words && !self.reasoning && self.scanner.is_empty() {
            let untagged = self.rules.markup.map_or(Untagged::Never, |markup| markup.untagged);
            let is_tolerated = untagged == Untagged::Tolerated && !self.rules.constrained;
            if character == '{' && (is_tolerated || untagged == Untagged::Usual) {
                return self.open_object(true);
            }
            if character == '[' && is_tolerated {
                self.opener = "";
                self.unnamed = "[".into();
                self.state = State::Opened(String::new());
                return;
            }
        }
        let (text, marker) = self.scanner.push(character, &self.markers);
        let marker = marker.copied();
        self.say(&text, out);
        let Some(marker) = marker else { return };
        if marker == self.rules.reasoning.end {
            if self.reasoning {
                self.begin(false);
            }
        } else if marker == self.markup().body_tag {
            self.opener = marker;
            self.state = State::Tagged((self.markup().body_reader)());
        } else if self.markup().openers.contains(&marker) {
            self.opener = marker;
            self.state = State::Opened(String::new());
        }
    }

    fn markup(&self) -> CallMarkup {
        self.rules.markup.expect("calls are looked for only if there are tools")
    }

    fn open_object(&mut self, untagged: bool) {
        self.opener = "";
        self.unnamed = "{".into();
        self.state = State::Json(Box::new(JsonCall::new(untagged)));
    }

    fn advance(&mut self, character: char, progress: Progress, named: bool, out: &mut Events) {
        if !named {
            self.unnamed.push(character);
            if progress == Progress::Broken {
                // The opener of a JSON call that went wrong is still markup. A body's tag alone may be prose.
                self.release(self.opener == self.markup().body_tag, out);
            }
            return;
        }
        self.unnamed.clear();
        if progress != Progress::More {
            let was_json = matches!(self.state, State::Json(_));
            self.called = true;
            self.begin(false);
            if was_json {
                self.state = State::Listing;
            }
            if progress == Progress::Broken {
                self.push(character, out);
            }
        }
    }

    /// What looked like the start of a call is not one.
    fn release(&mut self, with_opener: bool, out: &mut Events) {
        let was_object = self.opener.is_empty() && matches!(self.state, State::Json(_));
        let opener = take(&mut self.opener);
        let mut text = take(&mut self.unnamed);
        self.state = State::Prose;
        if was_object {
            self.say(&text.drain(..1).collect::<String>(), out);
        } else if with_opener && !self.markup().hidden.contains(&opener) && !text.starts_with('[') {
            self.say(opener, out);
        } else if !opener.is_empty() {
            self.called = true;
            self.choose_markers();
        }
        // The body of a broken call is not searched for calls again, which would take quadratic time.
        let tail = text.rfind('<').unwrap_or(text.len() - usize::from(text == "{"));
        self.say(&text[..tail], out);
        for character in text[tail..].chars() {
            self.push(character, out);
        }
    }

    /// Starts a stretch of reasoning or text, after markup.
    fn begin(&mut self, reasoning: bool) {
        self.state = State::Prose;
        self.reasoning = reasoning;
        self.has_words = false;
        self.trim_start = true;
        self.opener = "";
        self.spaces.clear();
        self.choose_markers();
    }

    fn choose_markers(&mut self) {
        let rules = &self.rules;
        let may_call = if self.reasoning { !rules.constrained } else { !(rules.json_text && self.has_words) };
        self.markers.clear();
        if let Some(markup) = rules.markup {
            if may_call {
                self.markers.extend(markup.openers);
            }
            if self.called {
                self.markers.extend(markup.closers);
            }
        }
        if self.reasoning || (self.called && rules.opening != Opening::Answer) {
            self.markers.push(rules.reasoning.end);
        }
    }

    fn say(&mut self, text: &str, out: &mut Events) {
        let words = text.trim_end();
        if !words.is_empty() {
            let mut said = take(&mut self.spaces) + words;
            if !self.has_words {
                if self.trim_start {
                    said = said.trim_start().into();
                }
                self.has_words = true;
                self.choose_markers();
            }
            out.push(if self.reasoning { Event::Reasoning(said) } else { Event::Text(said) });
        }
        self.spaces.push_str(&text[words.len()..]);
        if self.markers.is_empty() && (self.has_words || !self.trim_start) {
            out.push(Event::Text(take(&mut self.spaces)));
        }
    }
}

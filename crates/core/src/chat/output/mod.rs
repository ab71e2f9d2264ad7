//! From generated tokens to the events that every API reports.

mod arguments;
mod json_call;
mod markup;
mod object;
mod parser;
mod scanner;
#[cfg(test)]
mod tests;

pub(super) use arguments::Arguments;
pub(super) use markup::{CallMarkup, CallReader, Progress, Untagged};
pub(super) use parser::{Opening, Rules};
pub(super) use scanner::Scanner;

use self::parser::Parser;
use super::Tokenizer;
use super::syntax::hidden_openers;
use crate::protocol::engine::Token;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Reasoning(String),
    Text(String),
    /// A call of the tool with this name starts.
    Call(String),
    /// More of the call's JSON, or of its bare text for a tool that takes that.
    Arguments(String),
    /// The call is whole. One that the model or the token limit broke off never gets this.
    CallEnd,
}

/// Why an answer is over before the model has ended it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Halt {
    StopString(String),
    /// The model started a second call where only one is allowed.
    SecondCall,
}

/// How many calls the client takes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Calls {
    None,
    One,
    #[default]
    Many,
}

/// Events with neighbours of one kind joined, and no empty ones.
#[derive(Default)]
pub(super) struct Events(Vec<Event>);

impl Events {
    fn push(&mut self, event: Event) {
        match (self.0.last_mut(), event) {
            (_, Event::Reasoning(text) | Event::Text(text) | Event::Arguments(text)) if text.is_empty() => {}
            (Some(Event::Reasoning(last)), Event::Reasoning(text))
            | (Some(Event::Text(last)), Event::Text(text))
            | (Some(Event::Arguments(last)), Event::Arguments(text)) => last.push_str(&text),
            (_, event) => self.0.push(event),
        }
    }

    fn arguments(&mut self, text: &str) {
        self.push(Event::Arguments(text.into()));
    }
}

/// Reads one answer.
pub struct OutputParser {
    /// Holds the start of a character whose other bytes are in the next token.
    utf8: encoding_rs::Decoder,
    parser: Parser,
    /// Tokens that are left out of the text.
    dropped: Vec<&'static str>,
    calls: Calls,
    called: bool,
    stop_strings: Vec<String>,
    stop_scanner: Scanner,
    halt: Option<Halt>,
}

impl OutputParser {
    pub(super) fn new(rules: Rules, calls: Calls) -> Self {
        Self {
            utf8: encoding_rs::UTF_8.new_decoder_without_bom_handling(),
            dropped: if rules.markup.is_some() { Vec::new() } else { hidden_openers() },
            parser: Parser::new(rules),
            calls,
            called: false,
            stop_strings: Vec::new(),
            stop_scanner: Scanner::default(),
            halt: None,
        }
    }

    /// Stop strings apply to the answer's text, not to its reasoning or calls.
    pub fn stop_at(&mut self, strings: &[String]) {
        self.stop_strings = strings.iter().filter(|string| !string.is_empty()).cloned().collect();
    }

    pub fn push(&mut self, token: Token, tokenizer: &Tokenizer) -> Vec<Event> {
        let bytes = tokenizer.token_bytes(token);
        let is_dropped = self.dropped.iter().any(|marker| marker.as_bytes() == bytes);
        self.push_bytes(if is_dropped { &[] } else { bytes })
    }

    /// Releases what was held back. `cut` says that the token limit ended the answer.
    pub fn finish(&mut self, cut: bool) -> Vec<Event> {
        let mut parsed = Events::default();
        self.parser.finish(cut, &mut parsed);
        let mut events = self.limit(parsed);
        events.push(Event::Text(self.stop_scanner.take()));
        events.0
    }

    pub fn halt(&self) -> Option<&Halt> {
        self.halt.as_ref()
    }

    pub fn is_reasoning(&self) -> bool {
        self.parser.is_reasoning()
    }

    fn push_bytes(&mut self, bytes: &[u8]) -> Vec<Event> {
        let mut text = String::with_capacity(self.utf8.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        let _all_fits = self.utf8.decode_to_string(bytes, &mut text, false);
        let mut parsed = Events::default();
        for character in text.chars() {
            self.parser.push(character, &mut parsed);
        }
        self.limit(parsed).0
    }

    /// Applies the stop strings and the limit on calls.
    fn limit(&mut self, parsed: Events) -> Events {
        let mut events = Events::default();
        for event in parsed.0 {
            match event {
                _ if self.halt.is_some() => break,
                Event::Text(text) if !self.stop_strings.is_empty() => {
                    for character in text.chars() {
                        let (text, stop) = self.stop_scanner.push(character, &self.stop_strings);
                        events.push(Event::Text(text));
                        if let Some(stop) = stop {
                            self.halt = Some(Halt::StopString(stop.clone()));
                            break;
                        }
                    }
                }
                Event::Call(_) | Event::Arguments(_) | Event::CallEnd if self.calls == Calls::None => {}
                Event::Call(_) if self.called && self.calls == Calls::One => self.halt = Some(Halt::SecondCall),
                Event::Call(_) => {
                    self.called = true;
                    events.push(Event::Text(self.stop_scanner.take()));
                    events.push(event);
                }
                event => events.push(event),
            }
        }
        events
    }
}

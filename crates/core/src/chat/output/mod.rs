//! From generated tokens to the events that every API reports.

mod arguments;
mod cues;
mod json_call;
mod object;
mod parser;
mod scanner;
mod tagged_call;
#[cfg(test)]
mod tests;

pub(super) use parser::{Opening, Rules};

use self::arguments::Arguments;
use self::parser::Parser;
use self::scanner::Scanner;
use super::{Call, Tokenizer, Turn};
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
    /// A line is indented less than it must be.
    Dedent,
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

/// What a reader did with the text before it.
#[derive(Clone, Copy)]
enum Step {
    /// More text will tell.
    Waits,
    Took(usize),
    /// The call is over after this many bytes, whether it is whole or not.
    Ended(usize),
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
    /// The control tokens that count as their spelling. Any other adds nothing.
    markers: Vec<Token>,
    calls: Calls,
    called: bool,
    stop_strings: Vec<String>,
    stop_scanner: Scanner,
    min_indent: usize,
    /// The spaces of the last line, while it has nothing else.
    indent: Option<String>,
    halt: Option<Halt>,
}

impl OutputParser {
    pub(super) fn new(rules: Rules, calls: Calls, markers: Vec<Token>) -> Self {
        Self {
            utf8: encoding_rs::UTF_8.new_decoder_without_bom_handling(),
            markers,
            parser: Parser::new(rules),
            calls,
            called: false,
            stop_strings: Vec::new(),
            stop_scanner: Scanner::default(),
            min_indent: 0,
            indent: None,
            halt: None,
        }
    }

    /// Stop strings apply to the answer's text, not to its reasoning or calls.
    pub fn stop_at(&mut self, strings: &[String]) {
        self.stop_strings = strings.iter().filter(|string| !string.is_empty()).cloned().collect();
    }

    /// Ends the text before a line that starts with fewer spaces or tabs than this.
    pub fn stop_at_dedent(&mut self, min_indent: usize) {
        self.min_indent = min_indent;
    }

    pub fn push(&mut self, token: Token, tokenizer: &Tokenizer) -> Vec<Event> {
        let is_marker = self.markers.contains(&token);
        self.push_bytes(if is_marker { tokenizer.bytes(token) } else { tokenizer.token_bytes(token) })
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
        let mut is_dedented = false;
        for character in text.chars() {
            match self.indent.take() {
                Some(indent) if matches!(character, ' ' | '\t') => {
                    self.indent = Some(format!("{indent}{character}"));
                    continue;
                }
                Some(indent) if indent.len() < self.min_indent && !character.is_whitespace() => {
                    is_dedented = true;
                    break;
                }
                held => held.unwrap_or_default().chars().for_each(|space| self.parser.push(space, &mut parsed)),
            }
            self.parser.push(character, &mut parsed);
            self.indent = (character == '\n' && self.min_indent > 0).then(String::new);
        }
        let events = self.limit(parsed).0;
        self.halt = self.halt.take().or(is_dedented.then_some(Halt::Dedent));
        events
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

/// A whole answer as a turn, with only its whole calls.
pub(super) fn read_turn(rules: Rules, answer: &str) -> Turn {
    let mut parser = OutputParser::new(rules, Calls::Many, Vec::new());
    let mut turn = Turn::default();
    let mut name = String::new();
    let mut arguments = String::new();
    for event in [parser.push_bytes(answer.as_bytes()), parser.finish(false)].concat() {
        match event {
            Event::Reasoning(text) => turn.reasoning += &text,
            Event::Text(text) => turn.text += &text,
            Event::Call(called) => (name, arguments) = (called, String::new()),
            Event::Arguments(text) => arguments += &text,
            Event::CallEnd => {
                let arguments = Call::parse_arguments(&arguments);
                turn.calls.push(Call { id: String::new(), name: name.clone(), arguments });
            }
        }
    }
    turn
}

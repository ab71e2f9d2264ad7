//! Reads a call in Qwen's XML syntax, starting after its `<function=`.

use super::Events;
use super::arguments::Arguments;
use super::parser::Progress;
use super::scanner::Scanner;
use crate::chat::Tool;
use crate::chat::syntax::{END_CALL, END_FUNCTION, END_PARAMETER, PARAMETER};

/// What may follow a parameter.
const NEXT: [&str; 3] = [PARAMETER, END_FUNCTION, END_CALL];
/// The line break before a closing tag is no part of the value. The last is for a model that forgot the tag.
const VALUE_ENDS: [&str; 3] = ["\n</parameter>", END_PARAMETER, "\n</function>\n</tool_call>"];

pub(super) enum XmlCall {
    Name(String),
    Named(Arguments, State),
}

pub(super) enum State {
    /// Before a tag, or in its start.
    Between(String),
    Key(String),
    /// The line break after the opening tag is no part of the value either.
    ValueStart,
    Value(Scanner),
    /// After a closing tag, which is part of the value unless the next tag follows.
    Closing {
        held: String,
        tag: String,
    },
}

impl XmlCall {
    pub fn is_named(&self) -> bool {
        matches!(self, Self::Named(..))
    }

    pub fn push(&mut self, character: char, tools: &[Tool], out: &mut Events) -> Progress {
        match self {
            Self::Named(call, state) => return state.push(character, call, out),
            Self::Name(name) if character == '>' && !name.is_empty() => {
                *self = Self::Named(Arguments::start(name.trim(), tools, out), State::Between(String::new()));
            }
            Self::Name(_) if matches!(character, '<' | '>' | '\n') => return Progress::Broken,
            Self::Name(name) => name.push(character),
        }
        Progress::More
    }

    /// The model stopped. A call that lacks only its closing tags is whole.
    pub fn finish(&mut self, out: &mut Events) {
        if let Self::Named(call, State::Between(_) | State::Closing { .. }) = self {
            call.end_text(out);
            call.close(out);
        }
    }
}

impl State {
    fn push(&mut self, character: char, call: &mut Arguments, out: &mut Events) -> Progress {
        match self {
            Self::Between(tag) if tag.is_empty() && character.is_whitespace() => {}
            Self::Closing { held, tag } if tag.is_empty() && character.is_whitespace() => held.push(character),
            Self::Between(tag) | Self::Closing { tag, .. } if could_be_next(tag, character) => {
                tag.push(character);
                if NEXT.contains(&tag.as_str()) {
                    call.end_text(out);
                    if tag != PARAMETER {
                        call.close(out);
                        return Progress::Done;
                    }
                    *self = Self::Key(String::new());
                }
            }
            Self::Between(_) => return Progress::Broken,
            Self::Closing { held, tag } => {
                // A line break at the end may belong to the real closing tag.
                let text = held.strip_suffix('\n').unwrap_or(held);
                call.text(text, out);
                let again = format!("{}{tag}{character}", &held[text.len()..]);
                *self = Self::Value(Scanner::default());
                again.chars().for_each(|character| _ = self.push(character, call, out));
            }
            Self::Key(key) if character == '>' => {
                call.start_text(key.trim(), false, out);
                *self = Self::ValueStart;
            }
            Self::Key(key) => key.push(character),
            Self::ValueStart => {
                *self = Self::Value(Scanner::default());
                if character != '\n' {
                    return self.push(character, call, out);
                }
            }
            Self::Value(scanner) => {
                let (text, end) = scanner.push(character, &VALUE_ENDS);
                call.text(&text, out);
                match end {
                    Some(end) if end.ends_with(END_PARAMETER) => {
                        *self = Self::Closing { held: end.to_string(), tag: String::new() }
                    }
                    Some(_) => {
                        call.end_text(out);
                        call.close(out);
                        return Progress::Done;
                    }
                    None => {}
                }
            }
        }
        Progress::More
    }
}

fn could_be_next(start: &str, character: char) -> bool {
    NEXT.iter().any(|tag| tag.strip_prefix(start).is_some_and(|rest| rest.starts_with(character)))
}

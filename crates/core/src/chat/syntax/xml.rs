//! `<tool_call><function=NAME><parameter=KEY>value</parameter></function></tool_call>`, a line each, as Qwen writes it.

use super::{Syntax, ToolSyntax};
use crate::chat::grammar::{CallGrammar, Opener, TaggedBody};
use crate::chat::jinja::dumps;
use crate::chat::output::{Arguments, CallMarkup, CallReader, Events, Progress, Scanner, Untagged};
use crate::chat::{Call, Tool};

pub const CALL: &str = "<tool_call>";
pub const END_CALL: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";

/// What may follow a parameter.
const NEXT: [&str; 3] = [PARAMETER, END_FUNCTION, END_CALL];
/// The line break before a closing tag is no part of the value. The last is for a model that forgot the tag.
const VALUE_ENDS: [&str; 3] = ["\n</parameter>", END_PARAMETER, "\n</function>\n</tool_call>"];

pub const XML: Syntax = &Xml;

#[derive(Debug)]
struct Xml;

impl ToolSyntax for Xml {
    fn detect(&self, template: &str) -> bool {
        template.contains(FUNCTION) && template.contains(PARAMETER)
    }

    fn write(&self, calls: &[Call]) -> String {
        Vec::from_iter(calls.iter().map(write_call)).join("\n")
    }

    fn grammar(&self) -> CallGrammar {
        CallGrammar {
            // Qwen may skip the outer tag.
            openers: &[
                Opener { marker: CALL, lead: "\n<function=", is_usual: true },
                Opener { marker: FUNCTION, lead: "", is_usual: false },
            ],
            untagged: false,
            between: Some("\n</tool_call>\n<tool_call>\n<function="),
            end: "\n</tool_call>",
            body: &TaggedBody { parameter: PARAMETER, end_parameter: END_PARAMETER, end_call: END_FUNCTION },
        }
    }

    /// Models stray into each other's syntaxes, so the others start from this too.
    fn parser(&self) -> CallMarkup {
        CallMarkup {
            openers: &[CALL, FUNCTION],
            hidden: &[],
            closers: &[END_CALL, END_FUNCTION],
            untagged: Untagged::Never,
            body_tag: FUNCTION,
            body_reader: || Box::new(XmlCall::Name(String::new())),
        }
    }

    fn call_token(&self) -> Option<&'static str> {
        Some(CALL)
    }
}

fn write_call(call: &Call) -> String {
    let mut text = format!("{CALL}\n{FUNCTION}{}>\n", call.name);
    for (key, value) in &call.arguments {
        let value = value.as_str().map_or_else(|| dumps(value), String::from);
        text += &format!("{PARAMETER}{key}>\n{value}\n{END_PARAMETER}\n");
    }
    format!("{text}{END_FUNCTION}\n{END_CALL}")
}

/// Reads a call, starting after its `<function=`.
enum XmlCall {
    Name(String),
    Named(Arguments, State),
}

enum State {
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

impl CallReader for XmlCall {
    fn is_named(&self) -> bool {
        matches!(self, Self::Named(..))
    }

    fn push(&mut self, character: char, tools: &[Tool], out: &mut Events) -> Progress {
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
    fn finish(&mut self, out: &mut Events) {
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
                for character in again.chars() {
                    self.push(character, call, out);
                }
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

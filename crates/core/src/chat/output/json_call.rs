//! Reads calls whose arguments are JSON, or can be rewritten as JSON.

use super::arguments::Arguments;
use super::object::{Object, Piece};
use super::{Events, Step};
use crate::chat::Tool;
use crate::chat::notation::{Notation, Translator};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    More,
    Done,
    /// The character does not belong to a call, which ends before it.
    Broken,
}

impl Progress {
    fn step(self, character: char) -> Step {
        match self {
            Self::More => Step::Took(character.len_utf8()),
            Self::Done => Step::Ended(character.len_utf8()),
            Self::Broken => Step::Ended(0),
        }
    }
}

/// The arguments of a call that is already named, starting after their opening bracket.
pub(super) struct BracketedCall {
    call: Arguments,
    translator: Option<Translator>,
    members: Object,
}

impl BracketedCall {
    pub fn new(call: Arguments, notation: Option<Notation>) -> Self {
        Self { call, translator: notation.map(Translator::for_arguments), members: Object::default() }
    }

    pub fn push(&mut self, character: char, out: &mut Events) -> Step {
        let json = self.translator.as_mut().map_or_else(|| character.into(), |translator| translator.push(character));
        for each in json.chars() {
            let progress = pass_on(&mut self.members, each, &mut self.call, out);
            if progress != Progress::More {
                self.finish(out);
                return progress.step(character);
            }
        }
        Progress::More.step(character)
    }

    /// A call that lacks only its closing bracket is whole.
    pub fn finish(&mut self, out: &mut Events) {
        if self.members.is_closed() || self.members.is_between_members() {
            self.call.close(out);
        }
    }
}

/// An object with a name and arguments, in either order, perhaps as the first of a list.
#[derive(Default)]
pub(super) struct JsonCall {
    /// With no tag before it, an object is a call only if it names a declared tool. It may be the answer itself.
    untagged: bool,
    is_open: bool,
    outer: Object,
    /// The arguments object, while it is being read.
    inner: Option<Object>,
    string: String,
    /// Arguments that could not be passed on as they came: they preceded the name, or were JSON inside a string.
    held: Option<String>,
    call: Option<Arguments>,
}

impl JsonCall {
    pub fn new(untagged: bool) -> Self {
        Self { untagged, ..Self::default() }
    }

    pub fn is_named(&self) -> bool {
        self.call.is_some()
    }

    pub fn is_untagged(&self) -> bool {
        self.untagged
    }

    pub fn push(&mut self, character: char, tools: &[Tool], out: &mut Events) -> Step {
        let progress = match character {
            _ if self.is_open => self.push_member(character, tools, out),
            '{' => {
                self.is_open = true;
                Progress::More
            }
            _ if character == '[' || character.is_whitespace() => Progress::More,
            _ => Progress::Broken,
        };
        progress.step(character)
    }

    fn push_member(&mut self, character: char, tools: &[Tool], out: &mut Events) -> Progress {
        if let (Some(inner), Some(call)) = (&mut self.inner, &mut self.call) {
            let progress = pass_on(inner, character, call, out);
            if progress == Progress::Done {
                self.inner = None;
                return Progress::More;
            }
            return progress;
        }
        let is_arguments = ARGUMENT_KEYS.contains(&self.outer.key.as_str());
        if character == '{' && self.is_named() && is_arguments && self.outer.awaits_value() {
            self.outer.skip_value();
            self.inner = Some(Object::default());
            return Progress::More;
        }
        match self.outer.push(character) {
            Piece::Nothing => {}
            Piece::Broken => return self.interrupt(out),
            Piece::StringStart | Piece::Value(_) if self.untagged && !self.may_be_call() => return Progress::Broken,
            Piece::StringStart => self.string.clear(),
            Piece::Text(text) => self.string += &text,
            Piece::StringEnd(text) if self.outer.key == "name" && !self.is_named() => {
                self.string += &text;
                if self.untagged && !tools.iter().any(|tool| tool.name == self.string) {
                    return Progress::Broken;
                }
                self.call = Some(Arguments::start(&self.string, tools, out));
            }
            Piece::StringEnd(text) if is_arguments => self.held = Some(std::mem::take(&mut self.string) + &text),
            Piece::Value(text) if is_arguments => self.held = Some(text),
            Piece::StringEnd(_) | Piece::Value(_) => {}
        }
        if !self.outer.is_closed() {
            Progress::More
        } else if self.close(out) {
            Progress::Done
        } else {
            Progress::Broken
        }
    }

    /// The model stopped. A call that lacks only its closing braces is whole.
    pub fn finish(&mut self, out: &mut Events) {
        if self.inner.as_ref().unwrap_or(&self.outer).is_between_members() {
            self.close(out);
        }
    }

    fn may_be_call(&self) -> bool {
        self.is_named() || ["name", "type", ARGUMENT_KEYS[0], ARGUMENT_KEYS[1]].contains(&self.outer.key.as_str())
    }

    /// Something other than JSON follows, such as the closing tag after a missing brace.
    fn interrupt(&mut self, out: &mut Events) -> Progress {
        self.finish(out);
        Progress::Broken
    }

    fn close(&mut self, out: &mut Events) -> bool {
        let Some(call) = &mut self.call else { return false };
        if let Some(members) = self.held.take().as_deref().and_then(|held| held.trim_start().strip_prefix('{')) {
            let mut inner = Object::default();
            let mut steps = members.chars().map(|character| pass_on(&mut inner, character, call, out));
            if steps.find(|&progress| progress != Progress::More) != Some(Progress::Done) {
                return true;
            }
        }
        call.close(out);
        true
    }
}

fn pass_on(arguments: &mut Object, character: char, call: &mut Arguments, out: &mut Events) -> Progress {
    match arguments.push(character) {
        Piece::Nothing => {}
        Piece::StringStart => call.start_text(&arguments.key, true, out),
        Piece::Text(text) => call.text(&text, out),
        Piece::StringEnd(text) => {
            call.text(&text, out);
            call.end_text(out);
        }
        Piece::Value(text) => call.json(&arguments.key, &text, out),
        Piece::Broken => return Progress::Broken,
    }
    if arguments.is_closed() { Progress::Done } else { Progress::More }
}

//! Reads a call that is a JSON object with a name and arguments, in either order, starting after its `{`.

use super::arguments::Arguments;
use super::object::{Object, Piece};
use super::{CallReader, Events, Progress};
use crate::chat::Tool;

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

#[derive(Default)]
pub(super) struct JsonCall {
    /// With no tag before it, an object is a call only if it names a declared tool. It may be the answer itself.
    untagged: bool,
    outer: Object,
    /// The arguments object, while it is being read.
    inner: Option<Object>,
    string: String,
    /// Arguments that could not be passed on as they came: they preceded the name, or were JSON inside a string.
    held: Option<String>,
    call: Option<Arguments>,
}

impl CallReader for JsonCall {
    fn is_named(&self) -> bool {
        self.call.is_some()
    }

    fn push(&mut self, character: char, tools: &[Tool], out: &mut Events) -> Progress {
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
    fn finish(&mut self, out: &mut Events) {
        if self.inner.as_ref().unwrap_or(&self.outer).is_between_members() {
            self.close(out);
        }
    }
}

impl JsonCall {
    pub fn new(untagged: bool) -> Self {
        Self { untagged, ..Self::default() }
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

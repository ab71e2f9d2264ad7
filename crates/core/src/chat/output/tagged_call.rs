//! Reads the parameters of a call that has them between tags.

use std::sync::Arc;

use super::{Arguments, Events, Step};
use crate::chat::pattern::{Match, longest};
use crate::chat::syntax::{Parameter, Tagged};

/// Between one tag and the next.
const MAX_GAP_BYTES: usize = 256;

pub(super) struct TaggedCall {
    syntax: Arc<Tagged>,
    call: Arguments,
    /// The parameter whose value is being read.
    open: Option<Parameter>,
    is_value_start: bool,
}

impl TaggedCall {
    pub fn new(syntax: Arc<Tagged>, call: Arguments) -> Self {
        Self { syntax, call, open: None, is_value_start: false }
    }

    pub fn read(&mut self, text: &str, is_over: bool, out: &mut Events) -> Step {
        let Some(parameter) = &self.open else { return self.read_tag(text, is_over, out) };
        if std::mem::take(&mut self.is_value_start) && parameter.start.text.ends_with('\n') && text.starts_with('\n') {
            return Step::Took(1);
        }
        match self.value_end(parameter, text, is_over) {
            Match::Undecided => Step::Waits,
            Match::Whole { length, .. } => {
                self.call.end_text(out);
                self.open = None;
                Step::Took(length)
            }
            Match::No => {
                let length = text.ceil_char_boundary(1);
                self.call.text(&text[..length], out);
                Step::Took(length)
            }
        }
    }

    /// The model stopped. A call that lacks only its closing tags is whole.
    pub fn finish(&mut self, out: &mut Events) {
        if self.open.is_none() {
            self.call.close(out);
        }
    }

    fn read_tag(&mut self, text: &str, is_over: bool, out: &mut Events) -> Step {
        let spaces = text.len() - text.trim_start().len();
        if spaces > 0 {
            return Step::Took(spaces);
        }
        match longest(self.syntax.next_tags(), text, is_over) {
            (_, Match::Undecided) => Step::Waits,
            (_, Match::No) if is_over => Step::Took(text.len()),
            (_, Match::No) => Step::Ended(0),
            (place, Match::Whole { length, name }) => {
                let Some(parameter) = self.syntax.parameters().nth(place) else {
                    self.call.close(out);
                    return Step::Ended(0);
                };
                self.call.start_text(name.trim(), *parameter != self.syntax.others, out);
                self.open = Some(parameter.clone());
                self.is_value_start = true;
                Step::Took(length)
            }
        }
    }

    /// A closing tag is part of the value unless the next tag follows.
    fn value_end(&self, parameter: &Parameter, text: &str, is_over: bool) -> Match {
        let is_on_own_line = parameter.end.text.starts_with('\n');
        match self.syntax.early_end() {
            Some(end) if text.starts_with(end) => return Match::Whole { length: 0, name: String::new() },
            Some(end) if end.starts_with(text) && !is_over => return Match::Undecided,
            _ => {}
        }
        let tag = if is_on_own_line { text.strip_prefix('\n').unwrap_or(text) } else { text };
        let length = match parameter.end.find(tag) {
            Match::Whole { length, .. } => text.len() - tag.len() + length,
            Match::Undecided if !is_over => return Match::Undecided,
            Match::Undecided | Match::No => return Match::No,
        };
        let rest = &text[length..];
        if rest.len() - rest.trim_start().len() > MAX_GAP_BYTES {
            return Match::No;
        }
        match longest(self.syntax.next_tags(), rest.trim_start(), false).1 {
            Match::No => Match::No,
            Match::Undecided if !is_over => Match::Undecided,
            Match::Undecided | Match::Whole { .. } => Match::Whole { length, name: String::new() },
        }
    }
}

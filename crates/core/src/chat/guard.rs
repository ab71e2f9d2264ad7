//! Keeps the spellings of special tokens in a message from becoming those tokens.
//!
//! A template renders everything into one string. So each such spelling is broken with a mark beforehand, and the
//! tokenizer removes the marks once it has found the template's own special tokens.

use std::borrow::Cow;

use aho_corasick::{AhoCorasick, BuildError};
use serde_json::{Map, Value};

use crate::store::vocab::{Kind, Vocab};

/// Unicode sets these aside for a program's own use. A mark that is in the text itself is followed by `KEEP`.
const MARK: char = '\u{FDD0}';
const KEEP: char = '\u{FDD1}';
/// Stands for an image. No guarded text holds it.
pub(super) const IMAGE: &str = "\u{FDD0}\u{FDD2}";

pub(super) struct Guard {
    control: AhoCorasick,
    markup: AhoCorasick,
}

impl Guard {
    pub fn new(vocab: &Vocab) -> Result<Self, BuildError> {
        let is_control = |token| vocab.kinds[token as usize] != Kind::Added || vocab.stop_tokens.contains(&token);
        // Other added tokens are ordinary words, such as runs of spaces.
        let is_tag = |spelling: &str| spelling.starts_with(['<', '[']) && spelling.ends_with(['>', ']']);
        let control = vocab.added().filter(|&(token, _)| is_control(token));
        let markup = vocab.added().filter(|&(token, spelling)| is_control(token) || is_tag(spelling));
        Ok(Self {
            control: AhoCorasick::new(control.map(|(_, spelling)| spelling))?,
            markup: AhoCorasick::new(markup.map(|(_, spelling)| spelling))?,
        })
    }

    /// For text from people and tools, which may spell no control token and no tag such as `</tool_response>`.
    pub fn user(&self, text: &str) -> String {
        mark(&self.markup, text)
    }

    /// For what the model said. Its tags stay, because templates look for `</think>` in past answers.
    pub fn model(&self, text: &str) -> String {
        mark(&self.control, text)
    }
}

pub(super) fn is_mark(character: char) -> bool {
    character == MARK || character == KEEP || IMAGE.ends_with(character)
}

fn mark(spellings: &AhoCorasick, text: &str) -> String {
    let text = text.replace(MARK, &String::from_iter([MARK, KEEP]));
    let found = spellings.find_overlapping_iter(&text);
    let mut breaks: Vec<_> = found.map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
    breaks.sort_unstable();
    let mut marked = String::with_capacity(text.len());
    let mut done = 0;
    for at in breaks {
        marked.push_str(&text[done..at]);
        marked.push(MARK);
        done = at;
    }
    marked + &text[done..]
}

pub(super) fn remove(text: &str) -> Cow<'_, str> {
    let Some((first, rest)) = text.split_once(MARK) else { return Cow::Borrowed(text) };
    let mut plain = String::from(first);
    for piece in rest.split(MARK) {
        plain.extend(piece.starts_with(KEEP).then_some(MARK));
        plain.push_str(piece.strip_prefix(KEEP).unwrap_or(piece));
    }
    Cow::Owned(plain)
}

/// With `guard` applied to every string and key.
pub(super) fn guarded(value: &Value, guard: &impl Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => guard(text).into(),
        Value::Array(items) => items.iter().map(|item| guarded(item, guard)).collect(),
        Value::Object(members) => guarded_members(members, guard).into(),
        plain => plain.clone(),
    }
}

pub(super) fn guarded_members(members: &Map<String, Value>, guard: &impl Fn(&str) -> String) -> Map<String, Value> {
    members.iter().map(|(key, value)| (guard(key), guarded(value, guard))).collect()
}

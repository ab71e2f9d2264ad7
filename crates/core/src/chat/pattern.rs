//! A stretch of markup as a template writes it, with holes for what differs from call to call.

use std::sync::LazyLock;

use regex::Regex;

/// The holes: a tool's name, a parameter's, and a word that says nothing new, such as a call's number.
pub const NAME: &str = "{name}";
pub const KEY: &str = "{key}";
pub const WORD: &str = "{word}";

/// Text is held back while it may be markup, and compared anew with each character. These bound that work.
const MAX_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 256;
pub const MAX_WORD_BYTES: usize = 48;

/// A hole, a tag or the start of one, a word, or any other character.
static LEXEME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)\{(?:name|key|word)\}|<[^<>\s{]+>?|\[/?[A-Z_]{3,}\]|\w+|.").expect("a pattern of ours")
});

/// It is written with the template's spaces, and found with any spaces between its pieces.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pattern {
    pub text: String,
    pieces: Vec<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Match {
    No,
    /// More text will tell.
    Undecided,
    /// With what stood in the last hole for a name or a key.
    Whole {
        length: usize,
        name: String,
    },
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        let pieces = lexemes(text).filter(|piece| !piece.trim().is_empty());
        Self { text: text.into(), pieces: pieces.map(String::from).collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn first(&self) -> &str {
        self.pieces.first().map_or("", String::as_str)
    }

    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.pieces.iter().map(String::as_str).filter(|piece| is_tag(piece))
    }

    /// Whether `text` starts with it. An empty pattern is never found.
    pub fn find(&self, text: &str) -> Match {
        if self.is_empty() || text.starts_with(char::is_whitespace) {
            return Match::No;
        }
        match walk(&self.pieces, text, 0) {
            Match::Undecided if text.len() > MAX_BYTES => Match::No,
            found => found,
        }
    }
}

fn walk(pieces: &[String], text: &str, done: usize) -> Match {
    let Some((piece, later)) = pieces.split_first() else { return Match::Whole { length: done, name: String::new() } };
    let rest = text[done..].trim_start();
    let start = text.len() - rest.len();
    if ![NAME, KEY, WORD].contains(&piece.as_str()) {
        if rest.starts_with(piece) {
            return walk(later, text, start + piece.len());
        }
        return if piece.starts_with(rest) { Match::Undecided } else { Match::No };
    }
    for (at, character) in rest.char_indices() {
        if !fits(piece, at, character) {
            return Match::No;
        }
        let end = start + at + character.len_utf8();
        match walk(later, text, end) {
            Match::No => {}
            Match::Whole { length, name } if name.is_empty() && piece != WORD => {
                return Match::Whole { length, name: text[start..end].into() };
            }
            found => return found,
        }
    }
    Match::Undecided
}

/// Whether a hole may have this character at this place.
fn fits(hole: &str, at: usize, character: char) -> bool {
    match hole {
        NAME => at < MAX_NAME_BYTES && !character.is_whitespace() && !"<>[{(\"".contains(character),
        KEY => !"<\n".contains(character),
        _ => at < MAX_WORD_BYTES && (character.is_ascii_alphanumeric() || "_-".contains(character)),
    }
}

/// The longest pattern that `text` starts with, by its place among the `patterns`. Of equals, the first.
/// If no more text will come (`is_over`), nothing is undecided.
pub fn longest<'a>(patterns: impl IntoIterator<Item = &'a Pattern>, text: &str, is_over: bool) -> (usize, Match) {
    let mut best = (0, Match::No);
    let mut best_length = 0;
    for (place, pattern) in patterns.into_iter().enumerate() {
        match pattern.find(text) {
            Match::Undecided if !is_over => return (place, Match::Undecided),
            Match::Whole { length, name } if length > best_length => {
                best_length = length;
                best = (place, Match::Whole { length, name });
            }
            _ => {}
        }
    }
    best
}

pub fn lexemes(text: &str) -> impl Iterator<Item = &str> {
    LEXEME.find_iter(text).map(|found| found.as_str())
}

pub fn is_tag(lexeme: &str) -> bool {
    lexeme.len() > 1 && lexeme.starts_with(['<', '['])
}

/// Whether a tag is spelled as control tokens are, and so unlike anything that an answer would say.
pub fn is_control(tag: &str) -> bool {
    tag.starts_with("<|") || tag.starts_with("<｜") || (tag.starts_with('[') && is_tag(tag))
}

/// The length of the whole lexemes that both texts start with.
pub fn shared_start(one: &str, other: &str) -> usize {
    lexemes(one).zip(lexemes(other)).take_while(|(left, right)| left == right).map(|(left, _)| left.len()).sum()
}

/// Where each tag starts.
pub fn tag_starts(text: &str) -> Vec<usize> {
    LEXEME.find_iter(text).filter(|found| is_tag(found.as_str())).map(|found| found.start()).collect()
}

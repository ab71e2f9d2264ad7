//! Cuts text into the words within which tokens are merged.

use std::collections::HashSet;

use regex::Regex;

use crate::store::vocab::{Kind, Scheme, Vocab, byte_char};
use crate::store::{Error, Metadata};

const SPACE: char = '▁';

pub(super) enum Cutter {
    ByteLevel { first_cuts: Vec<Regex>, word: Regex },
    Characters(Characters),
}

pub(super) struct Characters {
    prefix: Prefix,
    /// Each space starts a word, even after another.
    splits_spaces: bool,
    /// What stands before a space inside some token, so that no word may end there.
    joined: HashSet<char>,
}

/// Which stretches of text between added tokens get a space before them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Prefix {
    None,
    All,
    /// Metaspace adds none to a stretch that starts with one.
    AllWithout,
    FirstWithout,
}

impl Cutter {
    pub fn new(keys: &Metadata, vocab: &Vocab) -> Result<Self, Error> {
        let regex = |pattern: &str| Regex::new(pattern).expect("a pattern of ours");
        if let Scheme::ByteLevel(splitter) = vocab.scheme {
            let first_cuts = splitter.first_cuts.iter().map(|pattern| regex(pattern)).collect();
            return Ok(Self::ByteLevel { first_cuts, word: regex(&format!("^(?:{})", splitter.words)) });
        }
        let is_usual = matches!(vocab.scheme, Scheme::SentencePiece);
        let prefix = match keys.get("tokenizer.ggml.prepend_scheme")? {
            _ if !keys.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(is_usual) => Prefix::None,
            Some("first") => Prefix::FirstWithout,
            Some(_) => Prefix::AllWithout,
            None => Prefix::All,
        };
        let splits_spaces = keys.get("tokenizer.ggml.split_at_spaces")?.unwrap_or(false);
        let mut joined = HashSet::new();
        for (spelling, _) in vocab.spellings.iter().zip(&vocab.kinds).filter(|&(_, &kind)| kind == Kind::Normal) {
            let pairs = spelling.chars().zip(spelling.chars().skip(1));
            joined.extend(pairs.filter(|&(_, next)| next == SPACE).map(|(before, _)| before));
        }
        Ok(Self::Characters(Characters { prefix, splits_spaces, joined }))
    }

    /// Whether a text's first token brings a space that is not part of the text.
    pub fn prefixes_space(&self) -> bool {
        matches!(self, Self::Characters(characters) if characters.prefix != Prefix::None)
    }

    /// Gives each word in the vocabulary's spelling. `is_first` says that no added token precedes the text.
    pub fn cut(&self, text: &str, is_first: bool, each: &mut impl FnMut(&str)) {
        match self {
            Self::ByteLevel { first_cuts, word } => {
                let mut spelled = String::new();
                cut_out(first_cuts, text, &mut |mut run| {
                    while !run.is_empty() {
                        let (first, rest) = run.split_at(word_length(word, run));
                        spelled.clear();
                        spelled.extend(first.bytes().map(byte_char));
                        each(&spelled);
                        run = rest;
                    }
                });
            }
            Self::Characters(characters) => characters.cut(text, is_first, each),
        }
    }
}

impl Characters {
    fn cut(&self, text: &str, is_first: bool, each: &mut impl FnMut(&str)) {
        let has_space = text.starts_with([' ', SPACE]);
        let is_prefixed = match self.prefix {
            Prefix::None => false,
            Prefix::All => true,
            Prefix::AllWithout => !has_space,
            Prefix::FirstWithout => is_first && !has_space,
        };
        let mut word = String::from_iter((is_prefixed && !text.is_empty()).then_some(SPACE));
        for character in text.chars().map(|character| if character == ' ' { SPACE } else { character }) {
            let may_end = |last| self.splits_spaces || !self.joined.contains(&last);
            if character == SPACE && word.ends_with(may_end) {
                each(&word);
                word.clear();
            }
            word.push(character);
        }
        each(&word);
    }
}

/// Gives the matches of each pattern in turn, and the text between them.
fn cut_out(patterns: &[Regex], text: &str, each: &mut dyn FnMut(&str)) {
    let Some((pattern, later)) = patterns.split_first() else { return each(text) };
    let mut done = 0;
    for found in pattern.find_iter(text) {
        cut_out(later, &text[done..found.start()], each);
        cut_out(later, found.as_str(), each);
        done = found.end();
    }
    cut_out(later, &text[done..], each);
}

fn word_length(word: &Regex, text: &str) -> usize {
    if let Some(found) = word.find(text) {
        return found.end();
    }
    // `\s+(?!\S)|\s+`, which every splitter ends with and only a backtracking engine runs.
    let spaces = text.len() - text.trim_start().len();
    match text[..spaces].char_indices().next_back() {
        Some((last, _)) if last > 0 && spaces < text.len() => last,
        Some(_) => spaces,
        // What no pattern matches stays together.
        None => {
            let starts_word = |&(at, next): &(usize, char)| next.is_whitespace() || word.is_match(&text[at..]);
            text.char_indices().find(starts_word).map_or(text.len(), |(at, _)| at)
        }
    }
}

//! Text to tokens and back.
//!
//! The `tokenizers` crate does the merging. Words are cut by [`Cutter`]: its pipeline keeps offsets for every byte, which
//! costs an agent's long history more time and memory than the merging does.

use std::borrow::Cow;
use std::collections::HashSet;

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::Model;
use tokenizers::models::bpe::{self, BPE, Merges};
use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::cutter::Cutter;
use super::guard::{self, Guard};
use super::pipeline;
use crate::protocol::engine::Token;
use crate::store::vocab::{Kind, Scheme, Vocab, invalid_length};
use crate::store::{Error, Metadata};

/// A longer word is merged in pieces, which bounds the memory that one word takes.
const MAX_WORD_BYTES: usize = 1 << 16;

pub struct Tokenizer {
    plain: Plain,
    nfc: bool,
    added: AhoCorasick,
    added_tokens: Vec<Token>,
    /// The added tokens that take the spaces before them, and after them.
    strips_left: Vec<Token>,
    strips_right: Vec<Token>,
    pieces: Vec<Piece>,
    pub(super) bos: Option<Token>,
    pub(super) guard: Guard,
}

/// What reads the text between added tokens.
enum Plain {
    Merges(Box<BPE>, Cutter),
    /// An encoder's texts are short, so the crate does all the work.
    Pipeline(Box<tokenizers::Tokenizer>),
}

struct Piece {
    bytes: Box<[u8]>,
    silent: bool,
}

impl Tokenizer {
    pub(super) fn new(keys: &Metadata, vocab: &Vocab) -> Result<Self, Error> {
        let merging = |merges, whole_words| {
            let whole_words = keys.get("tokenizer.ggml.ignore_merges")?.unwrap_or(whole_words);
            let ids: bpe::Vocab = vocab.spellings.iter().map(|&text| text.into()).zip(0..).collect();
            let bpe = BPE::builder().vocab_and_merges(ids, merges).ignore_merges(whole_words);
            let bpe = bpe.byte_fallback(!matches!(vocab.scheme, Scheme::ByteLevel(_))).build().map_err(bad_merge)?;
            Ok::<_, Error>(Plain::Merges(bpe.into(), Cutter::new(keys, vocab)?))
        };
        let plain = match vocab.scheme {
            Scheme::ByteLevel(splitter) => merging(listed_merges(keys, vocab)?, splitter.whole_words)?,
            Scheme::SentencePiece => merging(scored_merges(keys, vocab)?, false)?,
            Scheme::Characters => merging(listed_merges(keys, vocab)?, false)?,
            Scheme::WordPiece => Plain::Pipeline(pipeline::word_piece(keys, vocab)?.into()),
            Scheme::Unigram => Plain::Pipeline(pipeline::unigram(keys, vocab)?.into()),
        };
        let usually_adds_bos = if let Scheme::ByteLevel(splitter) = vocab.scheme { splitter.adds_bos } else { true };

        let (added_tokens, spellings): (_, Vec<_>) = vocab.added().unzip();
        let too_many = |error| Error::Unsupported(format!("the model has too many added tokens: {error}"));
        let added = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings).map_err(too_many)?;
        let adds_bos = keys.get("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_adds_bos);
        let bos = keys.get("tokenizer.ggml.bos_token_id")?;
        let piece = |token| Piece { bytes: vocab.bytes(token).into(), silent: vocab.is_silent(token) };
        Ok(Self {
            plain,
            nfc: keys.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(false),
            added,
            added_tokens,
            strips_left: keys.get("tokenizer.ggml.lstrip_token_ids")?.unwrap_or_default(),
            strips_right: keys.get("tokenizer.ggml.rstrip_token_ids")?.unwrap_or_default(),
            pieces: (0..vocab.spellings.len()).map(piece).collect(),
            bos: if adds_bos { bos } else { None },
            guard: Guard::new(vocab).map_err(too_many)?,
        })
    }

    /// Reads the spellings of special tokens as those tokens.
    pub fn encode(&self, text: &str) -> Vec<Token> {
        self.encode_between_added(text, Cow::Borrowed)
    }

    /// Reads the spellings of special tokens as text.
    pub fn encode_literally(&self, text: &str) -> Vec<Token> {
        self.encode_between_added(&self.guard.user(text), guard::remove)
    }

    /// What a chat template made of guarded text.
    pub(super) fn encode_prompt(&self, text: &str) -> Vec<Token> {
        let mut tokens = self.encode_between_added(text, guard::remove);
        self.add_bos(&mut tokens);
        tokens
    }

    /// Puts the beginning-of-text token first, if the model expects one and it is not there.
    pub fn add_bos(&self, tokens: &mut Vec<Token>) {
        if let Some(bos) = self.bos.filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
    }

    /// A special token gives its spelling. An id that only pads the logits gives nothing.
    pub fn bytes(&self, token: Token) -> &[u8] {
        self.pieces.get(token as usize).map_or(&[], |piece| &piece.bytes)
    }

    /// What the token adds to an answer.
    pub(super) fn token_bytes(&self, token: Token) -> &[u8] {
        self.pieces.get(token as usize).filter(|piece| !piece.silent).map_or(&[], |piece| &piece.bytes)
    }

    pub(super) fn token(&self, spelling: &str) -> Option<Token> {
        match &self.plain {
            Plain::Merges(bpe, _) => bpe.token_to_id(spelling),
            Plain::Pipeline(pipeline) => pipeline.token_to_id(spelling),
        }
    }

    /// Whether a text's first token brings a space that is not part of the text.
    pub(super) fn prefixes_space(&self) -> bool {
        matches!(&self.plain, Plain::Merges(_, cutter) if cutter.prefixes_space())
    }

    fn encode_between_added<'a>(&self, text: &'a str, clean: impl Fn(&'a str) -> Cow<'a, str>) -> Vec<Token> {
        let mut tokens = Vec::new();
        let mut done = 0;
        for found in self.added.find_iter(text) {
            let token = self.added_tokens[found.pattern()];
            let before = &text[done.min(found.start())..found.start()];
            let before = if self.strips_left.contains(&token) { before.trim_end() } else { before };
            self.encode_plain(&clean(before), &mut tokens);
            tokens.push(token);
            let after = &text[found.end()..];
            done = text.len() - if self.strips_right.contains(&token) { after.trim_start() } else { after }.len();
        }
        self.encode_plain(&clean(&text[done..]), &mut tokens);
        tokens
    }

    fn encode_plain(&self, text: &str, tokens: &mut Vec<Token>) {
        let text = if self.nfc && !is_nfc(text) { Cow::Owned(text.nfc().collect()) } else { Cow::Borrowed(text) };
        let (bpe, cutter) = match &self.plain {
            Plain::Merges(bpe, cutter) => (bpe, cutter),
            Plain::Pipeline(pipeline) => return pipeline::encode(pipeline, &text, tokens),
        };
        cutter.cut(&text, tokens.is_empty(), &mut |mut word| {
            while !word.is_empty() {
                let (piece, rest) = word.split_at(word.floor_char_boundary(MAX_WORD_BYTES));
                let merged = bpe.tokenize(piece).expect("fails only for an unknown-token setting");
                tokens.extend(merged.iter().map(|token| token.id));
                word = rest;
            }
        });
    }
}

fn listed_merges(keys: &Metadata, vocab: &Vocab) -> Result<Merges, Error> {
    // The BPE builder panics on a merge that is longer than every token.
    let longest = vocab.spellings.iter().map(|spelling| spelling.len()).max().unwrap_or(0);
    let pair = |merge: &str| match merge.split_once(' ') {
        Some((left, right)) if left.len() + right.len() <= longest => Ok((left.into(), right.into())),
        _ => Err(bad_merge(format_args!("{merge:?}"))),
    };
    keys.require::<Vec<&str>>("tokenizer.ggml.merges")?.into_iter().map(pair).collect()
}

/// SentencePiece joins whichever neighbours make the token with the highest score.
fn scored_merges(keys: &Metadata, vocab: &Vocab) -> Result<Merges, Error> {
    let scores: Vec<f32> = keys.require("tokenizer.ggml.scores")?;
    if scores.len() != vocab.spellings.len() {
        return Err(invalid_length("tokenizer.ggml.scores", scores.len(), vocab.spellings.len()));
    }
    let mut normal: Vec<_> = (0..scores.len()).filter(|&token| vocab.kinds[token] == Kind::Normal).collect();
    normal.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let known: HashSet<_> = normal.iter().map(|&token| vocab.spellings[token]).collect();
    let halves = normal.iter().flat_map(|&token| {
        let spelling = vocab.spellings[token];
        spelling.char_indices().skip(1).map(|(at, _)| spelling.split_at(at))
    });
    let merges = halves.filter(|(left, right)| known.contains(left) && known.contains(right));
    Ok(merges.map(|(left, right)| (left.into(), right.into())).collect())
}

fn bad_merge(problem: impl std::fmt::Display) -> Error {
    let found = format!("corrupt ({problem})");
    let expected = "pairs of tokens that join to a token".into();
    Error::Setting { key: "tokenizer.ggml.merges".into(), found, expected }
}

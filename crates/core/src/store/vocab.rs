//! A model's vocabulary, read from its `tokenizer.*` keys. A Hugging Face folder is first described in the same
//! keys, so a model has the same ids before and after conversion.

mod encoder_folder;
mod folder;
mod splitter;

use std::borrow::Cow;

pub use folder::{TOOL_TEMPLATE, describe};

use self::splitter::Splitter;
use super::{Error, Header, Metadata};
use crate::protocol::engine::Token;

/// GGUF keeps one end-of-text token, where chat models have several. These names end a turn wherever they occur.
pub(crate) const TURN_ENDS: [&str; 21] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|observation|>",
    "[e~[",
    "[EOT]",
    "<｜end▁of▁sentence｜>",
    "<|END_OF_TURN_TOKEN|>",
    "<|end_of_msg|>",
    "<|content_model_end_sampling|>",
    "<|ifm|im_end|>",
];

/// The values of `tokenizer.ggml.token_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    /// Matched whole, like a control token, but part of the text.
    Added = 4,
    Unused = 5,
    Byte = 6,
}

pub(crate) enum Scheme {
    /// Merges over bytes, each spelled as one character by [`byte_char`].
    ByteLevel(&'static Splitter),
    /// Merges over characters, with `▁` for a space and `<0xNN>` tokens for what is left.
    SentencePiece,
    /// The same, but its merges are listed and not scored.
    Characters,
    /// BERT's longest matches. A piece that starts a word has a `▁` before it.
    WordPiece,
    /// The likeliest way to cut a word into scored pieces.
    Unigram,
}

pub(crate) struct Vocab<'a> {
    pub scheme: Scheme,
    pub spellings: Vec<&'a str>,
    pub kinds: Vec<Kind>,
    pub stop_tokens: Vec<Token>,
}

/// The model's `tokenizer.*` and `general.sampling.*` keys.
pub(crate) fn keys(header: &Header) -> Result<Cow<'_, Metadata>, Error> {
    let Some(folder) = &header.folder else { return Ok(Cow::Borrowed(&header.metadata)) };
    let mut keys = Metadata::default();
    describe(folder, 0, &mut keys)?;
    Ok(Cow::Owned(keys))
}

impl<'a> Vocab<'a> {
    pub fn read(keys: &'a Metadata) -> Result<Self, Error> {
        let scheme = match keys.require("tokenizer.ggml.model")? {
            "gpt2" => Scheme::ByteLevel(splitter::named(keys.require("tokenizer.ggml.pre")?)?),
            "llama" => Scheme::SentencePiece,
            "gemma4" => Scheme::Characters,
            "bert" => Scheme::WordPiece,
            "t5" => Scheme::Unigram,
            other => return Err(unsupported("tokenizer", other, "gpt2, llama, gemma4, bert, t5")),
        };
        let spellings: Vec<&str> = keys.require("tokenizer.ggml.tokens")?;
        let types = keys.get("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![1_u32; spellings.len()]);
        if types.len() != spellings.len() {
            return Err(invalid_length("tokenizer.ggml.token_type", types.len(), spellings.len()));
        }
        let all = [Kind::Unknown, Kind::Control, Kind::Added, Kind::Unused, Kind::Byte];
        let kind = |number| all.into_iter().find(|&kind| kind as u32 == number).unwrap_or(Kind::Normal);
        let mut vocab = Self { scheme, spellings, kinds: types.into_iter().map(kind).collect(), stop_tokens: vec![] };

        let mut stops: Vec<Token> = keys.get("tokenizer.ggml.eos_token_ids")?.unwrap_or_default();
        for role in ["eos", "eot", "eom"] {
            stops.extend(keys.get::<Token>(&format!("tokenizer.ggml.{role}_token_id"))?);
        }
        stops.extend(vocab.added().filter(|(_, spelling)| TURN_ENDS.contains(spelling)).map(|(token, _)| token));
        // Where a turn has several messages, this only ends one of them.
        let token = |name| vocab.added().find(|&(_, spelling)| spelling == name).map(|(token, _)| token);
        let has_messages = ["<|channel|>", "<|calls|>"].into_iter().any(|name| token(name).is_some());
        stops.extend(token("<|end|>").filter(|_| !has_messages));
        stops.retain(|&token| (token as usize) < vocab.spellings.len());
        stops.sort_unstable();
        stops.dedup();
        vocab.stop_tokens = stops;
        Ok(vocab)
    }

    /// The tokens that are matched whole, before any merging.
    pub fn added(&self) -> impl Iterator<Item = (Token, &'a str)> {
        let whole = |token: Token| matches!(self.kinds[token as usize], Kind::Unknown | Kind::Control | Kind::Added);
        (0..).zip(self.spellings.iter().copied()).filter(move |&(token, spelling)| whole(token) && !spelling.is_empty())
    }

    /// Whether the token adds nothing to an answer's text, unless it is one of the template's markers.
    pub fn is_silent(&self, token: usize) -> bool {
        matches!(self.kinds[token], Kind::Control | Kind::Unknown | Kind::Unused)
    }

    pub fn bytes(&self, token: usize) -> Vec<u8> {
        let spelling = self.spellings[token];
        let decoded = match (self.kinds[token], &self.scheme) {
            (Kind::Normal, Scheme::ByteLevel(_)) => spelling.chars().map(char_byte).collect(),
            (Kind::Normal, _) => Some(spelling.replace('▁', " ").into_bytes()),
            (Kind::Byte, _) => escaped_byte(spelling).map(|byte| vec![byte]),
            (Kind::Unused, _) => Some(Vec::new()),
            (Kind::Unknown | Kind::Control | Kind::Added, _) => None,
        };
        decoded.unwrap_or_else(|| spelling.into())
    }
}

fn unsupported(what: &str, found: &str, known: &str) -> Error {
    Error::Unsupported(format!("the model's {what} `{found}` is not supported; Strata has {known}"))
}

pub(crate) fn invalid_length(key: &str, found: usize, tokens: usize) -> Error {
    Error::Setting {
        key: key.into(),
        found: format!("{found} long"),
        expected: format!("{tokens} long, one per token"),
    }
}

fn escaped_byte(spelling: &str) -> Option<u8> {
    u8::from_str_radix(spelling.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// GPT-2's spelling of a byte: itself if it is visible in Latin-1, else the next free character from U+0100.
pub(crate) fn byte_char(byte: u8) -> char {
    let shift = match byte {
        0..=0x20 => 0x100,
        0x7F..=0xA0 => 0x121 - 0x7F,
        0xAD => 0x143 - 0xAD,
        _ => 0,
    };
    char::from_u32(u32::from(byte) + shift).expect("below the surrogates")
}

fn char_byte(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ 0x100..=0x120 => (code - 0x100).try_into().ok(),
        code @ 0x121..=0x142 => (code - 0x121 + 0x7F).try_into().ok(),
        0x143 => Some(0xAD),
        code => code.try_into().ok(),
    }
}

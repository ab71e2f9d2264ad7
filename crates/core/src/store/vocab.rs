//! A model's vocabulary, read from its `tokenizer.*` keys. A Hugging Face folder is first described in the same
//! keys, so a model has the same ids before and after conversion.

mod folder;

use std::borrow::Cow;

pub use folder::describe;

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

/// How a byte-level vocabulary cuts text into words.
pub(crate) struct Splitter {
    /// Its names in `tokenizer.ggml.pre`.
    names: &'static [&'static str],
    /// Every digit is cut out before the pattern applies.
    pub single_digits: bool,
    /// The pattern from the model's tokenizer.json, without [`SPACES`] at its end.
    pub words: &'static str,
    /// A word that is in the vocabulary is one token, whatever the merges say.
    pub whole_words: bool,
}

/// How every splitter's pattern ends: a run of spaces leaves its last one to the next word.
const SPACES: &str = r"|\s+(?!\S)|\s+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+";
const LLAMA3: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const QWEN35: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+";

static SPLITTERS: [Splitter; 6] = [
    Splitter { names: &["gpt-2"], single_digits: false, words: GPT2, whole_words: false },
    Splitter { names: &["smollm", "refact", "starcoder"], single_digits: true, words: GPT2, whole_words: false },
    Splitter { names: &["llama-bpe", "llama3", "llama-v3"], single_digits: false, words: LLAMA3, whole_words: true },
    Splitter { names: &["dbrx", "smaug-bpe"], single_digits: false, words: LLAMA3, whole_words: false },
    Splitter { names: &["qwen2", "deepseek-r1-qwen"], single_digits: false, words: QWEN2, whole_words: false },
    Splitter { names: &["qwen35"], single_digits: false, words: QWEN35, whole_words: false },
];

pub(crate) enum Scheme {
    /// Merges over bytes, each spelled as one character by [`byte_char`].
    ByteLevel(&'static Splitter),
    /// Merges over characters, with `▁` for a space and `<0xNN>` tokens for what is left.
    SentencePiece,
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
            "gpt2" => Scheme::ByteLevel(splitter(keys.require("tokenizer.ggml.pre")?)?),
            "llama" => Scheme::SentencePiece,
            other => return Err(unsupported("tokenizer", other, "gpt2, llama")),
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
        stops.extend(token("<|end|>").filter(|_| token("<|return|>").or(token("<|flush|>")).is_none()));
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
            (Kind::Normal, Scheme::SentencePiece) => Some(spelling.replace('▁', " ").into_bytes()),
            (Kind::Byte, _) => escaped_byte(spelling).map(|byte| vec![byte]),
            (Kind::Unused, _) => Some(Vec::new()),
            (Kind::Unknown | Kind::Control | Kind::Added, _) => None,
        };
        decoded.unwrap_or_else(|| spelling.into())
    }
}

fn splitter(name: &str) -> Result<&'static Splitter, Error> {
    SPLITTERS.iter().find(|splitter| splitter.names.contains(&name)).ok_or_else(|| unknown_splitter(name))
}

fn unknown_splitter(found: &str) -> Error {
    let known: Vec<_> = SPLITTERS.iter().flat_map(|splitter| splitter.names).copied().collect();
    unsupported("pre-tokenizer", found, &known.join(", "))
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

//! Prompts for models that fill in the middle of a text.

use super::Tokenizer;
use crate::protocol::engine::Token;
use crate::store::{Error, Metadata};

/// The tokens before the prefix, the suffix and the middle, in vocabularies whose files do not name them.
const SPELLINGS: [[&str; 3]; 6] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
];
const FILE_SEPARATORS: [&str; 2] = ["<|file_sep|>", "<file_sep>"];
/// With these a model goes on to another file, or pads this one.
const ENDS: [&str; 5] = ["<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "▁<EOT>"];

/// A gap in a text.
#[derive(Debug, Clone, Default)]
pub struct Gap {
    /// Other files that may help, each with its name.
    pub files: Vec<(String, String)>,
    pub prefix: String,
    pub suffix: String,
    /// What the gap is known to start with.
    pub start: String,
}

pub(super) struct Infill {
    marks: [Token; 3],
    file_separator: Option<Token>,
    pub stop_tokens: Vec<Token>,
}

impl Infill {
    /// `None` for a model that has no such tokens.
    pub fn read(keys: &Metadata, tokenizer: &Tokenizer) -> Result<Option<Self>, Error> {
        let mut named = Vec::new();
        for role in ["pre", "suf", "mid"] {
            named.extend(keys.get::<Token>(&format!("tokenizer.ggml.fim_{role}_token_id"))?);
        }
        let tokens = |spellings: &[&str]| Vec::from_iter(spellings.iter().filter_map(|each| tokenizer.token(each)));
        let spelled = SPELLINGS.iter().map(|spellings| tokens(spellings));
        let Some(marks) = [named].into_iter().chain(spelled).find_map(|marks| marks.try_into().ok()) else {
            return Ok(None);
        };
        let file_separator = tokens(&FILE_SEPARATORS).first().copied();
        let mut stop_tokens = tokens(&ENDS);
        stop_tokens.extend(file_separator.into_iter().chain(marks));
        Ok(Some(Self { marks, file_separator, stop_tokens }))
    }

    pub fn encode(&self, gap: &Gap, tokenizer: &Tokenizer) -> Vec<Token> {
        let mut tokens = Vec::new();
        for (name, text) in &gap.files {
            tokens.extend(self.file_separator);
            tokens.extend(tokenizer.encode_literally(&format!("{name}\n{text}\n")));
        }
        if !gap.files.is_empty() {
            tokens.extend(self.file_separator);
            tokens.extend(tokenizer.encode_literally("\n"));
        }
        for (mark, text) in self.marks.into_iter().zip([&gap.prefix, &gap.suffix, &gap.start]) {
            tokens.push(mark);
            tokens.extend(tokenizer.encode_literally(text));
        }
        tokenizer.add_bos(&mut tokens);
        tokens
    }
}

//! Texts as a model that embeds or reranks reads them.

use super::{ChatModel, Error};
use crate::protocol::engine::{Text, Token};
use crate::store::vocab::{Scheme, Vocab};
use crate::store::{self, Metadata};

/// A text is tokenized only as far as this many bytes for each token of the context, which is more than any word takes.
const BYTES_PER_TOKEN: usize = 128;

/// The tokens around a text.
pub(super) struct Brackets {
    opening: Option<Token>,
    closing: Option<Token>,
    /// How often the closing token stands between a query and a document.
    separators: usize,
}

impl Brackets {
    pub fn read(keys: &Metadata, vocab: &Vocab, bos: Option<Token>) -> Result<Self, store::Error> {
        let spelled = |name| vocab.added().find(|&(_, spelling)| spelling == name).map(|(token, _)| token);
        let named = |role| {
            let token = keys.get::<Token>(&format!("tokenizer.ggml.{role}_token_id"))?;
            Ok::<_, store::Error>(token.filter(|&token| (token as usize) < vocab.spellings.len()))
        };
        let (opening, closing) = match vocab.scheme {
            Scheme::WordPiece => (spelled("[CLS]").or(named("cls")?), spelled("[SEP]").or(named("seperator")?)),
            Scheme::Unigram => (spelled("<s>").or(named("bos")?), spelled("</s>").or(named("eos")?)),
            // Qwen3-Embedding's files name another token as the end of a text, or do not ask for one.
            _ => (bos, spelled("<|endoftext|>").or(named("eos")?)),
        };
        Ok(Self { opening, closing, separators: if matches!(vocab.scheme, Scheme::Unigram) { 2 } else { 1 } })
    }
}

impl ChatModel {
    /// Special tokens' spellings stay text. With `truncates`, what does not fit the `context` is left out.
    pub fn text(&self, text: &str, context: usize, truncates: bool) -> Result<Text, Error> {
        let tokens = self.close(Vec::from_iter(self.brackets.opening), text, context, truncates)?;
        Ok(Text { tokens, document_start: None })
    }

    /// Only the document is truncated. `query` comes from [`ChatModel::text`].
    pub fn pair(&self, query: &Text, document: &str, context: usize, truncates: bool) -> Result<Text, Error> {
        let mut start = query.tokens.clone();
        for _ in 1..self.brackets.separators {
            start.extend(self.brackets.closing);
        }
        Ok(Text { document_start: Some(start.len()), tokens: self.close(start, document, context, truncates)? })
    }

    pub fn closing_token(&self) -> Option<Token> {
        self.brackets.closing
    }

    fn close(&self, mut tokens: Vec<Token>, text: &str, context: usize, truncates: bool) -> Result<Vec<Token>, Error> {
        let room = context - self.brackets.closing.iter().count();
        let may_cut = truncates && tokens.len() < room;
        let (head, rest) = text.split_at(text.floor_char_boundary(context * BYTES_PER_TOKEN));
        tokens.extend(self.tokenizer.encode_literally(head));
        if !may_cut && (tokens.len() > room || !rest.is_empty()) {
            let estimate = (tokens.len() + context - room) * text.len().max(1) / head.len().max(1);
            return Err(Error::TooLong { tokens: estimate.max(context + 1), limit: context });
        }
        tokens.truncate(room);
        tokens.extend(self.brackets.closing);
        Ok(tokens)
    }
}

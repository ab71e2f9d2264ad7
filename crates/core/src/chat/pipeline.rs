//! The encoders' tokenizers, put together from the parts of the `tokenizers` crate.

use tokenizers::Tokenizer;
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{self, BertNormalizer, Lowercase, Precompiled};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::metaspace::Metaspace;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;

use crate::protocol::engine::Token;
use crate::store::vocab::{Kind, Vocab, invalid_length};
use crate::store::{Error, Metadata};

const LOWERCASE: &str = "tokenizer.ggml.normalizer.lowercase";
const CHARACTER_MAP: &str = "tokenizer.ggml.precompiled_charsmap";
/// The crate takes about a hundred times a text's size, so a long one goes in parts.
const PART_BYTES: usize = 1 << 14;

pub fn word_piece(keys: &Metadata, vocab: &Vocab) -> Result<Tokenizer, Error> {
    let mut ids = tokenizers::models::bpe::Vocab::default();
    for (token, spelling) in vocab.spellings.iter().enumerate() {
        let piece = match spelling.strip_prefix('▁') {
            _ if vocab.kinds[token] != Kind::Normal => spelling.to_string(),
            Some(start) => start.into(),
            None => format!("##{spelling}"),
        };
        ids.insert(piece, token as Token);
    }
    ids.insert("[UNK]".into(), unknown(keys, vocab)? as Token);
    let mut tokenizer = Tokenizer::new(WordPiece::builder().vocab(ids).build().map_err(corrupt)?);
    let lowercase = keys.get(LOWERCASE)?.unwrap_or(true);
    let strip_accents = keys.get("tokenizer.ggml.normalizer.strip_accents")?;
    tokenizer.with_normalizer(Some(BertNormalizer::new(true, true, strip_accents, lowercase))).map_err(corrupt)?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
    Ok(tokenizer)
}

pub fn unigram(keys: &Metadata, vocab: &Vocab) -> Result<Tokenizer, Error> {
    let scores: Vec<f32> = keys.require("tokenizer.ggml.scores")?;
    if scores.len() != vocab.spellings.len() {
        return Err(invalid_length("tokenizer.ggml.scores", scores.len(), vocab.spellings.len()));
    }
    let mut pieces = Vec::new();
    for (token, spelling) in vocab.spellings.iter().enumerate() {
        // No word has a space, so text cannot spell a control token.
        let piece = if vocab.is_silent(token) { format!(" {spelling}") } else { spelling.to_string() };
        pieces.push((piece, scores[token].into()));
    }
    let mut tokenizer = Tokenizer::new(Unigram::from(pieces, Some(unknown(keys, vocab)?), false).map_err(corrupt)?);
    let mut steps = Vec::new();
    if keys.get(LOWERCASE)? == Some(true) {
        steps.push(Lowercase.into());
    }
    if let Some(map) = keys.get::<Vec<i64>>(CHARACTER_MAP)? {
        // Some converters store its bytes as signed.
        let map = Vec::from_iter(map.into_iter().map(|byte| byte as u8));
        steps.push(Precompiled::from(&map).map_err(corrupt)?.into());
    }
    tokenizer.with_normalizer(Some(normalizers::Sequence::new(steps))).map_err(corrupt)?;
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![WhitespaceSplit.into(), Metaspace::default().into()])));
    Ok(tokenizer)
}

pub fn encode(tokenizer: &Tokenizer, mut text: &str, tokens: &mut Vec<Token>) {
    while !text.is_empty() {
        let mut end = text.floor_char_boundary(PART_BYTES);
        if end < text.len() {
            end = text[..end].rfind([' ', '\n']).map_or(end, |space| space + 1);
        }
        let encoding = tokenizer.encode_fast(&text[..end], false).expect("it has a token for what it does not know");
        tokens.extend(encoding.get_ids());
        text = &text[end..];
    }
}

fn unknown(keys: &Metadata, vocab: &Vocab) -> Result<usize, Error> {
    let named = keys.get::<usize>("tokenizer.ggml.unknown_token_id")?.filter(|&token| token < vocab.spellings.len());
    let spelled = || vocab.spellings.iter().position(|spelling| ["[UNK]", "<unk>"].contains(spelling));
    named.or_else(spelled).ok_or_else(|| corrupt("it has no token for unknown text"))
}

fn corrupt(problem: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("the model's vocabulary cannot be used: {problem}; download the model again"))
}

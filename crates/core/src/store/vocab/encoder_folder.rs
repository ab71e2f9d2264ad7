//! The WordPiece or Unigram tokenizer in an encoder's folder, restated as GGUF keys.

use std::collections::HashMap;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::folder::{TokenizerFile, settings, steps};
use super::{Kind, unsupported};
use crate::protocol::engine::Token;
use crate::store::{Error, Metadata, read_json};

/// For the ids that only pad the table.
const UNUSED_SCORE: f32 = -1e4;

#[derive(Deserialize)]
struct Model {
    vocab: Pieces,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Pieces {
    WordPiece(HashMap<String, usize>),
    Unigram(Vec<(String, f32)>),
}

pub(super) fn describe(folder: &Path, vocab_size: usize, keys: &mut Metadata) -> Result<(), Error> {
    let file: TokenizerFile<Model> = read_json(&folder.join("tokenizer.json"))?;
    let (spellings, kinds) = match &file.model.vocab {
        Pieces::WordPiece(ids) => {
            describe_word_piece(&file, keys)?;
            let marked = |piece: &str| piece.strip_prefix("##").map_or_else(|| format!("▁{piece}"), String::from);
            file.table(ids.iter().map(|(piece, &id)| (id, marked(piece), Kind::Normal)), vocab_size, folder)?
        }
        Pieces::Unigram(pieces) => {
            describe_unigram(&file, keys)?;
            let learned = pieces.iter().enumerate().map(|(id, (piece, _))| (id, piece.clone(), Kind::Normal));
            let table = file.table(learned, vocab_size, folder)?;
            let mut scores = Vec::from_iter(pieces.iter().map(|&(_, score)| score));
            scores.resize(table.0.len(), UNUSED_SCORE);
            keys.set("tokenizer.ggml.scores", scores);
            table
        }
    };
    let roles = [
        ("bos", ["[CLS]", "<s>"]),
        ("eos", ["[SEP]", "</s>"]),
        ("seperator", ["[SEP]", "</s>"]),
        ("unknown", ["[UNK]", "<unk>"]),
        ("padding", ["[PAD]", "<pad>"]),
    ];
    for (role, names) in roles {
        if let Some(token) = spellings.iter().position(|spelling| names.contains(&spelling.as_str())) {
            keys.set(format!("tokenizer.ggml.{role}_token_id"), token as Token);
        }
    }
    if settings(folder, "sentence_bert_config.json")?["do_lower_case"] == true {
        keys.set("tokenizer.ggml.normalizer.lowercase", true);
    }
    let types = settings(folder, "config.json")?["type_vocab_size"].as_u64().unwrap_or(1);
    keys.set("tokenizer.ggml.token_type_count", types as u32);
    keys.set("tokenizer.ggml.add_bos_token", true);
    keys.set("tokenizer.ggml.add_eos_token", true);
    keys.set("tokenizer.ggml.pre", "default");
    keys.set("tokenizer.ggml.tokens", spellings);
    keys.set("tokenizer.ggml.token_type", Vec::from_iter(kinds.into_iter().map(|kind| kind as i32)));
    Ok(())
}

fn describe_word_piece(file: &TokenizerFile<Model>, keys: &mut Metadata) -> Result<(), Error> {
    let normalizer = &file.normalizer;
    let is_usual = normalizer["clean_text"] == true && normalizer["handle_chinese_chars"] == true;
    if normalizer["type"] != "BertNormalizer" || !is_usual {
        return Err(unsupported("normalizer", &normalizer.to_string(), "BERT's usual one"));
    }
    if file.pre_tokenizer["type"] != "BertPreTokenizer" {
        return Err(unsupported("pre-tokenizer", &file.pre_tokenizer.to_string(), "BERT's for such a vocabulary"));
    }
    let lowercase = normalizer["lowercase"] == true;
    keys.set("tokenizer.ggml.model", "bert");
    keys.set("tokenizer.ggml.normalizer.lowercase", lowercase);
    keys.set("tokenizer.ggml.normalizer.strip_accents", normalizer["strip_accents"].as_bool().unwrap_or(lowercase));
    Ok(())
}

/// These files have several ways to say what SentencePiece does with spaces: it drops all but one between words.
fn describe_unigram(file: &TokenizerFile<Model>, keys: &mut Metadata) -> Result<(), Error> {
    for step in steps(&file.normalizer) {
        match (step["type"].as_str(), step["precompiled_charsmap"].as_str().map(|map| BASE64_STANDARD.decode(map))) {
            (Some("Precompiled"), Some(Ok(map))) => keys.set("tokenizer.ggml.precompiled_charsmap", map),
            (Some("Lowercase"), _) => keys.set("tokenizer.ggml.normalizer.lowercase", true),
            (Some("Replace"), _) if step["pattern"]["Regex"] == " {2,}" => {}
            (Some("Strip"), _) => {}
            _ => return Err(unsupported("normalizer", &step["type"].to_string(), "SentencePiece's own")),
        }
    }
    for step in steps(&file.pre_tokenizer) {
        let adds_space = step["add_prefix_space"] != false && step["prepend_scheme"] != "never";
        if !(step["type"] == "WhitespaceSplit" || (step["type"] == "Metaspace" && adds_space)) {
            return Err(unsupported("pre-tokenizer", &step.to_string(), "Metaspace for such a vocabulary"));
        }
    }
    keys.set("tokenizer.ggml.model", "t5");
    keys.set("tokenizer.ggml.add_space_prefix", true);
    keys.set("tokenizer.ggml.remove_extra_whitespaces", true);
    Ok(())
}

//! A Hugging Face folder's tokenizer, chat template and generation config, restated as GGUF keys.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::splitter::{self, DIGIT, GPT2, SPACES, SPLITTERS, Splitter};
use super::{Kind, encoder_folder, escaped_byte, unsupported};
use crate::protocol::engine::Token;
use crate::store::json::{optional, read_json, read_text};
use crate::store::{Error, Metadata};

/// Bounds the table that a corrupt id could ask for. The largest real vocabularies have a sixteenth of this.
const MAX_TOKENS: usize = 1 << 22;
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

#[derive(Deserialize)]
pub(super) struct TokenizerFile<M> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    pub normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    pub model: M,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    #[serde(default)]
    special: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Spaced(String),
    Pair(String, String),
}

/// Sets every `tokenizer.*` and `general.sampling.*` key, with the vocabulary padded to `vocab_size`.
pub fn describe(folder: &Path, vocab_size: usize, keys: &mut Metadata) -> Result<(), Error> {
    let model = settings(folder, "config.json")?;
    if ["bert", "xlm-roberta"].iter().any(|name| model["model_type"] == *name) {
        return encoder_folder::describe(folder, vocab_size, keys);
    }
    let file: TokenizerFile<Bpe> = read_json(&folder.join("tokenizer.json"))?;
    let config = settings(folder, "tokenizer_config.json")?;
    let generation = settings(folder, "generation_config.json")?;

    let learned = file.model.vocab.iter().map(|(spelling, &id)| {
        let is_byte = file.model.byte_fallback && escaped_byte(spelling).is_some();
        (id, spelling.clone(), if is_byte { Kind::Byte } else { Kind::Normal })
    });
    let (spellings, kinds) = file.table(learned, vocab_size, folder)?;
    if file.model.byte_fallback {
        file.describe_sentence_piece(spellings.len(), keys)?;
    } else {
        file.describe_byte_level(keys)?;
    }
    file.describe_stripping(keys);

    let named = |role: &str| {
        let token = &config[format!("{role}_token")];
        let spelling = token.as_str().or(token["content"].as_str())?;
        spellings.iter().position(|other| other == spelling).map(|token| token as Token)
    };
    let numbered = |role: &str| {
        let key = format!("{role}_token_id");
        let ids = [&generation, &model, &model["text_config"]].into_iter().map(|file| &file[&key]);
        let ids = ids.filter(|ids| !ids.is_null()).take(1).flat_map(one_or_many);
        ids.filter_map(Value::as_u64)
            .filter(|&id| id < spellings.len() as u64)
            .map(|id| id as Token)
            .collect::<Vec<_>>()
    };
    let mut stops = Vec::from_iter(named("eos"));
    stops.extend(numbered("eos").into_iter().filter(|&id| Some(id) != named("eos")));
    for (role, &id) in ["eos", "eot", "eom"].iter().zip(&stops) {
        keys.set(format!("tokenizer.ggml.{role}_token_id"), id);
    }
    if stops.len() > 3 {
        keys.set("tokenizer.ggml.eos_token_ids", stops);
    }
    let bos = named("bos").or(numbered("bos").first().copied());
    for (role, id) in [("bos", bos), ("unknown", named("unk")), ("padding", named("pad"))] {
        if let Some(id) = id {
            keys.set(format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }
    let starts_with_bos = steps(&file.post_processor).any(|step| step["single"][0].get("SpecialToken").is_some());
    keys.set("tokenizer.ggml.add_bos_token", config["add_bos_token"].as_bool().unwrap_or(starts_with_bos));
    keys.set("tokenizer.ggml.tokens", spellings);
    keys.set("tokenizer.ggml.token_type", kinds.into_iter().map(|kind| kind as i32).collect::<Vec<_>>());

    if let Some(template) = template(folder, &config)? {
        keys.set("tokenizer.chat_template", template);
    }
    let mut named = one_or_many(&config["chat_template"]).iter().filter(|each| each["name"] == "tool_use");
    let listed = named.find_map(|each| each["template"].as_str().map(String::from));
    if let Some(template) = optional(read_text(&folder.join(TOOL_TEMPLATE)))?.or(listed) {
        keys.set("tokenizer.chat_template.tool_use", template);
    }
    describe_sampling(&generation, keys);
    Ok(())
}

impl<M> TokenizerFile<M> {
    /// Every token's spelling and kind, given the ids, spellings and kinds of those that were not added.
    pub fn table(
        &self,
        learned: impl Iterator<Item = (usize, String, Kind)>,
        vocab_size: usize,
        folder: &Path,
    ) -> Result<(Vec<String>, Vec<Kind>), Error> {
        let kind = |token: &AddedToken| if token.special { Kind::Control } else { Kind::Added };
        let added = self.added_tokens.iter().map(|token| (token.id, token.content.clone(), kind(token)));
        let mut slots = vec![None; vocab_size];
        for (id, spelling, kind) in learned.chain(added) {
            if id >= MAX_TOKENS {
                let problem = format!("a token id is above {MAX_TOKENS}");
                return Err(Error::Corrupt { path: folder.join("tokenizer.json"), problem });
            }
            slots.resize(slots.len().max(id + 1), None);
            slots[id] = Some((spelling, kind));
        }
        let fill = |(id, slot): (usize, Option<_>)| slot.unwrap_or_else(|| (format!("[PAD{id}]"), Kind::Unused));
        Ok(slots.into_iter().enumerate().map(fill).unzip())
    }
}

impl TokenizerFile<Bpe> {
    fn describe_byte_level(&self, keys: &mut Metadata) -> Result<(), Error> {
        let unknown = || splitter::unknown(&self.pre_tokenizer.to_string());
        let mut patterns = Vec::new();
        for step in steps(&self.pre_tokenizer) {
            // Where a pattern matches everything, keeping only its matches is the same as cutting them out.
            let isolates = step["behavior"] == if step["invert"] == true { "Removed" } else { "Isolated" };
            match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
                (Some("Digits"), _) if step["individual_digits"] == true => patterns.push(DIGIT.into()),
                (Some("Split"), Some(pattern)) if isolates => {
                    patterns.push(pattern.replace('\r', r"\r").replace('\n', r"\n"));
                }
                (Some("ByteLevel"), _) if step["add_prefix_space"] == true => return Err(unknown()),
                (Some("ByteLevel"), _) if step["use_regex"] == false => {}
                (Some("ByteLevel"), _) => patterns.push([GPT2, SPACES].concat()),
                _ => return Err(unknown()),
            }
        }
        let words = patterns.pop().unwrap_or_default();
        let is_same =
            |known: &&Splitter| patterns == known.first_cuts && words.strip_suffix(SPACES) == Some(known.words);
        let differs = |known: &&Splitter| known.whole_words != self.model.ignore_merges;
        let splitter = SPLITTERS.iter().filter(is_same).min_by_key(differs).ok_or_else(unknown)?;
        if differs(&splitter) {
            keys.set("tokenizer.ggml.ignore_merges", self.model.ignore_merges);
        }
        keys.set("tokenizer.ggml.model", "gpt2");
        keys.set("tokenizer.ggml.pre", splitter.names[0]);
        keys.set("tokenizer.ggml.merges", self.model.merges.iter().map(|merge| merge.join(" ")).collect::<Vec<_>>());
        for step in steps(&self.normalizer) {
            if step["type"] != "NFC" {
                return Err(unsupported("normalizer", &step.to_string(), "NFC"));
            }
            keys.set("tokenizer.ggml.normalizer.nfc", true);
        }
        Ok(())
    }

    /// GGUF orders SentencePiece merges by the score of the token that they make.
    fn describe_sentence_piece(&self, tokens: usize, keys: &mut Metadata) -> Result<(), Error> {
        let mut scores = vec![0.0; tokens];
        for (rank, merge) in self.model.merges.iter().enumerate().rev() {
            if let Some(&id) = self.model.vocab.get(&merge.join("")) {
                scores[id] = -(rank as f32);
            }
        }
        let mut prepends = false;
        for step in steps(&self.normalizer) {
            match step["type"].as_str() {
                Some("Prepend") if step["prepend"] == "▁" => prepends = true,
                Some("Replace") if step["pattern"]["String"] == " " && step["content"] == "▁" => {}
                Some("NFC") => keys.set("tokenizer.ggml.normalizer.nfc", true),
                _ => return Err(unsupported("normalizer", &step.to_string(), "NFC, and ▁ for spaces")),
            }
        }
        for step in steps(&self.pre_tokenizer) {
            match step["type"].as_str() {
                Some("Metaspace") if step["replacement"] == "▁" => {
                    let unnamed = if step["add_prefix_space"] == false { "never" } else { "always" };
                    let scheme = step["prepend_scheme"].as_str().unwrap_or(unnamed);
                    if scheme != "never" && !prepends {
                        keys.set("tokenizer.ggml.prepend_scheme", scheme);
                        prepends = true;
                    }
                    keys.set("tokenizer.ggml.split_at_spaces", step["split"] != false);
                }
                // Gemma's normalizer has left no space to split at.
                Some("Split") if step["pattern"]["String"] == " " && !self.normalizer.is_null() => {}
                _ => return Err(unsupported("pre-tokenizer", &step.to_string(), "Metaspace for such a vocabulary")),
            }
        }
        keys.set("tokenizer.ggml.model", "llama");
        keys.set("tokenizer.ggml.pre", "default");
        keys.set("tokenizer.ggml.scores", scores);
        keys.set("tokenizer.ggml.add_space_prefix", prepends);
        Ok(())
    }

    fn describe_stripping(&self, keys: &mut Metadata) {
        let ids =
            |strips: fn(&&AddedToken) -> bool| self.added_tokens.iter().filter(strips).map(|token| token.id as Token);
        for (key, ids) in [("lstrip", ids(|token| token.lstrip)), ("rstrip", ids(|token| token.rstrip))] {
            let ids = Vec::from_iter(ids);
            if !ids.is_empty() {
                keys.set(format!("tokenizer.ggml.{key}_token_ids"), ids);
            }
        }
    }
}

impl Merge {
    fn join(&self, between: &str) -> String {
        match self {
            Self::Spaced(both) => both.replacen(' ', between, 1),
            Self::Pair(left, right) => [left, between, right].concat(),
        }
    }
}

/// Null if the folder lacks the file.
pub(super) fn settings(folder: &Path, name: &str) -> Result<Value, Error> {
    Ok(optional(read_json(&folder.join(name)))?.unwrap_or_default())
}

fn template(folder: &Path, config: &Value) -> Result<Option<String>, Error> {
    if let Some(text) = optional(read_text(&folder.join("chat_template.jinja")))? {
        return Ok(Some(text));
    }
    let separate = settings(folder, "chat_template.json")?;
    let mut named = [config, &separate].into_iter().flat_map(|file| one_or_many(&file["chat_template"]));
    let text = named.find_map(|each| if each["name"] == "default" { &each["template"] } else { each }.as_str());
    Ok(text.map(String::from))
}

fn describe_sampling(generation: &Value, keys: &mut Metadata) {
    let names =
        [("temperature", "temp"), ("top_p", "top_p"), ("min_p", "min_p"), ("repetition_penalty", "penalty_repeat")];
    for (theirs, ours) in names {
        if let Some(value) = generation[theirs].as_f64() {
            keys.set(format!("general.sampling.{ours}"), value as f32);
        }
    }
    if let Some(top_k) = generation["top_k"].as_i64().and_then(|top_k| i32::try_from(top_k).ok()) {
        keys.set("general.sampling.top_k", top_k);
    }
    if generation["do_sample"] == false {
        keys.set("general.sampling.temp", 0.0);
    }
}

/// The steps of a pipeline stage, which is nothing, one step or a `Sequence` of them.
pub(super) fn steps(stage: &Value) -> impl Iterator<Item = &Value> {
    let list = ["normalizers", "pretokenizers", "processors"].iter().find_map(|key| stage.get(key));
    one_or_many(list.unwrap_or(stage)).iter()
}

fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(many) => many,
        one => std::slice::from_ref(one),
    }
}

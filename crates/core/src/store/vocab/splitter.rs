//! How byte-level vocabularies cut text into words. The patterns are those of the models' own tokenizer.json.

use super::unsupported;
use crate::store::Error;

pub(crate) struct Splitter {
    /// Its names in `tokenizer.ggml.pre`.
    pub names: &'static [&'static str],
    /// What each of these matches is cut out in turn, before `words` applies.
    pub first_cuts: &'static [&'static str],
    /// Without [`SPACES`] at its end.
    pub words: &'static str,
    /// A word that is in the vocabulary is one token, whatever the merges say.
    pub whole_words: bool,
    /// For files from before `add_bos_token`, as in llama.cpp.
    pub adds_bos: bool,
}

/// How every splitter's pattern ends: a run of spaces leaves its last one to the next word.
pub(super) const SPACES: &str = r"|\s+(?!\S)|\s+";
pub(super) const DIGIT: &str = r"\p{N}";
pub(super) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+";
const LLAMA3: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const QWEN35: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+";
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
);
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
);
const KIMI: &str = concat!(
    r"\p{Han}+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
);
const DEEPSEEK: &str = concat!(
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"##,
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+",
);

const PLAIN: Splitter = Splitter { names: &[], first_cuts: &[], words: GPT2, whole_words: false, adds_bos: false };

pub(super) static SPLITTERS: [Splitter; 11] = [
    Splitter { names: &["gpt-2"], ..PLAIN },
    Splitter { names: &["smollm", "refact", "starcoder"], first_cuts: &[DIGIT], ..PLAIN },
    Splitter { names: &["llama-bpe", "llama3", "llama-v3"], words: LLAMA3, whole_words: true, adds_bos: true, ..PLAIN },
    Splitter { names: &["glm4", "glm5"], words: LLAMA3, whole_words: true, ..PLAIN },
    Splitter { names: &["dbrx", "smaug-bpe"], words: LLAMA3, ..PLAIN },
    Splitter { names: &["qwen2", "deepseek-r1-qwen"], words: QWEN2, ..PLAIN },
    Splitter { names: &["qwen35"], words: QWEN35, ..PLAIN },
    Splitter { names: &["tekken", "pixtral"], words: TEKKEN, whole_words: true, adds_bos: true, ..PLAIN },
    Splitter { names: &["gpt-4o", "llama4", "minimax-m2"], words: O200K, ..PLAIN },
    Splitter { names: &["kimi-k2"], words: KIMI, whole_words: true, ..PLAIN },
    Splitter {
        names: &["deepseek-v3", "joyai-llm"],
        first_cuts: &[r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+"],
        words: DEEPSEEK,
        ..PLAIN
    },
];

pub(super) fn named(name: &str) -> Result<&'static Splitter, Error> {
    SPLITTERS.iter().find(|splitter| splitter.names.contains(&name)).ok_or_else(|| unknown(name))
}

pub(super) fn unknown(found: &str) -> Error {
    let known: Vec<_> = SPLITTERS.iter().flat_map(|splitter| splitter.names).copied().collect();
    unsupported("pre-tokenizer", found, &known.join(", "))
}

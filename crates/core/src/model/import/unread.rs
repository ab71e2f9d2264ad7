//! Refuses a `config.json` for a setting that nothing has read, unless that is known to leave the answer as it is.

use serde_json::Value;

use super::Config;
use crate::store::Error;

/// These change the answer unless they are true. Any other changes nothing if it is false, zero or empty.
const NEUTRAL_IF_TRUE: &str = "attn_output_gate is_causal mrope_interleaved use_rope";

/// A star stands for any text.
const HARMLESS: [&str; 5] = [
    // Where the model came from, and how it is loaded.
    "_* *_version *_name *dtype architectures attn_implementation auto_map is_llama_config is_decoder \
     language_model_only model_type unsloth* transformers* torchscript use_bfloat16 use_cache *_plan output_* \
     return_dict* cache_implementation chunk_size_feed_forward",
    // Training.
    "*dropout* *_pdrop *loss* initializer_* gradient_checkpointing neftune_noise_alpha pretraining_tp id2label label2id \
     num_labels router_jitter_noise",
    // Tokens and sampling, which other files tell.
    "*_token_id *_token_ids *_token_index *_penalty do_sample max_length min_length model_max_length seq_length \
     max_sequence_length num_beam* num_return_sequences temperature top_k top_p typical_p tokenizer_*",
    // The tensors tell these, or they belong to a part that is read apart or not at all.
    "decoder_sparse_step mlp_only_layers max_window_layers mtp* num_nextn_predict_layers vision_* perceiver_config \
     audio_config pixel_shuffle_factor resampler_* scale_factor ple_* ngram_vocab_size_base split_ngram_parts \
     make_ngram_vocab_size_divisible_by seed",
    // For other kinds of rope scaling than the model's, or unknown to transformers.
    "attention_factor attn_factor beta_fast beta_slow extrapolation_factor factor finetuned *_freq_factor \
     original_max_position_embeddings truncate",
];

pub(super) fn refuse_unread(config: &Config) -> Result<(), Error> {
    for (key, value) in config.unread() {
        let is_harmless = match value {
            Value::Null => true,
            _ if NEUTRAL_IF_TRUE.split(' ').any(|name| name == key) => *value == true,
            Value::Array(kinds) if key == "layer_types" => kinds.iter().all(|kind| kind == "full_attention"),
            _ => is_off(value) || HARMLESS.iter().flat_map(|names| names.split(' ')).any(|name| matches(name, key)),
        };
        if !is_harmless {
            return Err(Error::unapplied(key, value, "if it has no effect, take it out of config.json"));
        }
    }
    Ok(())
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        _ => *value == false || *value == "" || value.as_f64() == Some(0.0),
    }
}

fn matches(pattern: &str, key: &str) -> bool {
    let text = pattern.trim_matches('*');
    match (pattern.starts_with('*'), pattern.ends_with('*')) {
        (true, true) => key.contains(text),
        (true, false) => key.ends_with(text),
        (false, true) => key.starts_with(text),
        (false, false) => key == text,
    }
}

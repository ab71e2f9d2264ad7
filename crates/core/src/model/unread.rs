//! Refuses a GGUF for a setting that nothing has read, unless that is known to leave the answer as it is.

use crate::layers::Builder;
use crate::store::{Error, Value};

/// Without the family's name. One that ends in a dot stands for all that start with it.
const HARMLESS: &[&str] = &[
    // The tensors tell these, or the model has no part that they could apply to.
    "attention.layer_norm_epsilon",
    "attention.value_length",
    "attention.value_length_swa",
    "embedding_length_per_layer_input",
    "expert_feed_forward_length",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "expert_weights_norm",
    "feed_forward_length",
    "full_attention_interval",
    "leading_dense_block_count",
    "ple.",
    "rope.freq_base_swa",
    "vocab_size",
    // For other kinds of scaling than the model's.
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
    // Both llama.cpp and transformers ignore what converters copy to here.
    "rope.scaling.yarn_attn_factor",
];

/// These change nothing as long as they are 1.
const NEUTRAL_AT_ONE: &[&str] = &[
    "expert_gating_func",
    "expert_group_count",
    "expert_group_used_count",
    "expert_weights_scale",
    "interleave_moe_layer_step",
    "rope.scaling.yarn_ext_factor",
];

pub(super) fn refuse_unread(builder: &Builder, context_length: usize) -> Result<(), Error> {
    // The weights of such a file are stored rotated.
    if let Some((key, value)) = builder.metadata().starting_with("prism.hadamard.").next() {
        return Err(Error::unapplied(key, value, OTHER_FILE));
    }
    for (whole_key, key, value) in builder.unread() {
        let is_listed = |name: &&str| *name == key || (name.ends_with('.') && key.starts_with(name));
        let is_harmless = match (key, value) {
            // In Granite's files, this is the switch for rope.
            ("rope.scaling.finetuned", is_on) => *is_on == Value::Bool(true) || !whole_key.starts_with("granite"),
            _ if HARMLESS.iter().any(is_listed) => true,
            ("attention.causal", causal) => *causal == Value::Bool(true),
            ("attention.rope_pattern", Value::List(uses_rope)) => !uses_rope.contains(&Value::Bool(false)),
            ("attention.sliding_window", window) if window.number() >= Some(context_length as f32) => true,
            ("rope.section_order", order) => *order == "tyxz".into(),
            _ => is_off(value) || (NEUTRAL_AT_ONE.contains(&key) && value.number() == Some(1.0)),
        };
        if !is_harmless {
            return Err(Error::unapplied(whole_key, value, OTHER_FILE));
        }
    }
    Ok(())
}

const OTHER_FILE: &str = "choose a file without it";

fn is_off(value: &Value) -> bool {
    match value {
        Value::List(items) => items.iter().all(is_off),
        _ => *value == Value::Bool(false) || value.number() == Some(0.0),
    }
}

//! gpt-oss: every other layer slides, attention has sinks, and nearly every matrix has a bias.

use serde_json::json;
use strata_kernels::Activation;

use super::decoder::{DecoderLayer, Mixer, slides};
use super::import::{Config, Names};
use super::{AnyLayer, Family, Import};
use crate::layers::{AttentionOptions, Builder, MoeOptions};
use crate::store::Error;

pub const MOE: Family =
    Family { complete_config, import_settings, import_tensors, ..Family::new("gpt-oss", "gpt_oss", layer) };

/// GGUF has no key for it.
const LIMIT: f32 = 7.0;

const TENSORS: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("self_attn.o_proj.bias", "attn_output.bias"),
    ("self_attn.sinks", "attn_sinks"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.router.bias", "ffn_gate_inp.bias"),
    ("mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias"),
    ("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
];

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let options = AttentionOptions {
        qkv_biases: true,
        output_bias: true,
        sinks: true,
        slides: slides(builder, 2)?,
        unrounded_yarn: true,
        ..Default::default()
    };
    let attention = Mixer::attention(builder, options)?;
    let experts = MoeOptions { has_biases: true, ..MoeOptions::with(Activation::OffsetSilu { limit: LIMIT }) };
    DecoderLayer::pre_norm(builder, attention, "post_attention_norm", experts)
}

fn complete_config(config: &mut Config) -> Result<(), Error> {
    config.defaults(json!({"sliding_window": 128, "head_dim": 64, "rope_theta": 150_000.0, "truncate": true}));
    config.alias("intermediate_size", "moe_intermediate_size");
    config.alias("experts_per_token", "num_experts_per_tok");
    config.ignore("initial_context_length");
    config.only_these(json!({"attention_bias": true, "swiglu_limit": LIMIT}))
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    import.window()?;
    import.sliding_layers()
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    import.rename(&[TENSORS])?;
    // Checkpoints in floats have a row for each input.
    for stem in ["ffn_gate_up_exps", "ffn_down_exps"] {
        import.arrange(stem, |_, stack| Ok(if stack.format.is_float() { stack.transposed() } else { Some(stack) }))?;
    }
    import.split("ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], |_, both| {
        Ok(both.every_second_row(0).zip(both.every_second_row(1)).map(Into::into))
    })?;
    import.split("ffn_gate_up_exps.bias", ["ffn_gate_exps.bias", "ffn_up_exps.bias"], |_, both| {
        let shape = [both.rows(), both.cols() / 2];
        let column = both.clone().reshaped(&[both.rows() * both.cols(), 1]);
        let half = |which| column.as_ref()?.every_second_row(which)?.reshaped(&shape);
        Ok(half(0).zip(half(1)).map(Into::into))
    })
}

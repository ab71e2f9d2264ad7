//! Gemma 3's text model: most layers slide, and each block's output is normed too.

use serde_json::{Map, Value, json};
use strata_kernels::Activation;

use super::decoder::{DecoderLayer, FeedForward, Mixer, slides};
use super::import::{Config, Names};
use super::{AnyLayer, Family, Import, Scales};
use crate::layers::{AttentionOptions, Builder, MoeOptions, Positions, QkNorm, Residual};
use crate::store::Error;

pub const TEXT: Family =
    Family { complete_config, import_settings, import_tensors, scales, ..Family::new("gemma3", "gemma3", layer) };

/// The one size whose scores are not scaled by its heads' size. llama.cpp's files do not say so.
const LAYERS_OF_27B: usize = 62;

pub const TENSORS: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let mut options = attention_options(builder)?;
    if builder.size("block_count")? == LAYERS_OF_27B {
        options.scale = Some((builder.size("attention.head_count")? as f32 / builder.hidden as f32).sqrt());
    }
    Ok(Box::new(DecoderLayer {
        ngrams: None,
        mixer_residual: Residual::sandwich(builder, "attn_norm", "post_attention_norm")?,
        mixer: Mixer::attention(builder, options)?,
        ffn_residual: Residual::sandwich(builder, "ffn_norm", "post_ffw_norm")?,
        ffn: FeedForward::new(builder, MoeOptions::with(Activation::Gelu))?,
    }))
}

pub fn attention_options(builder: &Builder) -> Result<AttentionOptions, Error> {
    let slides = slides(builder, 6)?;
    let positions = if slides { Positions::LocalRope } else { Positions::Rope };
    Ok(AttentionOptions { positions, slides, qk_norm: Some(QkNorm::EachHead), ..Default::default() })
}

pub fn scales(builder: &Builder) -> Result<Scales, Error> {
    let logit_cap = builder.get("final_logit_softcapping")?.filter(|&cap| cap > 0.0);
    Ok(Scales { embedding: (builder.hidden as f32).sqrt(), logit_divisor: 1.0, logit_cap })
}

/// The published configs with a vision encoder leave out whatever has its default.
fn complete_config(config: &mut Config) -> Result<(), Error> {
    complete_gemma_config(config)?;
    config.defaults(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096,
    }));
    config.ignore("mm_tokens_per_image");
    Ok(())
}

pub fn complete_gemma_config(config: &mut Config) -> Result<(), Error> {
    config.flatten("full_attention");
    if let Some(mut local) = config.get::<Map<String, Value>>("sliding_attention")? {
        config.set("rope_local_base_freq", local.remove("rope_theta"));
        if local.values().any(|kind| kind != "default") {
            return Err(config.invalid("sliding_attention", "a rope without scaling for Strata to run it"));
        }
    }
    config.defaults(json!({
        "head_dim": 256, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
        "tie_word_embeddings": true,
    }));
    config.only("hidden_activation", "gelu_pytorch_tanh")?;
    config.set("hidden_act", Value::Null);
    Ok(())
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    import.copy::<u32>(&[("sliding_window_pattern", "attention.sliding_window_pattern")])?;
    import_gemma_settings(import)?;
    let scalar: f32 = import.config.require("query_pre_attn_scalar")?;
    import.set("attention.scale", scalar.sqrt().recip());
    Ok(())
}

pub fn import_gemma_settings(import: &mut Import) -> Result<(), Error> {
    import.window()?;
    import.sliding_layers()?;
    import.copy::<f32>(&[
        ("rope_local_base_freq", "rope.freq_base_swa"),
        ("final_logit_softcapping", "final_logit_softcapping"),
    ])
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    import.rename(&[TENSORS])?;
    import.edit_values(|stem| stem.contains("norm"), |weight| weight + 1.0);
    Ok(())
}

//! GLM-4.5, 4.6 and 4.7: DeepSeek-V3's experts, with grouped-query attention.

use serde_json::json;

use super::decoder::{DecoderLayer, Mixer};
use super::import::{Config, Names};
use super::{AnyLayer, Family, deepseek_v3};
use crate::layers::{AttentionOptions, Builder, MoeOptions, QkNorm};
use crate::store::Error;

pub const MOE: Family = Family {
    complete_config,
    import_settings: deepseek_v3::import_expert_settings,
    import_tensors: |import| import.rename(&[TENSORS, deepseek_v3::TENSORS]),
    ..Family::new("glm4moe", "glm4_moe", layer)
};

const TENSORS: Names = &[("post_attention_layernorm", "post_attention_norm")];

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let qk_norm = builder.find("attn_q_norm").map(|_| QkNorm::EachHead);
    let qkv_biases = builder.find("attn_q.bias").is_some();
    let attention = Mixer::attention(builder, AttentionOptions { qk_norm, qkv_biases, ..Default::default() })?;
    DecoderLayer::pre_norm(builder, attention, "post_attention_norm", MoeOptions::STEERED)
}

fn complete_config(config: &mut Config) -> Result<(), Error> {
    config.defaults(json!({"partial_rotary_factor": 0.5}));
    // The tensors tell these.
    config.ignore("attention_bias use_qk_norm");
    Ok(())
}

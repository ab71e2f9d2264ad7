//! GLM-5.3-Flash's text model: DeepSeek-V4's streams, mostly Kimi Delta Attention, and sparse latent attention without
//! rope.

use serde_json::json;

use super::decoder::Mixer;
use super::import::{Config, Names};
use super::{AnyLayer, Family, Import, deepseek_v3, deepseek_v4};
use crate::layers::{Builder, Kda, Mla, Residual};
use crate::store::Error;

pub const MOE: Family = Family {
    complete_config,
    import_settings,
    import_tensors,
    head: Some(|builder| Residual::mixed(builder, None, "output_norm")),
    ..Family::new("glm5-next", "glm5_next", layer)
};

const SIZES: Names = &[
    ("linear_head_dim", "kda.head_dim"),
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("index_kpool", "attention.indexer.kpool"),
];

/// From the names in `linear_attn_config` to those of transformers.
const LINEAR_SETTINGS: Names = &[
    ("num_heads", "linear_num_heads"),
    ("head_dim", "linear_head_dim"),
    ("short_conv_kernel_size", "linear_conv_kernel_dim"),
    ("gate_lower_bound", "linear_lower_bound"),
];

const TENSORS: Names = &[
    ("self_attn.q_conv1d", "ssm_conv1d_q"),
    ("self_attn.k_conv1d", "ssm_conv1d_k"),
    ("self_attn.v_conv1d", "ssm_conv1d_v"),
    ("self_attn.f_a_proj", "ssm_f_a"),
    ("self_attn.f_b_proj", "ssm_f_b"),
    ("self_attn.g_a_proj", "ssm_g_a"),
    ("self_attn.g_b_proj", "ssm_g_b"),
    ("self_attn.b_proj", "ssm_beta"),
    ("self_attn.A_log", "ssm_a"),
    ("self_attn.dt_bias", "ssm_dt.bias"),
    ("self_attn.o_norm", "ssm_norm"),
    ("self_attn.indexer.wq_b", "indexer.attn_q_b"),
    ("self_attn.indexer.wk", "indexer.attn_k"),
    ("self_attn.indexer.k_norm", "indexer.k_norm"),
    ("self_attn.indexer.k_norm.bias", "indexer.k_norm.bias"),
    ("self_attn.indexer.weights_proj", "indexer.proj"),
    ("self_attn.indexer.index_kpool_compress_gate", "indexer_compressor_gate"),
    ("self_attn.indexer.index_kpool_compress_ape", "indexer_compressor_ape"),
];

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let mixer = if builder.of_layer("attention.head_count_kv")? == Some(0usize) {
        Mixer::Kda(Kda::new(builder)?)
    } else {
        Mixer::Mla(Mla::new(builder, true)?)
    };
    deepseek_v4::in_streams(builder, mixer)
}

fn complete_config(config: &mut Config) -> Result<(), Error> {
    deepseek_v3::complete_config(config)?;
    let linear: serde_json::Value = config.get("linear_attn_config")?.unwrap_or_default();
    for &(from, to) in LINEAR_SETTINGS {
        if let Some(value) = linear.get(from) {
            config.set(to, value.clone());
        }
    }
    config.defaults(json!({"linear_lower_bound": -5.0}));
    config.only("linear_num_heads", config.size("num_attention_heads")?)?;
    config.only_each("indexer_types", "full")?;
    config.only_these(json!({
        "mhc": true, "mla_use_nope": true, "qk_rope_head_dim": 0, "index_kpool_compress": true,
        "index_kpool_always_select_tail": true,
    }))
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    deepseek_v4::import_stream_settings(import)?;
    deepseek_v3::import_mla_settings(import)?;
    import.copy::<u32>(SIZES)?;
    import.copy::<f32>(&[("linear_lower_bound", "kda.gate_lower_bound")])?;
    let kinds = import.config.layer_kinds("layer_types", &["linear_attention", "deepseek_sparse_attention"])?;
    import.set("attention.head_count_kv", kinds);
    Ok(())
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    import.rename(&[TENSORS, deepseek_v3::TENSORS, deepseek_v4::STREAM_TENSORS])?;
    import.edit_values(|stem| stem == "ssm_a", |log| -log.exp());
    deepseek_v3::split_up_projection(import)
}

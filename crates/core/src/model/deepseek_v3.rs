//! DeepSeek-V3, and Kimi K2 and GLM-4.7-Flash after it: latent attention, and a router that a bias steers.

use serde_json::json;

use super::decoder::{DecoderLayer, Mixer};
use super::import::{Config, Names};
use super::{AnyLayer, Family, Import};
use crate::layers::{Builder, Mla, MoeOptions};
use crate::store::{Error, Tensor};

pub const MOE: Family =
    Family { complete_config, import_settings, import_tensors, ..Family::new("deepseek2", "deepseek_v3", layer) };

pub const KIMI_K2: Family = Family { model_type: "kimi_k2", ..MOE };

pub const GLM4_MOE_LITE: Family = Family { model_type: "glm4_moe_lite", ..MOE };

const EXPERT_SIZES: Names = &[
    ("n_routed_experts", "expert_count"),
    ("n_shared_experts", "expert_shared_count"),
    ("n_group", "expert_group_count"),
    ("topk_group", "expert_group_used_count"),
    ("first_k_dense_replace", "leading_dense_block_count"),
];

const MLA_SIZES: Names = &[
    ("q_lora_rank", "attention.q_lora_rank"),
    ("kv_lora_rank", "attention.kv_lora_rank"),
    ("kv_lora_rank", "attention.value_length"),
    ("v_head_dim", "attention.value_length_mla"),
    ("qk_rope_head_dim", "rope.dimension_count"),
];

pub const TENSORS: Names = &[
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
];

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let attention = Mixer::Mla(Mla::new(builder, false)?);
    DecoderLayer::pre_norm(builder, attention, "ffn_norm", MoeOptions::STEERED)
}

pub fn complete_config(config: &mut Config) -> Result<(), Error> {
    // These two follow from the sizes of a head's parts.
    config.set("head_dim", config.size("v_head_dim")?);
    config.ignore("qk_head_dim");
    config.only("rope_interleave", true)
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    import_expert_settings(import)?;
    import_mla_settings(import)?;
    if let Some(all_dim) = import.config.get::<f32>("mscale_all_dim")?.filter(|&factor| factor != 0.0) {
        if import.config.get("mscale")? != Some(all_dim) {
            return Err(import.config.invalid("mscale", "equal to mscale_all_dim for Strata to run it"));
        }
        import.set("rope.scaling.yarn_log_multiplier", 0.1 * all_dim);
    }
    Ok(())
}

/// As every family spells them that has taken its experts from here.
pub fn import_expert_settings(import: &mut Import) -> Result<(), Error> {
    import.copy::<u32>(EXPERT_SIZES)?;
    import.copy::<f32>(&[("routed_scaling_factor", "expert_weights_scale")])?;
    let config = &import.config;
    // The tensors tell the first, and the others are for training or for other servers.
    config.ignore("mlp_layer_types aux_loss_alpha seq_aux ep_size moe_router_dtype");
    config.only_these(json!({"topk_method": "noaux_tc", "moe_layer_freq": 1}))?;
    let function: u32 = match config.get::<String>("scoring_func")?.as_deref() {
        None | Some("sigmoid") => 2,
        Some("sqrtsoftplus") => 4,
        Some(_) => return Err(config.invalid("scoring_func", "sigmoid or sqrtsoftplus for Strata to run it")),
    };
    import.set("expert_gating_func", function);
    Ok(())
}

pub fn import_mla_settings(import: &mut Import) -> Result<(), Error> {
    import.copy::<u32>(MLA_SIZES)?;
    let turned = import.config.require::<u16>("qk_rope_head_dim")?;
    let with_turned = |key| import.config.size(key).map(|size| size as u32 + u32::from(turned));
    let key_dim = with_turned("qk_nope_head_dim")?;
    let latent_dim = with_turned("kv_lora_rank")?;
    import.set("attention.key_length_mla", key_dim);
    import.set("attention.key_length", latent_dim);
    import.set("attention.head_count_kv", 1u32);
    Ok(())
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    import.rename(&[TENSORS])?;
    split_up_projection(import)
}

/// GGUF keeps the keys' half apart from the values', and turned around for the queries.
pub fn split_up_projection(import: &mut Import) -> Result<(), Error> {
    import.split("attn_kv_b", ["attn_k_b", "attn_v_b"], |config, both| {
        let heads = config.size("num_attention_heads")?;
        let key_dim = config.size("qk_nope_head_dim")?;
        let stride = key_dim + config.size("v_head_dim")?;
        let half = |start: usize, end: usize| -> Option<Tensor> {
            let rows = both.select((0..heads).map(|head| head * stride + start..head * stride + end));
            rows.reshaped(&[heads, end - start, both.cols()]).filter(|_| both.rows() == heads * stride)
        };
        Ok(half(0, key_dim).and_then(|keys| keys.transposed()).zip(half(key_dim, stride)).map(Into::into))
    })
}

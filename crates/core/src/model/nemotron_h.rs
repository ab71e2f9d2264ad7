//! Nemotron 3: each layer is one block, of Mamba-2, of attention without rope, or of experts without gates.

use serde_json::json;
use strata_kernels::{Activation, Device};

use super::decoder::Mixer;
use super::import::{Config, Names};
use super::{AnyLayer, Family, Import, Layer, deepseek_v3};
use crate::layers::{AttentionOptions, Builder, ForwardContext, Mamba, Moe, MoeOptions, Positions, Residual};
use crate::store::Error;

pub const MOE: Family =
    Family { complete_config, import_settings, import_tensors, ..Family::new("nemotron_h_moe", "nemotron_h", layer) };

const SIZES: Names = &[
    ("conv_kernel", "ssm.conv_kernel"),
    ("ssm_state_size", "ssm.state_size"),
    ("n_groups", "ssm.group_count"),
    ("mamba_num_heads", "ssm.time_step_rank"),
    ("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("moe_latent_size", "moe_latent_size"),
];

/// From the names in a list of the layers to the letters of a pattern.
const KINDS: Names =
    &[("mamba", "M"), ("linear_attention", "M"), ("attention", "*"), ("full_attention", "*"), ("moe", "E")];

const TENSORS: Names = &[
    ("embeddings", "token_embd"),
    ("norm_f", "output_norm"),
    ("norm", "attn_norm"),
    ("mixer.in_proj", "ssm_in"),
    ("mixer.conv1d", "ssm_conv1d"),
    ("mixer.conv1d.bias", "ssm_conv1d.bias"),
    ("mixer.dt_bias", "ssm_dt.bias"),
    ("mixer.A_log", "ssm_a"),
    ("mixer.D", "ssm_d"),
    ("mixer.norm", "ssm_norm"),
    ("mixer.out_proj", "ssm_out"),
    ("mixer.q_proj", "attn_q"),
    ("mixer.k_proj", "attn_k"),
    ("mixer.v_proj", "attn_v"),
    ("mixer.o_proj", "attn_output"),
    ("mixer.gate", "ffn_gate_inp"),
    ("mixer.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mixer.experts.up_proj", "ffn_up_exps"),
    ("mixer.experts.down_proj", "ffn_down_exps"),
    ("mixer.shared_experts.up_proj", "ffn_up_shexp"),
    ("mixer.shared_experts.down_proj", "ffn_down_shexp"),
    ("mixer.fc1_latent_proj", "ffn_latent_down"),
    ("mixer.fc2_latent_proj", "ffn_latent_up"),
];

struct NemotronLayer {
    residual: Residual,
    block: Block,
}

enum Block {
    Mixer(Box<Mixer>),
    Moe(Box<Moe>),
}

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    builder.ignore(&["rope.dimension_count", "rope.freq_base"]);
    let has = |key| builder.of_layer::<usize>(key).map(|size| size > Some(0));
    let block = if has("feed_forward_length")? {
        let options = MoeOptions { is_steered: true, ..MoeOptions::with(Activation::Relu) };
        Block::Moe(Moe::new(builder, options)?.into())
    } else if has("attention.head_count_kv")? {
        let options = AttentionOptions { positions: Positions::None, ..Default::default() };
        Block::Mixer(Mixer::attention(builder, options)?.into())
    } else {
        Block::Mixer(Mixer::Mamba(Mamba::new(builder)?).into())
    };
    Ok(Box::new(NemotronLayer { residual: Residual::pre_norm(builder, "attn_norm")?, block }))
}

impl<D: Device> Layer<D> for NemotronLayer {
    fn forward(&self, cx: &ForwardContext<D>, x: &mut D::Buffer) {
        self.residual.apply(cx, x, |normed| match &self.block {
            Block::Mixer(mixer) => mixer.forward(cx, normed),
            Block::Moe(moe) => moe.forward(cx, normed),
        });
    }
}

fn complete_config(config: &mut Config) -> Result<(), Error> {
    config.alias("layers_block_type", "layer_types");
    if let Some(kinds) = config.get::<Vec<String>>("layer_types")? {
        let letter = |kind: &String| KINDS.iter().find(|(name, _)| name == kind).map_or("-", |(_, letter)| letter);
        config.set("hybrid_override_pattern", String::from_iter(kinds.iter().map(letter)));
    }
    config.set("num_hidden_layers", config.require::<String>("hybrid_override_pattern")?.len());
    config.alias("layer_norm_epsilon", "rms_norm_eps");
    // For training, or for how other engines compute the same.
    config.ignore(
        "norm_eps expand chunk_size time_step_min time_step_max time_step_floor rescale_prenorm_residual \
         residual_in_fp32 use_mamba_kernels num_logits_to_keep moe_shared_expert_overlap",
    );
    config.only_these(json!({
        "mamba_hidden_act": "silu", "mlp_hidden_act": "relu2", "use_conv_bias": true,
        "time_step_limit": [0.0, {"__float__": "Infinity"}],
    }))
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    // llama.cpp wants it under both names.
    import.copy::<f32>(&[("rms_norm_eps", "attention.layer_norm_epsilon")])?;
    deepseek_v3::import_expert_settings(import)?;
    import.copy::<u32>(SIZES)?;
    let config = &import.config;
    let pattern: String = config.require("hybrid_override_pattern")?;
    if !pattern.chars().all(|letter| "M*E".contains(letter)) {
        return Err(config.invalid("hybrid_override_pattern", "made of M, * and E for Strata to run it"));
    }
    let by_layer = |kind: char, key| -> Result<Vec<u32>, Error> {
        let size = config.size(key)? as u32;
        Ok(pattern.chars().map(|letter| if letter == kind { size } else { 0 }).collect())
    };
    let kv_heads = by_layer('*', "num_key_value_heads")?;
    let widths = by_layer('E', "moe_intermediate_size")?;
    let inner = config.size("mamba_num_heads")? * config.size("mamba_head_dim")?;
    import.set("attention.head_count_kv", kv_heads);
    import.set("feed_forward_length", widths);
    import.set("ssm.inner_size", u32::try_from(inner).unwrap_or(u32::MAX));
    Ok(())
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    import.rename(&[TENSORS])?;
    import.edit_values(|stem| stem == "ssm_a", |log| -log.exp());
    for (stem, rows) in [("ssm_a", "mamba_num_heads"), ("ssm_d", "mamba_num_heads"), ("ssm_norm", "n_groups")] {
        import.arrange(stem, |config, vector| {
            let shape = [config.size(rows)?, vector.cols() / config.size(rows)?];
            Ok(vector.reshaped(&shape))
        })?;
    }
    import.arrange("ssm_conv1d", |_, taps| {
        let shape = [taps.rows(), taps.cols()];
        Ok(taps.reshaped(&shape))
    })
}

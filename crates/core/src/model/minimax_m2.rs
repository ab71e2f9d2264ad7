//! MiniMax-M2: queries and keys are normed across all heads, and a bias steers the router.

use serde_json::json;

use super::decoder::{DecoderLayer, Mixer};
use super::import::{Config, Names};
use super::{AnyLayer, Family, Import, llama};
use crate::layers::{AttentionOptions, Builder, MoeOptions, QkNorm};
use crate::store::Error;

pub const MOE: Family = Family {
    complete_config,
    import_settings,
    import_tensors: |import| import.rename(&[TENSORS, llama::MIXTRAL_TENSORS]),
    ..Family::new("minimax-m2", "minimax_m2", layer)
};

const TENSORS: Names = &[("block_sparse_moe.e_score_correction_bias", "exp_probs_b.bias")];

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let options = AttentionOptions { qk_norm: Some(QkNorm::AllHeads), ..Default::default() };
    let attention = Mixer::attention(builder, options)?;
    DecoderLayer::pre_norm(builder, attention, "ffn_norm", MoeOptions::STEERED)
}

fn complete_config(config: &mut Config) -> Result<(), Error> {
    config.defaults(json!({"head_dim": 128, "rope_theta": 5e6}));
    config.alias("intermediate_size", "moe_intermediate_size");
    // For layers that these models do not have.
    config.ignore(
        "use_mtp num_mtp_modules mlp_intermediate_size shared_moe_mode layernorm_full_attention_beta \
         layernorm_linear_attention_beta layernorm_mlp_beta",
    );
    config.only_each("attn_type_list", 1)?;
    config.only_these(json!({
        "use_qk_norm": true, "qk_norm_type": "per_layer", "scoring_func": "sigmoid", "use_routing_bias": true,
    }))
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    import.set("expert_gating_func", 2u32);
    import.copy::<u32>(&[("rotary_dim", "rope.dimension_count")])
}

//! DeepSeek-V4: four residual streams, and attention over a window and a compressed past.

use serde_json::json;
use strata_kernels::Activation;

use super::decoder::{DecoderLayer, FeedForward, Mixer};
use super::import::{Config, Names};
use super::{AnyLayer, Family, Import, deepseek_v3};
use crate::layers::{Builder, CompressedAttention, MoeOptions, Residual, StreamWeights};
use crate::store::Error;

pub const MOE: Family = Family {
    complete_config,
    import_settings,
    import_tensors: |import| import.rename(&[TENSORS, STREAM_TENSORS]),
    head: Some(head),
    ..Family::new("deepseek4", "deepseek_v4", layer)
};

const SIZES: Names = &[
    ("qk_rope_head_dim", "rope.dimension_count"),
    ("q_lora_rank", "attention.q_lora_rank"),
    ("o_groups", "attention.output_group_count"),
    ("o_lora_rank", "attention.output_lora_rank"),
    ("num_hash_layers", "hash_layer_count"),
];

const SHARED_SIZES: Names = &[
    ("hc_mult", "hyper_connection.count"),
    ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"),
    ("index_n_heads", "attention.indexer.head_count"),
    ("index_head_dim", "attention.indexer.key_length"),
    ("index_topk", "attention.indexer.top_k"),
];

pub const STREAM_TENSORS: Names = &[
    ("hc_attn_fn", "hc_attn_fn"),
    ("hc_attn_base", "hc_attn_base"),
    ("hc_attn_scale", "hc_attn_scale"),
    ("hc_ffn_fn", "hc_ffn_fn"),
    ("hc_ffn_base", "hc_ffn_base"),
    ("hc_ffn_scale", "hc_ffn_scale"),
];

const TENSORS: Names = &[
    ("embed", "token_embd"),
    ("head", "output"),
    ("hc_head_fn", "output_hc_fn"),
    ("hc_head_base", "output_hc_base"),
    ("hc_head_scale", "output_hc_scale"),
    ("attn_norm", "attn_norm"),
    ("attn.wq_a", "attn_q_a"),
    ("attn.q_norm", "attn_q_a_norm"),
    ("attn.wq_b", "attn_q_b"),
    ("attn.wkv", "attn_kv"),
    ("attn.kv_norm", "attn_kv_a_norm"),
    ("attn.attn_sink", "attn_sinks"),
    ("attn.wo_a", "attn_output_a"),
    ("attn.wo_b", "attn_output_b"),
    ("attn.compressor.wkv", "attn_compressor_kv"),
    ("attn.compressor.wgate", "attn_compressor_gate"),
    ("attn.compressor.ape", "attn_compressor_ape"),
    ("attn.compressor.norm", "attn_compressor_norm"),
    ("attn.indexer.wq_b", "indexer.attn_q_b"),
    ("attn.indexer.weights_proj", "indexer.proj"),
    ("attn.indexer.compressor.wkv", "indexer_compressor_kv"),
    ("attn.indexer.compressor.wgate", "indexer_compressor_gate"),
    ("attn.indexer.compressor.ape", "indexer_compressor_ape"),
    ("attn.indexer.compressor.norm", "indexer_compressor_norm"),
    ("ffn_norm", "ffn_norm"),
    ("ffn.gate", "ffn_gate_inp"),
    ("ffn.gate.bias", "exp_probs_b.bias"),
    ("ffn.gate.tid2eid", "ffn_gate_tid2eid"),
    ("ffn.experts.w1", "ffn_gate_exps"),
    ("ffn.experts.w2", "ffn_down_exps"),
    ("ffn.experts.w3", "ffn_up_exps"),
    ("ffn.shared_experts.w1", "ffn_gate_shexp"),
    ("ffn.shared_experts.w2", "ffn_down_shexp"),
    ("ffn.shared_experts.w3", "ffn_up_shexp"),
];

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    builder.ignore(&["embedding_length_out"]);
    let attention = Mixer::Compressed(CompressedAttention::new(builder)?);
    in_streams(builder, attention)
}

/// A layer of this mixer and of clamped experts, both on mixed streams.
pub fn in_streams(builder: &mut Builder, mixer: Mixer) -> Result<Box<dyn AnyLayer>, Error> {
    let clamped = |key| -> Result<_, Error> {
        let limit = builder.of_layer(key)?.filter(|&limit| limit > 0.0);
        Ok(limit.map_or(Activation::Silu, |limit| Activation::ClampedSilu { limit }))
    };
    let activation = clamped("swiglu_clamp_exp")?;
    let dense_activation = clamped("swiglu_clamp_shexp")?;
    let mixer_weights = StreamWeights::new(builder, "hc_attn", false)?;
    let ffn_weights = StreamWeights::new(builder, "hc_ffn", false)?;
    Ok(Box::new(DecoderLayer {
        ngrams: None,
        mixer_residual: Residual::mixed(builder, Some(mixer_weights), "attn_norm")?,
        mixer,
        ffn_residual: Residual::mixed(builder, Some(ffn_weights), "ffn_norm")?,
        ffn: FeedForward::new(builder, MoeOptions { activation, dense_activation, ..MoeOptions::STEERED })?,
    }))
}

fn head(builder: &mut Builder) -> Result<Residual, Error> {
    let weights = StreamWeights::new(builder, "output_hc", true)?;
    Residual::mixed(builder, Some(weights), "output_norm")
}

fn complete_config(config: &mut Config) -> Result<(), Error> {
    config.defaults(json!({"scoring_func": "sqrtsoftplus", "num_key_value_heads": 1}));
    // The tensors tell it.
    config.ignore("expert_dtype");
    Ok(())
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    import_stream_settings(import)?;
    import.window()?;
    import.copy::<u32>(SIZES)?;
    import.copy::<Vec<u32>>(&[("compress_ratios", "attention.compress_ratios")])?;
    import.copy::<f32>(&[("compress_rope_theta", "attention.compress_rope_freq_base")])
}

/// Those of [`in_streams`], and of the indexer.
pub fn import_stream_settings(import: &mut Import) -> Result<(), Error> {
    deepseek_v3::import_expert_settings(import)?;
    import.copy::<u32>(SHARED_SIZES)?;
    import.copy::<f32>(&[("hc_eps", "hyper_connection.epsilon")])?;
    let limits = vec![import.config.get("swiglu_limit")?.unwrap_or(10f32); import.config.size("num_hidden_layers")?];
    import.set("swiglu_clamp_exp", limits.clone());
    import.set("swiglu_clamp_shexp", limits);
    Ok(())
}

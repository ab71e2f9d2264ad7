//! Qwen3.8-Flash-Next: Qwen3.5 with several residual streams, sparse attention and an n-gram table.

use strata_kernels::Activation;

use super::decoder::{DecoderLayer, FeedForward, Mixer};
use super::import::Names;
use super::{AnyLayer, Family, Import, qwen3_5};
use crate::layers::{AttentionOptions, Builder, DeltaNet, HeadOrder, MoeOptions, NGrams, QkNorm, Residual};
use crate::store::{Error, Tensor};

pub const EXP: Family = Family {
    import_settings,
    import_tensors,
    head: Some(|builder| Residual::hyper_connection_head(builder, "output_hc")),
    mtp_head: Some(|builder| Residual::hyper_connection_head(builder, "nextn.hc_head")),
    ..Family::new("qwen4exp", "qwen4_exp", layer)
};

const SIZES: Names = &[
    ("hc_count", "hyper_connection.count"),
    ("hc_lowrank", "hyper_connection.low_rank"),
    ("indexer_n_heads", "attention.indexer.head_count"),
    ("indexer_head_dim", "attention.indexer.key_length"),
    ("indexer_budget", "attention.indexer.top_k"),
    ("ngram_size", "ple.ngram_size"),
    ("heads_per_ngram", "ple.heads_per_ngram"),
    ("ple_conv_kernel_size", "ple.conv_kernel"),
];

/// The ends of the names of lists that checkpoints store as tensors.
const CONSTANTS: Names = &[
    (".layer_multipliers", "ple.layer_multipliers"),
    (".ngram_heads_offsets", "ple.head_offsets"),
    (".ngram_heads_vocab_sizes", "ple.head_vocab_sizes"),
];

const TENSORS: Names = &[
    ("hyper_connection_mixer.hc_norm", "output_hc_norm"),
    ("hyper_connection_mixer.input_mix_weight_down", "output_hc_down"),
    ("hyper_connection_mixer.input_mix_weight_up", "output_hc_up"),
    ("self_attn.indexer.index_qk_proj", "indexer.qk_proj"),
    ("self_attn.indexer.q_layernorm", "indexer.q_norm"),
    ("self_attn.indexer.k_layernorm", "indexer.k_norm"),
    ("attn_hyper_connection.hc_norm", "hc_attn_norm"),
    ("attn_hyper_connection.input_mix_weight_down", "hc_attn_down"),
    ("attn_hyper_connection.input_mix_weight_up", "hc_attn_up"),
    ("attn_hyper_connection.block_inject_weight", "hc_attn_inject"),
    ("mlp_hyper_connection.hc_norm", "hc_ffn_norm"),
    ("mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"),
    ("mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"),
    ("mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"),
    ("ple.ple_embedding.ngram_embedding", "per_layer_token_embd"),
    ("ple.key_proj", "ple_key"),
    ("ple.value_proj", "ple_value"),
    ("ple.conv1d", "ple_conv1d"),
    ("ple.norm_key", "ple_norm_key"),
    ("ple.norm_query", "ple_norm_query"),
    ("ple.norm_conv", "ple_norm_conv"),
    ("mtp.hyper_connection_mixer.hc_norm", "nextn.hc_head_norm"),
    ("mtp.hyper_connection_mixer.input_mix_weight_down", "nextn.hc_head_down"),
    ("mtp.hyper_connection_mixer.input_mix_weight_up", "nextn.hc_head_up"),
];

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let mixer = if qwen3_5::is_recurrent(builder)? {
        Mixer::DeltaNet(DeltaNet::new(builder, HeadOrder::Tiled, Activation::Sigmoid)?)
    } else {
        let options =
            AttentionOptions { qk_norm: Some(QkNorm::EachHead), gated: true, sparse: true, ..Default::default() };
        Mixer::attention(builder, options)?
    };
    Ok(Box::new(DecoderLayer {
        ngrams: NGrams::new(builder)?,
        mixer_residual: Residual::hyper_connection(builder, "hc_attn")?,
        mixer,
        ffn_residual: Residual::hyper_connection(builder, "hc_ffn")?,
        ffn: FeedForward::new(builder, MoeOptions::SWIGLU)?,
    }))
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    import.config.only("output_gate_type", "sigmoid")?;
    import.config.only("indexer_kv_heads", 1)?;
    import.copy::<u32>(SIZES)?;
    import.config.size("indexer_head_dim")?;
    let recurrent = qwen3_5::import_hybrid_settings(import)?;
    if let Some(ratio) = import.config.get::<i32>("indexer_compress_ratio")? {
        let ratios: Vec<_> = recurrent.iter().map(|&recurrent| if recurrent { 0 } else { ratio }).collect();
        import.set("attention.compress_ratios", ratios);
    }
    import_ngram_settings(import)
}

fn import_ngram_settings(import: &mut Import) -> Result<(), Error> {
    let config = &import.config;
    let layers: Vec<i32> = config.get("ple_layer_ids")?.unwrap_or_default();
    if layers.is_empty() {
        return Ok(());
    }
    let heads = config.size("ngram_size")?.saturating_sub(1).max(1) * config.size("heads_per_ngram")?;
    let row_width = config.size("ple_embed_dim")? / heads;
    let eos: serde_json::Value = config.get("eos_token_id")?.unwrap_or_default();
    import.set("ple.layers", Vec::from_iter(layers.iter().map(|id| id.saturating_sub(1))));
    import.set("embedding_length_per_layer_input", row_width as u32);
    if let Some(eos) = eos.get(0).unwrap_or(&eos).as_u64() {
        import.set("ple.eos_token_id", eos as u32);
    }
    for (ending, key) in CONSTANTS {
        if let Some((_, values)) = import.stored.constants.iter().find(|(name, _)| name.ends_with(ending)) {
            import.set(key, values.clone());
        }
    }
    Ok(())
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    let stored = &mut import.stored.tensors;
    let embedding = stored.remove("mtp.fc_embedding.weight");
    let hidden = stored.remove("mtp.fc_hidden.weight");
    if let (Some(embedding), Some(hidden)) = (embedding, hidden)
        && let Some(both) = side_by_side(embedding, hidden)
    {
        stored.insert("mtp.fc.weight".into(), both);
    }
    import.rename(&[TENSORS, qwen3_5::TENSORS])?;
    import.move_out_of_layer("per_layer_token_embd");
    qwen3_5::arrange_hybrid_tensors(import)?;

    let key_dim: usize = import.require("attention.indexer.key_length")?;
    import.split("indexer.qk_proj", ["indexer.q_proj", "indexer.k_proj"], |_, both| {
        let queries = both.rows().saturating_sub(key_dim);
        Ok((queries > 0).then(|| [0..queries, queries..both.rows()].map(|rows| both.select([rows]))))
    })?;
    import.arrange("ple_conv1d", |_, taps| {
        let shape = [taps.rows(), taps.cols()];
        Ok(taps.reshaped(&shape))
    })
}

fn side_by_side(left: Tensor, right: Tensor) -> Option<Tensor> {
    let rows = left.rows();
    let cols = left.cols();
    if right.rows() != rows {
        return None;
    }
    let stacked = Tensor::join(&[left, right])?;
    stacked.select((0..rows).flat_map(|row| [row..row + 1, rows + row..rows + row + 1])).reshaped(&[rows, 2 * cols])
}

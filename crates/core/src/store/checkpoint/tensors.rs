//! A checkpoint's tensors under GGUF's names and in GGUF's order. Nothing is read: each becomes a view.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use super::config::Config;
use crate::store::tensor::Edit;
use crate::store::{Error, Tensor};

const NAMES: &[(&str, &str)] = &[
    ("embed_tokens", "token_embd"),
    ("lm_head", "output"),
    ("norm", "output_norm"),
    ("hyper_connection_mixer.hc_norm", "output_hc_norm"),
    ("hyper_connection_mixer.input_mix_weight_down", "output_hc_down"),
    ("hyper_connection_mixer.input_mix_weight_up", "output_hc_up"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.indexer.index_qk_proj", "indexer.qk_proj"),
    ("self_attn.indexer.q_layernorm", "indexer.q_norm"),
    ("self_attn.indexer.k_layernorm", "indexer.k_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("block_sparse_moe.router", "ffn_gate_inp"),
    ("block_sparse_moe.router.layer", "ffn_gate_inp"),
    ("block_sparse_moe.input_linear", "ffn_gate_up_exps"),
    ("block_sparse_moe.output_linear", "ffn_down_exps"),
    ("block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("block_sparse_moe.experts.down_proj", "ffn_down_exps"),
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
];

/// Those under `mtp.` that are not in its one layer. In GGUF all of them are in one more block.
const MTP_NAMES: &[(&str, &str)] = &[
    ("fc", "nextn.eh_proj"),
    ("pre_fc_norm_embedding", "nextn.enorm"),
    ("pre_fc_norm_hidden", "nextn.hnorm"),
    ("norm", "nextn.shared_head_norm"),
    ("hyper_connection_mixer.hc_norm", "nextn.hc_head_norm"),
    ("hyper_connection_mixer.input_mix_weight_down", "nextn.hc_head_down"),
    ("hyper_connection_mixer.input_mix_weight_up", "nextn.hc_head_up"),
];

pub fn rename(
    config: &Config,
    mut stored: BTreeMap<String, Tensor>,
    folder: &Path,
) -> Result<BTreeMap<String, Tensor>, Error> {
    let mut numbered: BTreeMap<_, BTreeMap<usize, Tensor>> = BTreeMap::new();
    if let [Some(embedding), Some(hidden)] =
        ["embedding", "hidden"].map(|half| stored.remove(&format!("mtp.fc_{half}.weight")))
    {
        stored.extend(side_by_side(embedding, hidden).map(|both| ("mtp.fc.weight".into(), both)));
    }
    let is_hybrid = config.get::<usize>("linear_num_value_heads")?.is_some();
    for (name, tensor) in stored {
        let drafting = name.strip_prefix("mtp.");
        let (mut layer, stem, part) = parse(drafting.unwrap_or(&name));
        if (drafting.is_some() && (!is_hybrid || layer > Some(0)))
            || super::encoder::part(&name).is_some()
            || name.ends_with(".inv_freq")
        {
            continue;
        }
        let names = if drafting.is_some() && layer.is_none() { MTP_NAMES } else { NAMES };
        if drafting.is_some() {
            layer = Some(config.size("num_hidden_layers")?);
        }
        let Some(&(_, stem)) = names.iter().find(|(from, _)| *from == stem) else {
            return Err(Error::unknown_tensor(&name));
        };
        numbered.entry((layer, stem)).or_default().insert(part, tensor);
    }

    let mut tensors = BTreeMap::new();
    for ((layer, stem), parts) in numbered {
        let prefix = layer.filter(|_| stem != "per_layer_token_embd").map_or(String::new(), |n| format!("blk.{n}."));
        let misshapen = || {
            let problem = format!("the shape of tensor {prefix}{stem} does not fit config.json");
            Error::Corrupt { path: folder.into(), problem }
        };
        let whole = parts.keys().copied().eq(0..parts.len());
        let parts: Vec<_> = parts.into_values().collect();
        let tensor = if let [only] = &parts[..] { Some(only.clone()) } else { Tensor::join(&parts) };
        let views = arrange(config, stem, tensor.filter(|_| whole).ok_or_else(misshapen)?)?;
        for (stem, view) in views {
            let ending = match stem {
                "ssm_a" => "",
                "ssm_dt" => ".bias",
                _ => ".weight",
            };
            tensors.insert(format!("{prefix}{stem}{ending}"), view.ok_or_else(misshapen)?);
        }
    }
    if config.get("tie_word_embeddings")? == Some(true) {
        tensors.remove("output.weight");
    }
    tensors.extend(config.rope_divisors()?.map(|divisors| ("rope_freqs.weight".into(), Tensor::computed(&divisors))));
    Ok(tensors)
}

fn side_by_side(left: Tensor, right: Tensor) -> Option<Tensor> {
    let (rows, cols) = (left.rows(), left.cols());
    let stacked = (right.rows() == rows).then(|| Tensor::join(&[left, right])).flatten()?;
    let mut both = stacked.select((0..rows).flat_map(|row| [row..row + 1, rows + row..rows + row + 1]));
    both.shape = vec![rows, 2 * cols];
    Some(both)
}

/// The layer, the name without its numbers, and the number of the expert or shard.
fn parse(name: &str) -> (Option<usize>, String, usize) {
    let name = name
        .trim_start_matches("model.")
        .trim_start_matches("language_model.")
        .trim_start_matches("text_model.")
        .trim_end_matches(".weight");
    let in_layer = name.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
    let (layer, name) = in_layer.map_or((None, name), |(layer, rest)| (layer.parse().ok(), rest));
    let number = |word: &str| word.trim_start_matches("shard_").parse::<usize>().ok();
    let words: Vec<_> = name.split('.').filter(|word| number(word).is_none()).collect();
    (layer, words.join("."), name.split('.').find_map(number).unwrap_or(0))
}

/// The GGUF tensors that a stored one becomes: `None` where its shape does not allow it.
fn arrange(
    config: &Config,
    stem: &'static str,
    mut tensor: Tensor,
) -> Result<Vec<(&'static str, Option<Tensor>)>, Error> {
    let hybrid = config.get::<usize>("linear_num_value_heads")?.is_some();
    let rows = tensor.rows();
    let reshaped = |mut tensor: Tensor, shape: &[usize]| {
        (tensor.rows() * tensor.cols() == shape.iter().product::<usize>()).then(|| {
            tensor.shape = shape.to_vec();
            tensor
        })
    };
    if hybrid && stem.contains("norm") && stem != "ssm_norm" {
        tensor = tensor.edited(Edit::Values(|weight| weight + 1.0));
    }
    let view = match stem {
        "ffn_norm" if hybrid => return Ok(vec![("post_attention_norm", Some(tensor))]),
        "indexer.qk_proj" => {
            let queries = rows.saturating_sub(config.size("indexer_head_dim")?);
            let part = |rows: Range<usize>| (queries > 0).then(|| tensor.select([rows]));
            return Ok(vec![("indexer.q_proj", part(0..queries)), ("indexer.k_proj", part(queries..rows))]);
        }
        "ffn_gate_up_exps" | "ffn_gate_exps" | "ffn_up_exps" | "ffn_down_exps" => {
            let experts = config.size("num_experts").or_else(|_| config.size("num_local_experts"))?;
            let shape = [experts, rows / experts, tensor.cols()];
            return Ok(match reshaped(tensor, &shape) {
                Some(both) if stem == "ffn_gate_up_exps" => {
                    let half = |which: usize| {
                        let width = shape[1] / 2;
                        let rows = (0..experts).map(|e| (2 * e + which) * width..(2 * e + which + 1) * width);
                        (width > 0).then(|| reshaped(both.select(rows), &[experts, width, shape[2]])).flatten()
                    };
                    vec![("ffn_gate_exps", half(0)), ("ffn_up_exps", half(1))]
                }
                view => vec![(stem, view)],
            });
        }
        "attn_q" | "attn_k" if config.architecture.adjacent_rope => {
            let dim = config.head_dim()?;
            let source = |row: usize| row / dim * dim + row % dim / 2 + row % 2 * (dim / 2);
            (dim % 2 == 0 && rows.checked_rem(dim) == Some(0))
                .then(|| tensor.select((0..rows).map(|row| source(row)..source(row) + 1)))
        }
        "attn_qkv" | "attn_gate" | "ssm_conv1d" => {
            ValueHeads::of(config)?.rows(&tensor, config.size("linear_value_head_dim")?)
        }
        "ssm_alpha" | "ssm_beta" => ValueHeads::of(config)?.rows(&tensor, 1),
        "ssm_a" | "ssm_dt" => {
            let (heads, count) = (ValueHeads::of(config)?, tensor.cols());
            let view = reshaped(tensor, &[count, 1]).and_then(|column| reshaped(heads.rows(&column, 1)?, &[count]));
            view.map(|view| if stem == "ssm_a" { view.edited(Edit::Values(|log| -log.exp())) } else { view })
        }
        "ssm_out" => {
            let ValueHeads(order) = ValueHeads::of(config)?;
            tensor.cols().is_multiple_of(order.len()).then(|| tensor.edited(Edit::Columns(order)))
        }
        "ple_conv1d" => Some(tensor.select(std::iter::once(0..rows))),
        _ => Some(tensor),
    };
    Ok(vec![(stem, view)])
}

/// GGUF orders DeltaNet's value heads so that head `h` uses key head `h % key_heads`. This lists their stored places.
struct ValueHeads(Vec<usize>);

impl ValueHeads {
    fn of(config: &Config) -> Result<Self, Error> {
        let (keys, values) = (config.size("linear_num_key_heads")?, config.size("linear_num_value_heads")?);
        Ok(Self((0..values).map(|head| (head % keys * (values / keys) + head / keys) % values).collect()))
    }

    /// Reorders the last rows, `per_head` at a time.
    fn rows(&self, tensor: &Tensor, per_head: usize) -> Option<Tensor> {
        let first = tensor.rows().checked_sub(self.0.len() * per_head)?;
        let heads = self.0.iter().map(|head| first + head * per_head..first + (head + 1) * per_head);
        Some(tensor.select(std::iter::once(0..first).chain(heads)))
    }
}

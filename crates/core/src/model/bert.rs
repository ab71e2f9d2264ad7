//! BERT and XLM-RoBERTa: encoders, in which each token sees the whole text.

use serde_json::{Value, json};
use strata_kernels::{CacheId, CacheSpec, Device, Gelu, Softmax};

use super::import::{Config, Names};
use super::{AnyLayer, Family, Import, Layer};
use crate::layers::{Builder, ForwardContext, LayerNorm, Linear, TableId};
use crate::store::Error;

pub const BERT: Family =
    Family { complete_config, import_settings, import_tensors, head: None, ..Family::new("bert", "bert", layer) };

pub const XLM_ROBERTA: Family = Family { model_type: "xlm-roberta", ..BERT };

const TENSORS: Names = &[
    ("embeddings.word_embeddings", "token_embd"),
    ("embeddings.position_embeddings", "position_embd"),
    ("embeddings.token_type_embeddings", "token_types"),
    ("embeddings.LayerNorm", "token_embd_norm"),
    ("embeddings.LayerNorm.bias", "token_embd_norm.bias"),
    ("attention.self.query", "attn_q"),
    ("attention.self.query.bias", "attn_q.bias"),
    ("attention.self.key", "attn_k"),
    ("attention.self.key.bias", "attn_k.bias"),
    ("attention.self.value", "attn_v"),
    ("attention.self.value.bias", "attn_v.bias"),
    ("attention.output.dense", "attn_output"),
    ("attention.output.dense.bias", "attn_output.bias"),
    ("attention.output.LayerNorm", "attn_output_norm"),
    ("attention.output.LayerNorm.bias", "attn_output_norm.bias"),
    ("intermediate.dense", "ffn_up"),
    ("intermediate.dense.bias", "ffn_up.bias"),
    ("output.dense", "ffn_down"),
    ("output.dense.bias", "ffn_down.bias"),
    ("output.LayerNorm", "layer_output_norm"),
    ("output.LayerNorm.bias", "layer_output_norm.bias"),
    ("pooler.dense", "cls"),
    ("pooler.dense.bias", "cls.bias"),
    ("classifier", "cls.output"),
    ("classifier.bias", "cls.output.bias"),
    ("classifier.dense", "cls"),
    ("classifier.dense.bias", "cls.bias"),
    ("classifier.out_proj", "cls.output"),
    ("classifier.out_proj.bias", "cls.output.bias"),
];

/// Heads for pre-training, and tables of the numbers from 0.
const UNUSED: [&str; 4] = ["cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids"];

struct EncoderLayer {
    /// Only the first layer has it.
    input: Option<Input>,
    cache: CacheId,
    scale: f32,
    qkv: [Linear; 3],
    output: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    output_norm: LayerNorm,
}

/// What is added to the tokens' embeddings.
struct Input {
    hidden: usize,
    positions: TableId,
    types: TableId,
    has_document_type: bool,
    norm: LayerNorm,
}

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let hidden = builder.hidden;
    let epsilon = builder.require("attention.layer_norm_epsilon")?;
    let fits = |heads| hidden.is_multiple_of(32 * heads);
    let heads = builder.size_where("attention.head_count", "such that a head is a multiple of 32 values", fits)?;
    let inner = builder.size("feed_forward_length")?;
    if builder.get("attention.causal")? == Some(true) {
        return Err(builder.invalid("attention.causal", true, "false for Strata to run it"));
    }
    builder.ignore(&["attention.head_count_kv", "attention.key_length", "rope.dimension_count"]);
    builder.scratch(inner + 4 * hidden);
    let mut input = None;
    if builder.layer == Some(0) {
        input = Some(builder.outside_layer(|builder| Input::new(builder, epsilon))?);
    }
    let mut square = |stem| Linear::new(builder, stem, hidden, hidden);
    Ok(Box::new(EncoderLayer {
        input,
        qkv: [square("attn_q")?, square("attn_k")?, square("attn_v")?],
        output: square("attn_output")?,
        cache: builder.shared_cache(CacheSpec::Kv { heads, dim: hidden / heads }),
        scale: ((hidden / heads) as f32).sqrt().recip(),
        attention_norm: LayerNorm::new(builder, "attn_output_norm", epsilon)?,
        up: Linear::new(builder, "ffn_up", inner, hidden)?,
        down: Linear::new(builder, "ffn_down", hidden, inner)?,
        output_norm: LayerNorm::new(builder, "layer_output_norm", epsilon)?,
    }))
}

impl<D: Device> Layer<D> for EncoderLayer {
    fn forward(&self, cx: &ForwardContext<D>, x: &mut D::Buffer) {
        if let Some(input) = &self.input {
            input.forward(cx, x);
        }
        let [q, k, v] = self.qkv.map(|linear| cx.affine(linear, x, None));
        let heads = cx.device.attend(self.cache, [&q, &k, &v], Softmax::scaled(self.scale));
        cx.device.add(x, &cx.affine(self.output, &heads, None), 1.0);
        *x = cx.layer_norm(self.attention_norm, x);
        let inner = cx.affine(self.up, x, Some(Gelu::Erf));
        cx.device.add(x, &cx.affine(self.down, &inner, None), 1.0);
        *x = cx.layer_norm(self.output_norm, x);
    }
}

impl Input {
    fn new(builder: &mut Builder, epsilon: f32) -> Result<Self, Error> {
        let hidden = builder.hidden;
        let types = builder.find("token_types").map_or(1, |table| table.rows());
        Ok(Self {
            hidden,
            positions: builder.table("position_embd", builder.size("context_length")?, hidden)?,
            types: builder.table("token_types", types, hidden)?,
            has_document_type: types > 1,
            norm: LayerNorm::new(builder, "token_embd_norm", epsilon)?,
        })
    }

    fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &mut D::Buffer) {
        let tokens = cx.tokens;
        let mut add = |table, row_of: &(dyn Fn(usize) -> usize + Sync)| {
            let table = cx.table(table);
            cx.device.add(x, &cx.device.input(self.hidden, &|row, values| table.decode(row_of(row), values)), 1.0);
        };
        add(self.types, &|row| usize::from(self.has_document_type && tokens.in_document[row]));
        add(self.positions, &|row| tokens.histories[row].len() - 1);
        *x = cx.layer_norm(self.norm, x);
    }
}

fn complete_config(config: &mut Config) -> Result<(), Error> {
    config.defaults(json!({ "layer_norm_eps": 1e-12 }));
    config.only_these(json!({ "hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": false }))?;
    config.set("hidden_act", Value::Null);
    config.ignore("type_vocab_size problem_type finetuning_task directionality sentence_transformers");
    config.ignore("sbert_ce_default_activation_function pooler_fc_size pooler_num_attention_heads");
    config.ignore("pooler_num_fc_layers pooler_size_per_head pooler_type");
    Ok(())
}

/// XLM-RoBERTa counts its positions from the one after its padding token's id.
fn first_position(config: &Config) -> Result<usize, Error> {
    if config.require::<String>("model_type")? == "bert" {
        return Ok(0);
    }
    Ok(usize::from(config.get::<u8>("pad_token_id")?.unwrap_or(1)) + 1)
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    let positions = import.config.size("max_position_embeddings")?.saturating_sub(first_position(&import.config)?);
    import.set("context_length", positions as u32);
    import.set("attention.causal", false);
    import.copy::<f32>(&[("layer_norm_eps", "attention.layer_norm_epsilon")])
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    let is_reranker = import.stored.tensors.keys().any(|name| name.starts_with("classifier."));
    for (name, tensor) in std::mem::take(&mut import.stored.tensors) {
        let name = name.trim_start_matches("bert.").trim_start_matches("roberta.");
        let name = name.replace("encoder.layer.", "layers.").replace(".gamma", ".weight").replace(".beta", ".bias");
        let is_unused =
            UNUSED.iter().any(|start| name.starts_with(start)) || (name.starts_with("pooler.") && !is_reranker);
        if !is_unused {
            import.stored.tensors.insert(name, tensor);
        }
    }
    if is_reranker {
        import.set("pooling_type", super::output::RANK);
    }
    import.rename(&[TENSORS])?;
    import.arrange("position_embd", |config, table| {
        let rows = first_position(config)?..table.rows();
        Ok((!rows.is_empty()).then(|| table.select([rows])))
    })
}

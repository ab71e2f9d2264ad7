use std::collections::BTreeMap;

use serde::Serialize;
use strata_core::engine::Sizes;
use strata_core::model::{self, Model, converted, narrowed, target_format};
use strata_core::protocol::admin::Purpose;
use strata_core::protocol::values::{self, Kv};
use strata_core::store::Header;
use strata_core::system::terminal::size;

use super::model::{failed, fetch};
use super::{say, say_json};
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// A .gguf file, a Hugging Face folder, or owner/repo[:QUANT]
    model: String,
    /// The context to give the memory for [default: the model's own]
    #[arg(short = 'c', long, value_name = "TOKENS", visible_alias = "context", value_parser = values::tokens)]
    max_context: Option<u32>,
    /// How keys and values are stored: f16, f32 or int8
    #[arg(long, value_name = "FORMAT", default_value = "f16", value_parser = values::kv)]
    kv: Kv,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    architecture: &'a str,
    purpose: Purpose,
    layers: usize,
    experts: usize,
    experts_used: usize,
    vocab_size: usize,
    context_length: usize,
    parameters: usize,
    weight_types: BTreeMap<&'static str, Share>,
    dense_bytes: usize,
    expert_bytes: usize,
    /// Tables that stay on disk.
    mapped_bytes: usize,
    max_context: usize,
    /// For one conversation of `max_context` tokens.
    kv_bytes: usize,
    /// What that conversation keeps beside them, whatever its length: windows and recurrent states.
    state_bytes: usize,
    /// In words.
    caches: Vec<String>,
    /// For that conversation on the CPU, with the experts in RAM and with them read from disk.
    memory_bytes: usize,
    #[serde(rename = "least_memory_bytes")]
    min_memory_bytes: usize,
}

#[derive(Default, Serialize)]
struct Share {
    tensors: usize,
    bytes: usize,
}

pub fn run(arguments: Arguments) -> Result<(), Error> {
    let files = fetch(&arguments.model)?;
    let mut header = model::open(&files.path).map_err(failed)?;
    if let Some(quantize) = files.quantize {
        header = converted(&header, target_format(&quantize.format).map_err(failed)?);
    }
    let header = narrowed(&header);
    let report = report(&header, &arguments).map_err(failed)?;
    if arguments.json {
        return say_json(&report);
    }
    let Report { layers, experts, experts_used, vocab_size, context_length, max_context, .. } = report;
    let bytes = |bytes: usize| size(bytes as u64);
    let types = report.weight_types.iter().map(|(name, share)| format!("{name} {}", bytes(share.bytes)));
    let memory = bytes(report.memory_bytes);
    let min_memory = bytes(report.min_memory_bytes);
    let purpose = match report.purpose {
        Purpose::Generation => None,
        Purpose::Embedding => Some("embedding"),
        Purpose::Reranking => Some("reranking"),
    };
    let rows = [
        (
            "architecture",
            Some(format!("{}, {layers} layers, {vocab_size} tokens in the vocabulary", report.architecture)),
        ),
        ("purpose", purpose.map(String::from)),
        ("parameters", Some(format!("{:.3} billion", report.parameters as f64 / 1e9))),
        ("context", Some(format!("{context_length} tokens"))),
        ("weight types", Some(types.collect::<Vec<_>>().join(", "))),
        ("dense", Some(bytes(report.dense_bytes))),
        ("experts", (experts > 0).then(|| format!("{}, {experts_used} of {experts} used", bytes(report.expert_bytes)))),
        ("on disk only", (report.mapped_bytes > 0).then(|| bytes(report.mapped_bytes))),
        ("KV", Some(format!("{} for {max_context} tokens", bytes(report.kv_bytes)))),
        ("state", (report.state_bytes > 0).then(|| format!("{} at any length", bytes(report.state_bytes)))),
        ("caches", (!report.caches.is_empty()).then(|| report.caches.join("; "))),
        ("memory", Some(format!("{memory} on the CPU, with that KV"))),
        ("at the least", (experts > 0).then(|| format!("{min_memory}, with the experts read from disk"))),
    ];
    for (name, text) in rows {
        if let Some(text) = text {
            say(format!("{name:<14}{text}"))?;
        }
    }
    Ok(())
}

fn report<'a>(header: &'a Header, arguments: &Arguments) -> Result<Report<'a>, strata_core::store::Error> {
    let model = Model::with_kv(header, arguments.kv.format)?;
    let architecture = header.metadata.require("general.architecture")?;
    let count = |key: &str| header.metadata.get(&format!("{architecture}.{key}")).map(|count| count.unwrap_or(0usize));
    let sizes = Sizes::of(&model, 1);
    let mut weight_types = BTreeMap::<_, Share>::new();
    for tensor in header.tensors.values() {
        let share = weight_types.entry(tensor.format.name()).or_default();
        share.tensors += 1;
        share.bytes += tensor.bytes();
    }
    let max_context = arguments.max_context.map_or(model.context_length, |tokens| tokens as usize);
    Ok(Report {
        architecture,
        purpose: model.purpose(),
        layers: count("block_count")? - count("nextn_predict_layers")?,
        experts: count("expert_count")?,
        experts_used: count("expert_used_count")?,
        vocab_size: model.vocab_size,
        context_length: model.context_length,
        parameters: header.tensors.values().map(|tensor| tensor.rows() * tensor.cols()).sum(),
        weight_types,
        dense_bytes: sizes.dense + sizes.embedding,
        expert_bytes: sizes.experts,
        mapped_bytes: sizes.mapped,
        max_context,
        kv_bytes: sizes.kv(max_context),
        state_bytes: sizes.state(),
        caches: describe_caches(&model),
        memory_bytes: sizes.required(max_context) + sizes.experts,
        min_memory_bytes: sizes.required(max_context),
    })
}

fn describe_caches(model: &Model) -> Vec<String> {
    let mut layers = BTreeMap::<String, usize>::new();
    for kind in model.caches().iter().filter_map(|cache| cache.describe()) {
        *layers.entry(kind).or_default() += 1;
    }
    let count = |count: usize| if count == 1 { "1 layer".into() } else { format!("{count} layers") };
    layers.into_iter().map(|(kind, layers)| format!("{kind} in {}", count(layers))).collect()
}

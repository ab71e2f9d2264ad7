//! Models with real shapes and weight types but random weights, for measuring at scale.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use strata_core::model::Model;
use strata_core::store::gguf::{self, Entry};
use strata_core::store::{Header, Metadata};
use strata_kernels::Format;

use crate::Result;
use crate::shapes::{Family, Shape};

#[derive(clap::Args)]
pub struct Arguments {
    family: Family,
    file: PathBuf,
    /// With under 6, a family may lack one of its kinds of layer
    #[arg(long, default_value_t = 8)]
    layers: u32,
    /// The type of the experts' gate and up. The other tensors follow the published packs
    #[arg(long, default_value = "IQ3_S", value_parser = crate::format)]
    experts: Format,
    /// Every matrix in BF16, whatever --experts says, so that devices can agree to many digits
    #[arg(long)]
    float: bool,
    /// [default: the real model's]
    #[arg(long, value_parser = clap::value_parser!(u32).range(512..))]
    vocab_size: Option<u32>,
    /// Experts in each layer [default: the real model's]
    #[arg(long)]
    expert_count: Option<u32>,
    /// Store the experts once, for all layers. The model is as large once loaded, but its file is quick to write
    #[arg(long)]
    shared_experts: bool,
    /// Rows of the n-gram table for each head. The real one has 20 million
    #[arg(long, default_value_t = 100_003)]
    ngram_rows: u64,
    /// Only the MTP layer of such a model, for a file beside it
    #[arg(long)]
    mtp: bool,
    /// All weights are zero, and take no room on disk
    #[arg(long)]
    sparse: bool,
    /// A Qwen model in a few megabytes of the same structure, for tests
    #[arg(long)]
    small: bool,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub fn run(arguments: &Arguments) -> Result {
    if (arguments.small || arguments.mtp) && !arguments.family.is_qwen() {
        return Err("--small and --mtp are for qwen36 and flash-next".into());
    }
    let header = Header { metadata: metadata(arguments), ..Header::default() };
    let entry = |(name, shape): (String, Vec<usize>)| Entry { format: format(&name, &shape, arguments), name, shape };
    let mut tensors = Model::missing_tensors(&header, arguments.mtp)?;
    arguments.family.as_published(&mut tensors);
    let mut entries: Vec<_> = tensors.into_iter().map(entry).collect();
    if arguments.mtp {
        entries.retain(|entry| entry.name.starts_with(&format!("blk.{}.", arguments.layers)));
    }
    let mut aliases = Vec::new();
    for entry in &mut entries {
        if arguments.shared_experts
            && !arguments.mtp
            && entry.name.contains("_exps")
            && !entry.name.starts_with("blk.0.")
        {
            entry.shape[..2].fill(1);
            aliases.push(entry.name.clone());
        }
    }
    let mut rng = fastrand::Rng::with_seed(arguments.seed);
    let fill = |entry: &Entry, _, bytes: &mut [u8]| {
        let name = &entry.name;
        let cols = entry.shape[entry.shape.len() - 1] as f32;
        if let Some(middle) = typical_factor(name) {
            let values: Vec<_> = (0..bytes.len() / 4).map(|_| middle * (0.75 + rng.f32() / 2.0)).collect();
            Format::F32.encode(&values, bytes);
        } else {
            // A louder head gives likely and unlikely tokens, as a trained model has. Quiet injections would let
            // a fault in them pass for rounding.
            let gain = if name == "output.weight" || name.contains("_inject") { 3.0 } else { 1.0 };
            entry.format.randomize(bytes, if name.contains("token_embd") { 1.0 } else { gain / cols.sqrt() }, &mut rng);
        }
        Ok(())
    };
    if arguments.sparse {
        gguf::write_sparse(&arguments.file, &header.metadata, &entries)?;
    } else {
        gguf::write(&arguments.file, &header.metadata, &entries, fill, &mut |_, _| ())?;
    }
    point_at_first_layer(&arguments.file, &aliases)
}

/// Of a tensor whose values all have one sign.
fn typical_factor(name: &str) -> Option<f32> {
    if name.ends_with("ssm_a") {
        return Some(-0.1);
    }
    ["norm", "scale", "rope_freqs"].iter().any(|part| name.contains(part)).then_some(1.0)
}

/// Gives these tensors the shape and the data of their namesakes in the first layer.
fn point_at_first_layer(path: &Path, names: &[String]) -> Result {
    // What follows a name in the header: the count of dimensions, three of them, the type and the offset.
    const DESCRIPTION_BYTES: usize = 4 + 3 * 8 + 4 + 8;
    const MAX_HEADER_BYTES: u64 = 16 << 20;
    let file = File::options().read(true).write(true).open(path)?;
    let mut header = Vec::new();
    (&file).take(MAX_HEADER_BYTES).read_to_end(&mut header)?;
    let find = |text: &str, from: usize| {
        let start = header[from..].windows(text.len()).position(|bytes| bytes == text.as_bytes());
        start.map(|start| from + start).ok_or(format!("the header has no {text}"))
    };
    let tensors = find("blk.", 0)?;
    let description = |name: &str| find(name, tensors).map(|start| start + name.len());
    for name in names {
        let stem = name.splitn(3, '.').last().unwrap_or_default();
        let original = description(&format!("blk.0.{stem}"))?;
        file.write_all_at(&header[original..][..DESCRIPTION_BYTES], description(name)? as u64)?;
    }
    Ok(())
}

fn format(name: &str, shape: &[usize], arguments: &Arguments) -> Format {
    let experts = arguments.experts;
    let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let wanted = match () {
        () if shape.len() == 1 || has(&["gate_inp", "conv1d", ".bias", "norm"]) || shape.ends_with(&[1]) => Format::F32,
        () if arguments.float || has(&["ssm_alpha", "ssm_beta", "_inject", "indexer"]) => Format::BF16,
        () if has(&["_exps"]) && !arguments.family.is_qwen() => experts,
        () if arguments.family == Family::GptOss => Format::Q8_0,
        () if has(&["down_exps"]) && experts == Format::Q2_0 => experts,
        () if has(&["down_exps", "per_layer_token_embd"]) && experts != Format::Q8_0 => Format::IQ4_NL,
        () if has(&["_exps"]) => experts,
        () if has(&["hc_", "_shexp", "ple_"]) => Format::Q8_0,
        () if name == "output.weight" || has(&["attn_v", "ssm_out"]) => Format::Q6_K,
        () => Format::Q4_K,
    };
    // What llama.cpp's quantizer takes for rows that are not whole blocks.
    match wanted {
        _ if shape[shape.len() - 1].is_multiple_of(wanted.block().0) => wanted,
        Format::Q4_K => Format::Q5_0,
        _ => Format::Q8_0,
    }
}

fn metadata(arguments: &Arguments) -> Metadata {
    let mut shape = Shape::of(arguments.family, arguments.layers, arguments.small);
    if let Some(count) = arguments.expert_count {
        shape.set("expert_count", count);
    }
    if arguments.mtp {
        shape.set("block_count", arguments.layers + 1);
        shape.set("nextn_predict_layers", 1u32);
    }
    let vocab_size = arguments.vocab_size.unwrap_or(shape.vocab_size);
    shape.set("vocab_size", vocab_size);
    let end = vocabulary(&mut shape.metadata, vocab_size);
    if arguments.family == Family::FlashNext {
        let heads = if arguments.small { 0..8 } else { 0..16 };
        shape.set("ple.eos_token_id", end);
        shape.set("ple.head_offsets", Vec::from_iter(heads.clone().map(|head| head * arguments.ngram_rows)));
        shape.set("ple.head_vocab_sizes", Vec::from_iter(heads.map(|head| arguments.ngram_rows - head)));
    }
    shape.metadata
}

/// The 256 bytes, made-up words, and ChatML's markers. Returns the token that ends a text.
fn vocabulary(keys: &mut Metadata, size: u32) -> u32 {
    let visible = |byte: &u32| !matches!(byte, 0..=0x20 | 0x7f..=0xa0 | 0xad);
    let bytes = (0..256).filter(visible).chain(256..324).filter_map(char::from_u32).map(String::from);
    let words = std::iter::once("Ġw".into()).chain((257..size - 3).map(|id| format!("Ġw{id}")));
    let markers = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"].map(String::from);
    keys.set("tokenizer.ggml.tokens", Vec::from_iter(bytes.chain(words).chain(markers)));
    keys.set("tokenizer.ggml.token_type", Vec::from_iter((0..size).map(|id| if id < size - 3 { 1 } else { 3 })));
    keys.set("tokenizer.ggml.merges", vec!["Ġ w"]);
    keys.set("tokenizer.ggml.model", "gpt2");
    keys.set("tokenizer.ggml.pre", "qwen35");
    keys.set("tokenizer.ggml.bos_token_id", size - 3);
    keys.set("tokenizer.ggml.eos_token_id", size - 1);
    keys.set("tokenizer.chat_template", CHATML);
    size - 3
}

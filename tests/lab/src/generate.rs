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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Family {
    /// Qwen3.6-35B-A3B, which has 40 layers
    Qwen36,
    /// Qwen3.8-Flash-Next, which has 48
    FlashNext,
}

#[derive(clap::Args)]
pub struct Arguments {
    family: Family,
    file: PathBuf,
    /// At least 4, because every fourth has attention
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
    /// A few megabytes of the same structure, for tests
    #[arg(long)]
    small: bool,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// For Qwen3.6, for Flash-Next, and for a small model. 0 leaves a key out.
const SIZES: &[(&str, [u32; 3])] = &[
    ("vocab_size", [248_320, 248_320, 512]),
    ("context_length", [262_144; 3]),
    ("embedding_length", [2048, 2560, 256]),
    ("expert_count", [256, 512, 8]),
    ("expert_used_count", [8, 10, 3]),
    ("expert_feed_forward_length", [512, 640, 64]),
    ("expert_shared_feed_forward_length", [512, 640, 64]),
    ("attention.head_count", [16, 24, 4]),
    ("attention.head_count_kv", [2; 3]),
    ("attention.key_length", [256, 256, 64]),
    ("attention.value_length", [256, 256, 64]),
    ("rope.dimension_count", [64; 3]),
    ("full_attention_interval", [4; 3]),
    ("ssm.conv_kernel", [4; 3]),
    ("ssm.state_size", [128, 128, 32]),
    ("ssm.group_count", [16, 16, 2]),
    ("ssm.time_step_rank", [32, 48, 4]),
    ("ssm.inner_size", [4096, 6144, 128]),
    ("hyper_connection.count", [0, 4, 4]),
    ("hyper_connection.low_rank", [0, 320, 32]),
    ("attention.indexer.head_count", [0, 4, 4]),
    ("attention.indexer.key_length", [0, 128, 64]),
    ("attention.indexer.top_k", [0, 2048, 256]),
    ("embedding_length_per_layer_input", [0, 160, 32]),
    ("ple.ngram_size", [0, 3, 3]),
    ("ple.heads_per_ngram", [0, 8, 4]),
    ("ple.conv_kernel", [0, 4, 4]),
];
const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub fn run(arguments: &Arguments) -> Result {
    let header = Header { metadata: metadata(arguments), ..Header::default() };
    let entry = |(name, shape): (String, Vec<usize>)| Entry { format: format(&name, &shape, arguments), name, shape };
    let mut entries: Vec<_> = Model::missing_tensors(&header, arguments.mtp)?.into_iter().map(entry).collect();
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
        if name.contains("norm") || name.ends_with("ssm_a") {
            let middle = if name.contains("norm") { 1.0 } else { -0.1 };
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
        () if shape.len() == 1 || has(&["gate_inp", "conv1d"]) => Format::F32,
        () if arguments.float || has(&["ssm_alpha", "ssm_beta", "_inject", "indexer"]) => Format::BF16,
        () if has(&["down_exps"]) && experts == Format::Q2_0 => experts,
        () if has(&["down_exps", "per_layer_token_embd"]) && experts != Format::Q8_0 => Format::IQ4_NL,
        () if has(&["_exps"]) => experts,
        () if has(&["hc_", "_shexp", "ple_"]) => Format::Q8_0,
        () if name == "output.weight" || has(&["attn_v", "ssm_out"]) => Format::Q6_K,
        () => Format::Q4_K,
    };
    if shape[shape.len() - 1].is_multiple_of(wanted.block().0) { wanted } else { Format::Q8_0 }
}

fn metadata(arguments: &Arguments) -> Metadata {
    let mut keys = Metadata::default();
    let is_flash = arguments.family == Family::FlashNext;
    let architecture = if is_flash { "qwen4exp" } else { "qwen35moe" };
    let column = if arguments.small { 2 } else { is_flash.into() };
    let key = |name: &str| format!("{architecture}.{name}");
    keys.set("general.architecture", architecture);
    for (name, sizes) in SIZES.iter().filter(|(_, sizes)| sizes[usize::from(is_flash)] > 0) {
        keys.set(key(name), sizes[column]);
    }
    if let Some(count) = arguments.expert_count {
        keys.set(key("expert_count"), count);
    }
    keys.set(key("block_count"), arguments.layers + u32::from(arguments.mtp));
    if arguments.mtp {
        keys.set(key("nextn_predict_layers"), 1u32);
    }
    keys.set(key("attention.layer_norm_rms_epsilon"), 1e-6);
    keys.set(key("rope.freq_base"), 1e7);
    keys.set(key("rope.dimension_sections"), vec![11, 11, 10, 0]);
    let vocab_size = arguments.vocab_size.unwrap_or(SIZES[0].1[column]);
    keys.set(key("vocab_size"), vocab_size);
    let end = vocabulary(&mut keys, vocab_size);
    if is_flash {
        let heads = if arguments.small { 0..8 } else { 0..16 };
        keys.set(
            key("attention.compress_ratios"),
            Vec::from_iter((1..=arguments.layers).map(|n| i32::from(n % 4 == 0) * 4)),
        );
        keys.set(key("ple.layers"), vec![1]);
        keys.set(key("ple.eos_token_id"), end);
        keys.set(key("ple.layer_multipliers"), vec![23_703_573_157_769u64, 20_109_073_645_365, 8_052_911_324_071]);
        keys.set(key("ple.head_offsets"), Vec::from_iter(heads.clone().map(|head| head * arguments.ngram_rows)));
        keys.set(key("ple.head_vocab_sizes"), Vec::from_iter(heads.clone().map(|head| arguments.ngram_rows - head)));
    }
    keys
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

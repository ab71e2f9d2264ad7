//! The settings of real models, from their published configs.

use strata_core::store::{Metadata, Value};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Family {
    /// Qwen3.6-35B-A3B, which has 40 layers
    Qwen36,
    /// Qwen3.8-Flash-Next, which has 48
    FlashNext,
    /// gpt-oss-20b, which has 24
    GptOss,
    /// GLM-4.7-Flash, which has 47
    GlmFlash,
    /// Gemma-4-26B-A4B, which has 30
    Gemma4,
    /// Nemotron-3-Nano, which has 52
    Nemotron,
}

impl Family {
    pub fn is_qwen(self) -> bool {
        matches!(self, Self::Qwen36 | Self::FlashNext)
    }

    /// Adds what Strata can do without, and llama.cpp cannot.
    pub fn as_published(self, tensors: &mut Vec<(String, Vec<usize>)>) {
        if self == Self::Gemma4 {
            tensors.push(("rope_freqs.weight".into(), vec![256]));
        }
        if self == Self::Nemotron {
            for (name, shape) in tensors {
                if name.ends_with("ssm_a") || name.ends_with("ssm_d") {
                    shape.push(1);
                }
            }
        }
    }
}

type Sizes = &'static [(&'static str, u32)];

/// For Qwen3.6, for Flash-Next, and for a small model. 0 leaves a key out.
const QWEN: &[(&str, [u32; 3])] = &[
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

const GPT_OSS: Sizes = &[
    ("context_length", 131_072),
    ("embedding_length", 2880),
    ("feed_forward_length", 2880),
    ("expert_count", 32),
    ("expert_used_count", 4),
    ("expert_feed_forward_length", 2880),
    ("attention.head_count", 64),
    ("attention.head_count_kv", 8),
    ("attention.key_length", 64),
    ("attention.value_length", 64),
    ("attention.sliding_window", 128),
];

const GLM_FLASH: Sizes = &[
    ("context_length", 202_752),
    ("embedding_length", 2048),
    ("feed_forward_length", 10_240),
    ("leading_dense_block_count", 1),
    ("expert_count", 64),
    ("expert_used_count", 4),
    ("expert_shared_count", 1),
    ("expert_gating_func", 2),
    ("expert_feed_forward_length", 1536),
    ("attention.head_count", 20),
    ("attention.head_count_kv", 1),
    ("attention.q_lora_rank", 768),
    ("attention.kv_lora_rank", 512),
    ("attention.key_length", 576),
    ("attention.value_length", 512),
    ("attention.key_length_mla", 256),
    ("attention.value_length_mla", 256),
    ("rope.dimension_count", 64),
];

const GEMMA4: Sizes = &[
    ("context_length", 262_144),
    ("embedding_length", 2816),
    ("embedding_length_per_layer_input", 0),
    ("feed_forward_length", 2112),
    ("expert_count", 128),
    ("expert_used_count", 8),
    ("expert_feed_forward_length", 704),
    ("attention.head_count", 16),
    ("attention.key_length", 512),
    ("attention.value_length", 512),
    ("attention.key_length_swa", 256),
    ("attention.value_length_swa", 256),
    ("attention.sliding_window", 1024),
    ("rope.dimension_count", 512),
    ("rope.dimension_count_swa", 256),
];

const NEMOTRON: Sizes = &[
    ("context_length", 262_144),
    ("embedding_length", 2688),
    ("expert_count", 128),
    ("expert_used_count", 6),
    ("expert_shared_count", 1),
    ("expert_feed_forward_length", 1856),
    ("expert_shared_feed_forward_length", 3712),
    ("attention.head_count", 32),
    ("attention.key_length", 128),
    ("attention.value_length", 128),
    ("ssm.conv_kernel", 4),
    ("ssm.state_size", 128),
    ("ssm.group_count", 8),
    ("ssm.time_step_rank", 64),
    ("ssm.inner_size", 4096),
];

pub struct Shape {
    pub metadata: Metadata,
    pub vocab_size: u32,
    architecture: &'static str,
}

impl Shape {
    pub fn of(family: Family, layers: u32, is_small: bool) -> Self {
        let mut shape = match family {
            Family::Qwen36 => qwen36(is_small),
            Family::FlashNext => flash_next(layers, is_small),
            Family::GptOss => Self::new("gpt-oss", 201_088, GPT_OSS),
            Family::GlmFlash => glm_flash(),
            Family::Gemma4 => gemma4(layers),
            Family::Nemotron => nemotron(layers),
        };
        shape.set("block_count", layers);
        shape
    }

    fn new(architecture: &'static str, vocab_size: u32, sizes: &[(&str, u32)]) -> Self {
        let mut shape = Self { metadata: Metadata::default(), vocab_size, architecture };
        shape.metadata.set("general.architecture", architecture);
        for &(key, size) in sizes {
            shape.set(key, size);
        }
        shape.set("attention.layer_norm_rms_epsilon", 1e-6);
        shape.set("rope.freq_base", 1e7);
        shape
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{key}", self.architecture), value);
    }
}

/// With the sizes in `column` of the table.
fn qwen(architecture: &'static str, column: usize, is_small: bool) -> Shape {
    let mut shape = Shape::new(architecture, if is_small { 512 } else { 248_320 }, &[]);
    for (key, sizes) in QWEN.iter().filter(|(_, sizes)| sizes[column] > 0) {
        shape.set(key, sizes[if is_small { 2 } else { column }]);
    }
    shape.set("rope.dimension_sections", vec![11, 11, 10, 0]);
    shape
}

fn qwen36(is_small: bool) -> Shape {
    qwen("qwen35moe", 0, is_small)
}

fn flash_next(layers: u32, is_small: bool) -> Shape {
    let mut shape = qwen("qwen4exp", 1, is_small);
    shape.set("attention.compress_ratios", Vec::from_iter((1..=layers).map(|n| i32::from(n % 4 == 0) * 4)));
    shape.set("ple.layers", vec![1]);
    shape.set("ple.layer_multipliers", vec![23_703_573_157_769u64, 20_109_073_645_365, 8_052_911_324_071]);
    shape
}

fn glm_flash() -> Shape {
    let mut shape = Shape::new("deepseek2", 154_880, GLM_FLASH);
    shape.set("expert_weights_norm", true);
    shape.set("expert_weights_scale", 1.8);
    shape
}

fn gemma4(layers: u32) -> Shape {
    let mut shape = Shape::new("gemma4", 262_144, GEMMA4);
    let sliding = Vec::from_iter((1..=layers).map(|n| n % 6 != 0));
    shape.set("attention.head_count_kv", Vec::from_iter(sliding.iter().map(|&slides| if slides { 8 } else { 2 })));
    shape.set("attention.sliding_window_pattern", sliding);
    shape.set("rope.freq_base_swa", 1e4);
    shape.set("final_logit_softcapping", 30.0);
    shape
}

fn nemotron(layers: u32) -> Shape {
    let mut shape = Shape::new("nemotron_h_moe", 131_072, NEMOTRON);
    let where_is = |kind: char, size: i32| {
        let pattern = "MEMEM*E".chars().cycle().take(layers as usize);
        Vec::from_iter(pattern.map(|letter| if letter == kind { size } else { 0 }))
    };
    shape.set("attention.head_count_kv", where_is('*', 2));
    shape.set("feed_forward_length", where_is('E', 1856));
    shape.set("expert_weights_norm", true);
    shape.set("expert_weights_scale", 2.5);
    shape.set("attention.layer_norm_epsilon", 1e-6);
    shape
}

//! The settings of `config.json` under GGUF's keys.

use std::f32::consts::TAU;

use serde::de::DeserializeOwned;

use super::{Config, Import, Names};
use crate::layers::yarn_magnitude;
use crate::model::Family;
use crate::store::{Error, Metadata, Setting, Value};

const SIZES: Names = &[
    ("num_hidden_layers", "block_count"),
    ("max_position_embeddings", "context_length"),
    ("vocab_size", "vocab_size"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("num_experts", "expert_count"),
    ("num_local_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
];

const WINDOW: &str = "attention.sliding_window";

const FACTORS: Names = &[("rms_norm_eps", "attention.layer_norm_rms_epsilon"), ("rope_theta", "rope.freq_base")];

const ROPE_SCALING: Names = &[
    ("factor", "rope.scaling.factor"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
];

impl Import {
    /// `key` is without the family's name, here and below.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{key}", self.family.gguf_name), value);
    }

    pub fn require<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<T, Error> {
        self.metadata.require(&format!("{}.{key}", self.family.gguf_name))
    }

    /// For settings that only change their name. Those that the config lacks are left out.
    pub fn copy<T: DeserializeOwned + Into<Value>>(&mut self, names: Names) -> Result<(), Error> {
        for (from, to) in names {
            if let Some(value) = self.config.get::<T>(from)? {
                self.set(to, value);
            }
        }
        Ok(())
    }

    pub(super) fn import_settings(&mut self) -> Result<(), Error> {
        if self.config.get::<String>("hidden_act")?.is_some_and(|name| name != "swish") {
            self.config.only("hidden_act", "silu")?;
        }
        self.metadata.set("general.architecture", self.family.gguf_name);
        self.copy::<u32>(SIZES)?;
        self.copy::<f32>(FACTORS)?;
        let head_dim = self.config.head_dim()? as u32;
        self.set("attention.key_length", head_dim);
        self.set("attention.value_length", head_dim);
        self.copy::<bool>(&[("norm_topk_prob", "expert_weights_norm")])?;
        self.import_rope()?;
        (self.family.import_settings)(self)?;
        if self.require::<u32>(WINDOW).is_ok() { Ok(()) } else { self.check_window() }
    }

    /// For a family that applies it.
    pub fn window(&mut self) -> Result<(), Error> {
        self.copy::<u32>(&[("sliding_window", WINDOW)])
    }

    pub fn sliding_layers(&mut self) -> Result<(), Error> {
        if self.config.get::<Vec<String>>("layer_types")?.is_some() {
            let kinds = self.config.layer_kinds("layer_types", &["full_attention", "sliding_attention"])?;
            self.set("attention.sliding_window_pattern", Vec::from_iter(kinds.into_iter().map(|kind| kind == 1)));
        }
        Ok(())
    }

    /// In other families, a window has no effect if it is turned off, or if it holds the whole context.
    fn check_window(&self) -> Result<(), Error> {
        let config = &self.config;
        let is_qwen = self.family.model_type.starts_with("qwen");
        let is_on = config.get("use_sliding_window")?.unwrap_or(!is_qwen);
        let window: Option<usize> = config.get("sliding_window")?;
        if is_on && is_qwen {
            return config.only("use_sliding_window", false);
        }
        if is_on && window.is_some_and(|window| Some(window) < config.size("max_position_embeddings").ok()) {
            return Err(config.invalid("sliding_window", "null, or as long as the context, for Strata to run it"));
        }
        Ok(())
    }

    fn import_rope(&mut self) -> Result<(), Error> {
        self.set("rope.dimension_count", rope_dim(&self.config)?);
        if let Some(mut sections) = self.config.get::<Vec<i32>>("mrope_section")? {
            sections.resize(4, 0);
            self.set("rope.dimension_sections", sections);
        }
        let kind = rope_type(&self.config)?;
        if kind == "default" || kind == "llama3" {
            return Ok(());
        }
        let original: u32 = match self.config.get("original_max_position_embeddings")? {
            Some(original) => original,
            None => self.config.require("max_position_embeddings")?,
        };
        if let Some(magnitude) = self.config.get::<f32>("attention_factor")?.filter(|_| kind == "yarn") {
            let factor = self.config.get("factor")?.unwrap_or(1.0);
            self.set("rope.scaling.attn_factor", magnitude / yarn_magnitude(factor));
        }
        self.set("rope.scaling.type", kind);
        self.set("rope.scaling.original_context_length", original);
        self.copy::<bool>(&[("truncate", "rope.scaling.yarn_truncate")])?;
        self.copy::<f32>(ROPE_SCALING)
    }
}

/// The common sizes of a model that is already described in GGUF's keys.
pub(super) fn config_of(family: &Family, metadata: &Metadata) -> Config {
    let mut config = Config::default();
    for &(theirs, key) in SIZES {
        if let Ok(Some(size)) = metadata.get::<u32>(&format!("{}.{key}", family.gguf_name)) {
            config.set(theirs, size);
        }
    }
    config
}

/// Llama 3's scaling as a divisor for each frequency: long waves are stretched, short ones kept.
pub(super) fn rope_divisors(config: &Config) -> Result<Option<Vec<f32>>, Error> {
    if rope_type(config)? != "llama3" {
        return Ok(None);
    }
    let theta: f32 = config.require("rope_theta")?;
    let factor: f32 = config.require("factor")?;
    let low: f32 = config.require("low_freq_factor")?;
    let high: f32 = config.require("high_freq_factor")?;
    let original: f32 = config.require("original_max_position_embeddings")?;
    let dim = rope_dim(config)?;
    let divisor = |pair: u32| {
        let turns = original / (TAU * theta.powf((2 * pair) as f32 / dim as f32));
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        ((1.0 - kept) / factor + kept).recip()
    };
    Ok(Some((0..dim / 2).map(divisor).collect()))
}

fn rope_dim(config: &Config) -> Result<u32, Error> {
    let head_dim = config.head_dim()? as f32;
    Ok((head_dim * config.get::<f32>("partial_rotary_factor")?.unwrap_or(1.0).min(1.0)) as u32)
}

fn rope_type(config: &Config) -> Result<String, Error> {
    Ok(config.get("rope_type")?.or(config.get("type")?).unwrap_or_else(|| "default".into()))
}

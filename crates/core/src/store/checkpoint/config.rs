//! `config.json`, translated to GGUF's keys.

use std::f32::consts::TAU;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::read_json;
use super::safetensors::Checkpoint;
use crate::model::Architecture;
use crate::store::{Error, Metadata, Value};

/// Whole numbers that only change their name.
const SIZES: &[(&str, &str)] = &[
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
    ("full_attention_interval", "full_attention_interval"),
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
    ("hc_count", "hyper_connection.count"),
    ("hc_lowrank", "hyper_connection.low_rank"),
    ("indexer_n_heads", "attention.indexer.head_count"),
    ("indexer_head_dim", "attention.indexer.key_length"),
    ("indexer_budget", "attention.indexer.top_k"),
    ("ngram_size", "ple.ngram_size"),
    ("heads_per_ngram", "ple.heads_per_ngram"),
    ("ple_conv_kernel_size", "ple.conv_kernel"),
];

const FACTORS: &[(&str, &str)] = &[
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("rope_theta", "rope.freq_base"),
    ("attention_multiplier", "attention.scale"),
    ("embedding_multiplier", "embedding_scale"),
    ("residual_multiplier", "residual_scale"),
    ("logits_scaling", "logit_scale"),
];

/// The text model's settings in one flat map, wherever the file nests them.
pub struct Config {
    pub architecture: &'static Architecture,
    settings: Map<String, Json>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut settings: Map<String, Json> = read_json(path)?;
        for nested in ["text_config", "rope_parameters", "rope_scaling"] {
            if let Some(Json::Object(inner)) = settings.remove(nested) {
                settings.extend(inner);
            }
        }
        settings.retain(|_, value| !value.is_null());
        let model_type = settings.get("model_type").and_then(Json::as_str).unwrap_or("(none)");
        let architecture = Architecture::find(model_type.trim_end_matches("_text"), |known| known.model_type)?;
        Ok(Self { architecture, settings })
    }

    /// The sizes of a model that is already described in GGUF's keys.
    pub fn of_model(metadata: &Metadata) -> Result<Self, Error> {
        let architecture = Architecture::find(metadata.require("general.architecture")?, |known| known.name)?;
        let size = |key: &str| metadata.get::<u32>(&format!("{}.{key}", architecture.name)).ok().flatten();
        let settings = SIZES.iter().filter_map(|(ours, key)| Some((ours.to_string(), size(key)?.into()))).collect();
        Ok(Self { architecture, settings })
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let read = |value: &Json| T::deserialize(value).map_err(|_| self.wrong(key, "of another type"));
        self.settings.get(key).map(read).transpose()
    }

    fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| self.wrong(key, "set in config.json"))
    }

    pub fn size(&self, key: &str) -> Result<usize, Error> {
        let size = self.require(key)?;
        if (1..1 << 20).contains(&size) { Ok(size) } else { Err(self.wrong(key, "between 1 and a million")) }
    }

    fn wrong(&self, key: &str, expected: &str) -> Error {
        let found = self.settings.get(key).map_or("missing".into(), Json::to_string);
        Error::Setting { key: key.into(), found, expected: expected.into() }
    }

    pub fn head_dim(&self) -> Result<usize, Error> {
        if self.settings.contains_key("head_dim") {
            return self.size("head_dim");
        }
        Ok(self.size("hidden_size")? / self.size("num_attention_heads")?)
    }

    fn rope_dim(&self) -> Result<u32, Error> {
        Ok((self.head_dim()? as f32 * self.get::<f32>("partial_rotary_factor")?.unwrap_or(1.0).min(1.0)) as u32)
    }

    fn rope_type(&self) -> Result<String, Error> {
        Ok(self.get("rope_type")?.or(self.get("type")?).unwrap_or_else(|| "default".into()))
    }

    pub fn metadata(&self, stored: &Checkpoint) -> Result<Metadata, Error> {
        self.refuse_variants()?;
        let mut found: Vec<(&str, Value)> = Vec::new();
        for (from, to) in SIZES {
            found.extend(self.get::<u32>(from)?.map(|size| (*to, size.into())));
        }
        for (from, to) in FACTORS {
            found.extend(self.get::<f32>(from)?.map(|factor| (*to, factor.into())));
        }
        let head_dim = self.head_dim()? as u32;
        found.extend(["attention.key_length", "attention.value_length"].map(|key| (key, head_dim.into())));
        if self.architecture.model_type == "qwen3_moe" {
            found.push(("expert_weights_norm", false.into())); // transformers' default, unless the next line finds one
        }
        found.extend(self.get::<bool>("norm_topk_prob")?.map(|normalize| ("expert_weights_norm", normalize.into())));
        self.rope(&mut found)?;
        if self.settings.contains_key("linear_num_value_heads") {
            self.hybrid(stored, &mut found)?;
        }

        let (mut metadata, name) = (Metadata::default(), self.architecture.name);
        metadata.set("general.architecture", name);
        found.into_iter().for_each(|(key, value)| metadata.set(format!("{name}.{key}"), value));
        Ok(metadata)
    }

    /// Options of these architectures that no published model uses, and that would silently change the answer.
    fn refuse_variants(&self) -> Result<(), Error> {
        let gate = if self.architecture.model_type == "qwen4_exp" { "sigmoid" } else { "silu" };
        let only: [(&str, Json); 6] = [
            ("hidden_act", "silu".into()),
            ("use_sliding_window", false.into()),
            ("output_gate_type", gate.into()),
            ("indexer_kv_heads", 1.into()),
            ("mscale", Json::Null),
            ("quantization_config", Json::Null),
        ];
        match only.iter().find(|(key, value)| self.settings.get(*key).is_some_and(|found| found != value)) {
            Some((key, value)) => Err(self.wrong(key, &format!("{value} for Strata to run it"))),
            None => Ok(()),
        }
    }

    fn rope(&self, found: &mut Vec<(&str, Value)>) -> Result<(), Error> {
        found.push(("rope.dimension_count", self.rope_dim()?.into()));
        if let Some(mut sections) = self.get::<Vec<i32>>("mrope_section")? {
            sections.resize(4, 0);
            found.push(("rope.dimension_sections", sections.into()));
        }
        let kind = self.rope_type()?;
        if ["default", "llama3"].contains(&kind.as_str()) {
            return Ok(());
        }
        let original = self.get::<u32>("original_max_position_embeddings")?;
        let original = original.map_or_else(|| self.require("max_position_embeddings"), Ok)?;
        found.push(("rope.scaling.type", kind.into()));
        found.push(("rope.scaling.original_context_length", original.into()));
        found.extend(self.get::<bool>("truncate")?.map(|truncate| ("rope.scaling.yarn_truncate", truncate.into())));
        for (from, to) in [
            ("factor", "rope.scaling.factor"),
            ("attention_factor", "rope.scaling.yarn_attn_factor"),
            ("beta_fast", "rope.scaling.yarn_beta_fast"),
            ("beta_slow", "rope.scaling.yarn_beta_slow"),
        ] {
            found.extend(self.get::<f32>(from)?.map(|factor| (to, factor.into())));
        }
        Ok(())
    }

    /// Llama 3's scaling as a divisor for each frequency: long waves are stretched, short ones kept.
    pub fn rope_divisors(&self) -> Result<Option<Vec<f32>>, Error> {
        if self.rope_type()? != "llama3" {
            return Ok(None);
        }
        let keys = ["rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"];
        let [theta, factor, low, high, original] = keys.map(|key| self.require::<f32>(key));
        let (theta, factor, low, high, original, dim) = (theta?, factor?, low?, high?, original?, self.rope_dim()?);
        let divisor = |pair: u32| {
            let turns = original / (TAU * theta.powf((2 * pair) as f32 / dim as f32));
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            ((1.0 - kept) / factor + kept).recip()
        };
        Ok(Some((0..dim / 2).map(divisor).collect()))
    }

    fn hybrid(&self, stored: &Checkpoint, found: &mut Vec<(&str, Value)>) -> Result<(), Error> {
        let inner = self.size("linear_num_value_heads")? * self.size("linear_value_head_dim")?;
        found.push(("ssm.inner_size", u32::try_from(inner).unwrap_or(u32::MAX).into()));
        let mut recurrent: Vec<bool> = match self.get::<Vec<String>>("layer_types")? {
            Some(kinds) => kinds.iter().map(|kind| kind == "linear_attention").collect(),
            None => {
                let interval = self.size("full_attention_interval")?;
                (1..=self.size("num_hidden_layers")?).map(|number| number % interval != 0).collect()
            }
        };
        if stored.tensors.keys().any(|name| name.starts_with("mtp.")) {
            recurrent.push(false);
            found.push(("block_count", (self.size("num_hidden_layers")? as u32 + 1).into()));
            found.push(("nextn_predict_layers", 1u32.into()));
        }
        if let Some(ratio) = self.get::<i32>("indexer_compress_ratio")? {
            let ratios: Vec<_> = recurrent.iter().map(|&recurrent| if recurrent { 0 } else { ratio }).collect();
            found.push(("attention.compress_ratios", ratios.into()));
        }
        found.push(("attention.recurrent_layers", recurrent.into()));

        let layers: Vec<i32> = self.get("ple_layer_ids")?.unwrap_or_default();
        if layers.is_empty() {
            return Ok(());
        }
        found.push(("ple.layers", layers.iter().map(|id| id.saturating_sub(1)).collect::<Vec<_>>().into()));
        let eos = self.settings.get("eos_token_id").and_then(|eos| eos.get(0).unwrap_or(eos).as_u64());
        found.extend(eos.map(|eos| ("ple.eos_token_id", (eos as u32).into())));
        let heads = self.size("ngram_size")?.saturating_sub(1).max(1) * self.size("heads_per_ngram")?;
        found.push(("embedding_length_per_layer_input", ((self.size("ple_embed_dim")? / heads) as u32).into()));
        for (from, to) in [
            (".layer_multipliers", "ple.layer_multipliers"),
            (".ngram_heads_offsets", "ple.head_offsets"),
            (".ngram_heads_vocab_sizes", "ple.head_vocab_sizes"),
        ] {
            let constant = stored.constants.iter().find(|(name, _)| name.ends_with(from));
            found.extend(constant.map(|(_, values)| (to, values.clone().into())));
        }
        Ok(())
    }
}

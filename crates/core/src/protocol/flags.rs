//! The engine's flags that `stratad` and `strata bench` share. The doc comments are the text of `--help`.

use std::path::PathBuf;

use clap::value_parser;

use super::engine::{Bypass, Device, EngineConfig, ExpertCache};
use super::values::{self, Kv};

#[derive(Debug, Clone, clap::Args)]
#[group(skip)]
pub struct EngineFlags {
    /// auto, cpu, cuda or vulkan; one card as cuda:N or vulkan:N, and several as cuda:0,1
    #[arg(long, help_heading = "Engine", default_value = "auto", value_parser = values::device)]
    pub device: Device,
    /// Threads for arithmetic [default: the physical cores that stratad may use]
    #[arg(short, long, help_heading = "Engine", value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The CPU's instruction set; auto takes the fastest
    #[arg(long, help_heading = "Engine", default_value = "auto", value_parser = values::ISAS)]
    isa: String,
    /// The KV cache's format: f16, f32 or int8
    #[arg(long, help_heading = "Engine", value_name = "FORMAT", default_value = "f16", value_parser = values::kv)]
    pub kv: Kv,
    /// What quantized weights are multiplied with: int8, or f32, which is exact and many times slower
    #[arg(long, help_heading = "Engine", value_name = "FORMAT", default_value = "int8", value_parser = ["int8", "f32"])]
    #[arg(ignore_case = true)]
    activations: String,
    /// Experts to keep in VRAM: auto, off, a count or a SIZE
    #[arg(long, help_heading = "Engine", value_name = "HOW_MANY", default_value = "auto")]
    #[arg(value_parser = values::expert_cache)]
    expert_cache: ExpertCache,
    /// The most VRAM that may be used on each card
    #[arg(long, help_heading = "Engine", value_name = "SIZE", value_parser = values::size)]
    pub vram_limit: Option<u64>,
    /// To find a fault, run the GPU without these: graphs, pinning, tensor-cores
    #[arg(long, help_heading = "Engine", value_name = "FEATURES", value_delimiter = ',', value_parser = values::bypass)]
    gpu_bypass: Vec<Bypass>,
}

impl EngineFlags {
    /// With the defaults of [`EngineConfig::new`] for all else.
    pub fn config(&self, model: PathBuf) -> EngineConfig {
        EngineConfig {
            device: self.device.clone(),
            threads: self.threads.map(usize::from),
            isa: (self.isa != "auto").then(|| self.isa.clone()),
            kv: self.kv.format,
            exact_activations: self.activations.eq_ignore_ascii_case("f32"),
            expert_cache: self.expert_cache,
            vram_limit_bytes: self.vram_limit,
            gpu_bypass: self.gpu_bypass.clone(),
            ..EngineConfig::new(model)
        }
    }
}

//! Where the routed experts live, and who computes them. One store serves all of a model's stages.

mod cpu;
mod gpu;
mod policy;
mod scores;

use std::ops::Range;

pub use gpu::VramCache;
pub use scores::ScoreFile;
use strata_kernels::gpu::Gpu;
use strata_kernels::{DeviceError, Expert, ExpertId, ExpertSource};

use crate::protocol::engine::ExpertUse;

/// The fastest memory that holds an expert.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    /// Of the stage with this number.
    Vram(usize),
    Ram,
    Disk,
}

pub struct ExpertStore {
    /// By layer and index: all in RAM, or all mapped from disk.
    host: Vec<Vec<Expert>>,
    /// By stage.
    vram: Vec<VramCache>,
    usage: ExpertUse,
}

impl ExpertStore {
    pub fn new(host: Vec<Vec<Expert>>) -> Self {
        Self { usage: ExpertUse::new(host.iter().map(Vec::len)), host, vram: Vec::new() }
    }

    /// Adds the next stage's cache, with no slots yet.
    pub fn add_vram(&mut self, gpu: &Gpu, layers: Range<usize>, top_k: usize) -> Result<(), DeviceError> {
        self.vram.push(VramCache::new(gpu, &self.host, layers, top_k)?);
        Ok(())
    }

    pub fn vram(&mut self, stage: usize) -> &mut VramCache {
        &mut self.vram[stage]
    }

    /// For each layer on a GPU, the share of tokens that each expert has had in the long run.
    pub fn shares(&self) -> Vec<Vec<f32>> {
        self.vram.iter().flat_map(|cache| cache.policy.shares()).collect()
    }

    /// They may be of a run with or without the MTP layer.
    pub fn set_shares(&mut self, shares: &[Vec<f32>]) {
        for cache in &mut self.vram {
            cache.policy.set_shares(shares.get(cache.layers.start..).unwrap_or_default());
        }
    }

    pub fn usage(&self) -> &ExpertUse {
        &self.usage
    }

    pub fn tier(&self, expert: ExpertId) -> Tier {
        if let Some(stage) = self.vram.iter().position(|cache| cache.holds(expert)) {
            Tier::Vram(stage)
        } else if self.host[expert.layer][expert.index].up.bytes().on_disk() {
            Tier::Disk
        } else {
            Tier::Ram
        }
    }

    /// Learns from the experts that a stage's pass used, token by token for each layer, and starts to move the most used ones
    /// up. No pass may be running.
    pub fn rebalance(&mut self, stage: usize, used: &[ExpertId]) {
        for &expert in used {
            self.usage.count(expert);
        }
        self.vram[stage].rebalance(used);
    }

    /// Frees at least this much of a tier if it can, and returns what it has freed. No pass may be running.
    pub fn release(&mut self, tier: Tier, bytes: usize) -> usize {
        match tier {
            Tier::Vram(stage) => self.vram[stage].release(bytes),
            // RAM holds all experts or none.
            Tier::Ram | Tier::Disk => 0,
        }
    }
}

impl ExpertSource for ExpertStore {
    fn fetch(&self, experts: &[ExpertId]) -> Vec<Expert> {
        self.host.fetch(experts)
    }
}

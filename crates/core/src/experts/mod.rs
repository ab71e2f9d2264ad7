//! Where the routed experts live, and who computes them. One store serves all of a model's stages.

mod cpu;
mod gpu;
mod policy;

use std::rc::Rc;

use gpu::VramCache;
use strata_kernels::gpu::Gpu;
use strata_kernels::{DeviceError, Expert, ExpertId, ExpertSource};

use crate::protocol::engine::ExpertUse;

/// The fastest memory that holds an expert.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    Vram,
    Ram,
    Disk,
}

pub struct ExpertStore {
    /// By layer and index: all in RAM, or all mapped from disk.
    host: Rc<Vec<Vec<Expert>>>,
    vram: Option<VramCache>,
    usage: ExpertUse,
}

impl ExpertStore {
    pub fn new(host: Vec<Vec<Expert>>) -> Self {
        Self { usage: ExpertUse::new(host.iter().map(Vec::len)), host: Rc::new(host), vram: None }
    }

    /// Adds a cache on the GPU, with no slots yet.
    pub fn add_vram(&mut self, gpu: &Gpu, top_k: usize) -> Result<(), DeviceError> {
        let count = self.host.first().map_or(0, Vec::len);
        self.vram = Some(VramCache::new(gpu, self.host.clone(), self.host.len(), count, top_k)?);
        Ok(())
    }

    pub fn vram(&mut self) -> &mut VramCache {
        self.vram.as_mut().expect("a stage on a GPU has a cache")
    }

    pub fn usage(&self) -> &ExpertUse {
        &self.usage
    }

    pub fn tier(&self, expert: ExpertId) -> Tier {
        if self.vram.as_ref().is_some_and(|vram| vram.moe.slots.holds(expert)) {
            Tier::Vram
        } else if self.host[expert.layer][expert.index].gate.bytes().on_disk() {
            Tier::Disk
        } else {
            Tier::Ram
        }
    }

    /// Learns from the experts that a pass used, token by token for each layer, and starts to move the most used ones
    /// up. No pass may be running.
    pub fn rebalance(&mut self, used: &[ExpertId]) {
        for &expert in used {
            self.usage.count(expert);
        }
        if let Some(vram) = &mut self.vram {
            vram.rebalance(used);
        }
    }

    /// Frees at least this much of a tier if it can, and returns what it has freed. No pass may be running.
    pub fn release(&mut self, tier: Tier, bytes: usize) -> usize {
        match (tier, &mut self.vram) {
            (Tier::Vram, Some(vram)) => vram.release(bytes),
            // RAM holds all experts or none.
            (Tier::Vram, None) | (Tier::Ram | Tier::Disk, _) => 0,
        }
    }
}

impl ExpertSource for ExpertStore {
    fn fetch(&self, experts: &[ExpertId]) -> Vec<Expert> {
        self.host.fetch(experts)
    }
}

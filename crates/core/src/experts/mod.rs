//! Where the routed experts live, and who computes them. One store serves all of a model's stages.

mod cpu;
mod gpu;
mod host;
mod policy;
mod popularity;
mod ram;
mod reader;
mod scores;

use std::ops::Range;

pub use gpu::VramCache;
pub use host::HostExperts;
pub use ram::{Places, RamBudget, RamCache};
pub use scores::ScoreFile;
use strata_kernels::gpu::Gpu;
use strata_kernels::{DeviceError, ExpertId, ExpertSource};

use crate::protocol::engine::{ExpertUse, HostTiers};

/// Longer passes are prompts, which do not count towards the hit rates.
pub const DECODE_ROWS: usize = 32;
/// Experts that the load reads between two reports of progress.
const FILL_STEP: usize = 64;

pub struct ExpertStore {
    host: HostExperts,
    /// By stage.
    vram: Vec<VramCache>,
    top_k: usize,
    usage: ExpertUse,
    /// What the CPU's pass has used so far.
    used: Vec<ExpertId>,
    ram_hits: u64,
    disk_hits: u64,
}

impl ExpertStore {
    pub fn new(host: HostExperts, top_k: usize) -> Self {
        let usage = ExpertUse::new(host.layers().iter().map(Vec::len));
        Self { host, vram: Vec::new(), top_k, usage, used: Vec::new(), ram_hits: 0, disk_hits: 0 }
    }

    /// Adds the next stage's cache, with no slots yet.
    pub fn add_vram(&mut self, gpu: &Gpu, layers: Range<usize>) -> Result<(), DeviceError> {
        self.vram.push(VramCache::new(gpu, &self.host, layers, self.top_k)?);
        Ok(())
    }

    pub fn vram(&mut self, stage: usize) -> &mut VramCache {
        &mut self.vram[stage]
    }

    /// For each layer, the share of tokens that each expert has had in the long run.
    pub fn shares(&self) -> Vec<Vec<f32>> {
        match self.host.cache() {
            Some(mut cache) => cache.popularity().map(|layer| layer.shares.clone()).collect(),
            None => self.vram.iter().flat_map(|cache| cache.policy.shares()).collect(),
        }
    }

    /// They may be of a run with or without the MTP layer.
    pub fn set_shares(&mut self, shares: &[Vec<f32>]) {
        for cache in &mut self.vram {
            cache.policy.set_shares(shares.get(cache.layers.start..).unwrap_or_default());
        }
        if let Some(mut cache) = self.host.cache() {
            for (layer, shares) in cache.popularity().zip(shares) {
                layer.set_shares(shares);
            }
        }
    }

    pub fn usage(&self) -> &ExpertUse {
        &self.usage
    }

    pub fn in_vram(&self, expert: ExpertId) -> bool {
        self.vram.iter().any(|cache| cache.holds(expert))
    }

    /// Fills a cache in RAM with the best experts that VRAM lacks. `progress` hears the bytes so far, and their total.
    pub fn fill_ram(&self, progress: &mut dyn FnMut(u64, u64)) -> Result<(), DeviceError> {
        let Some(best) = self.host.cache().map(|mut cache| cache.keep_best(&|id| self.in_vram(id))) else {
            return Ok(());
        };
        let total = best.iter().map(|&id| self.host.describe(id).bytes() as u64).sum();
        let mut done = 0;
        for experts in best.chunks(FILL_STEP) {
            for expert in self.host.fetch(experts) {
                done += expert.wait().bytes() as u64;
            }
            progress(done, total);
        }
        self.rank(0);
        self.verify()
    }

    /// Call before a pass, with the RAM that conversations take.
    pub fn leave_ram(&self, bytes: usize) {
        if let Some(mut cache) = self.host.cache() {
            cache.leave(bytes);
        }
    }

    pub fn start_pass(&mut self, rows: usize) {
        self.used.clear();
        self.rank(rows);
    }

    fn rank(&self, rows: usize) {
        if let Some(mut cache) = self.host.cache() {
            cache.start_pass(rows > DECODE_ROWS, &|id| self.in_vram(id));
        }
    }

    /// Whether every read has succeeded.
    pub fn verify(&self) -> Result<(), DeviceError> {
        let failure = self.host.cache().and_then(|cache| cache.failure().cloned());
        failure.map_or(Ok(()), |failure| Err(DeviceError(failure)))
    }

    /// Learns from the experts that a pass of this many rows used, token by token for each layer.
    pub fn learn(&mut self, used: &[ExpertId], rows: usize) {
        let mut cache = self.host.cache();
        let is_mapped = self.host.is_mapped();
        for &expert in used {
            self.usage.count(expert);
            if rows > DECODE_ROWS || self.in_vram(expert) {
                continue;
            }
            if is_mapped || cache.as_ref().is_some_and(|cache| cache.was_read(expert)) {
                self.disk_hits += 1;
            } else {
                self.ram_hits += 1;
            }
        }
        if let Some(cache) = &mut cache {
            for token in used.chunks(self.top_k) {
                cache.observe(token);
            }
        }
    }

    /// `None` for a model without experts.
    pub fn host_tiers(&self) -> Option<HostTiers> {
        let total = self.host.layers().first()?.len() * self.host.layers().len();
        let on_host = total - self.vram.iter().map(VramCache::capacity).sum::<usize>();
        let (in_ram, read_bytes) = match self.host.cache() {
            Some(cache) => (cache.experts.min(on_host), cache.read_bytes),
            None if self.host.is_mapped() => (0, 0),
            None => (on_host, 0),
        };
        let Self { ram_hits, disk_hits, .. } = *self;
        Some(HostTiers { in_ram, on_disk: on_host - in_ram, ram_hits, disk_hits, read_bytes })
    }
}

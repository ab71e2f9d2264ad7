//! A cache of experts in VRAM. The GPU computes those that it holds or streams, and the CPU the others.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use strata_kernels::gpu::{Buffer, ExpertSlots, Gpu, Missing, Moe, footprint};
use strata_kernels::{DeviceError, ExpertId, Router};

use super::policy::CachePolicy;
use super::{ExpertStore, HostExperts};
use crate::layers::{Experts, MoeSpec};

/// Uploads that are started together. They end within a token or two.
const UPLOAD_BYTES: usize = 64 << 20;

/// Its slots and its policy count from its own first layer.
pub struct VramCache {
    pub moe: Moe,
    /// Since the cache was first filled.
    pub uploads: u64,
    pub(super) layers: Range<usize>,
    pub(super) policy: CachePolicy,
    top_k: usize,
    /// The layers that the latest pass has run.
    ran: Vec<usize>,
}

impl Experts<Gpu> for RefCell<ExpertStore> {
    fn forward(
        &self,
        gpu: &Gpu,
        moe: &MoeSpec,
        x: &Buffer,
        router: &Router<Gpu>,
        shared: &mut dyn FnMut() -> Option<Buffer>,
    ) -> Buffer {
        let mut store = self.borrow_mut();
        let cache = store.vram.iter_mut().find(|cache| cache.layers.contains(&moe.layer)).expect("it is on a card");
        let layer = moe.layer - cache.layers.start;
        cache.ran.push(layer);
        cache.moe.forward(gpu, layer, moe.routing, x, router, shared)
    }
}

impl VramCache {
    pub(super) fn new(gpu: &Gpu, host: &HostExperts, layers: Range<usize>, top_k: usize) -> Result<Self, DeviceError> {
        let count = host.layers().first().map_or(0, Vec::len);
        let slots = ExpertSlots::new(gpu, Rc::new(host.starting_at(layers.start)), layers.len(), count)?;
        let policy = CachePolicy::new(layers.len(), count);
        Ok(Self { moe: Moe::new(gpu, slots, top_k)?, uploads: 0, layers, policy, top_k, ran: Vec::new() })
    }

    /// The experts that it has room for.
    pub fn capacity(&self) -> usize {
        self.layers.len() * self.moe.slots.slots_per_layer()
    }

    pub(super) fn holds(&self, ExpertId { layer, index }: ExpertId) -> bool {
        self.layers.contains(&layer) && self.moe.slots.holds(ExpertId { layer: layer - self.layers.start, index })
    }

    /// The VRAM that [`VramCache::grow`] takes.
    pub fn step_bytes(&self) -> usize {
        footprint(self.moe.slots.slot_bytes())
    }

    /// Adds an empty slot to each layer. False if there is no room.
    pub fn grow(&mut self) -> bool {
        let has_grown = self.moe.slots.grow();
        self.policy.resize(self.moe.slots.slots_per_layer());
        has_grown
    }

    /// Fills every empty slot, telling `progress` how many bytes have come since it last heard.
    pub fn fill(&mut self, progress: &mut dyn FnMut(u64)) {
        for uploads in self.policy.fill().chunks(4 * self.layers.len().max(1)) {
            let before = self.moe.slots.uploaded_bytes();
            self.moe.slots.upload(uploads);
            self.moe.slots.wait_for_uploads();
            progress(self.moe.slots.uploaded_bytes() - before);
        }
    }

    /// Starts to fill every empty slot. Passes go on meanwhile, and use each batch as it arrives.
    pub fn refill(&mut self) {
        for uploads in self.policy.fill().chunks(self.batch_uploads()) {
            self.moe.slots.upload(uploads);
            self.uploads += uploads.len() as u64;
        }
    }

    pub fn start_pass(&mut self, gpu: &Gpu, missing: Missing) {
        self.ran.clear();
        self.moe.slots.start_pass(gpu, missing);
    }

    /// What the latest pass, of this many rows, has chosen. Of a long one, only the last rows are known.
    pub fn used(&self, rows: usize) -> Vec<ExpertId> {
        let mut used = Vec::new();
        for &layer in &self.ran {
            for routed in self.moe.routed(layer, rows) {
                used.push(ExpertId { layer: self.layers.start + layer, index: routed.expert as usize });
            }
        }
        used
    }

    /// Learns what a pass used, and starts to move the most used experts up. No pass may be running.
    pub fn rebalance(&mut self, used: &[ExpertId]) {
        for token in used.chunks(self.top_k.max(1)) {
            self.policy.observe(token[0].layer - self.layers.start, token.iter().map(|expert| expert.index));
        }
        if self.moe.slots.poll_uploads() {
            let uploads = self.policy.admit(self.batch_uploads());
            self.moe.slots.upload(&uploads);
            self.uploads += uploads.len() as u64;
        }
    }

    /// Frees a slot in each layer. False if there is none. No pass may be running.
    pub fn shrink(&mut self) -> bool {
        let has_shrunk = self.moe.slots.shrink();
        self.policy.resize(self.moe.slots.slots_per_layer());
        has_shrunk
    }

    fn batch_uploads(&self) -> usize {
        (UPLOAD_BYTES * self.layers.len()).div_ceil(self.moe.slots.slot_bytes().max(1)).max(1)
    }
}

//! A cache of experts in VRAM. The GPU computes those that it holds or streams, and the CPU the others.

use std::cell::RefCell;
use std::rc::Rc;

use strata_kernels::gpu::{Buffer, ExpertSlots, Gpu, Moe, footprint};
use strata_kernels::{DeviceError, ExpertId, ExpertSource};

use super::ExpertStore;
use super::policy::CachePolicy;
use crate::layers::{Experts, MoeSpec};

/// Uploads that are started together. They end within a token or two.
const UPLOAD_BYTES: usize = 64 << 20;

pub struct VramCache {
    pub moe: Moe,
    /// Since the cache was first filled.
    pub uploads: u64,
    policy: CachePolicy,
    layers: usize,
    top_k: usize,
    /// The layers that the latest pass has run.
    ran: Vec<usize>,
}

impl Experts<Gpu> for RefCell<ExpertStore> {
    fn forward(&self, gpu: &Gpu, moe: &MoeSpec, x: &Buffer, logits: &Buffer, overlap: &mut dyn FnMut()) -> Buffer {
        let mut store = self.borrow_mut();
        let vram = store.vram();
        vram.ran.push(moe.layer);
        vram.moe.forward(gpu, moe.layer, moe.routing, [x, logits], overlap)
    }
}

impl VramCache {
    pub(super) fn new(
        gpu: &Gpu,
        source: Rc<dyn ExpertSource>,
        layers: usize,
        count: usize,
        top_k: usize,
    ) -> Result<Self, DeviceError> {
        let moe = Moe::new(gpu, ExpertSlots::new(gpu, source, layers, count)?, top_k)?;
        Ok(Self { moe, uploads: 0, policy: CachePolicy::new(layers, count), layers, top_k, ran: Vec::new() })
    }

    /// The experts that it has room for.
    pub fn capacity(&self) -> usize {
        self.layers * self.moe.slots.slots_per_layer()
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

    /// Fills every empty slot, telling `progress` how many experts are in.
    pub fn fill(&mut self, progress: &mut dyn FnMut(usize)) {
        let mut done = 0;
        while let started @ 1.. = self.upload(4 * self.layers) {
            self.moe.slots.wait_for_uploads();
            done += started;
            progress(done);
        }
    }

    /// With `stream`, the GPU computes the missing experts too.
    pub fn start_pass(&mut self, gpu: &Gpu, stream: bool) {
        self.ran.clear();
        self.moe.slots.start_pass(gpu, stream);
    }

    /// What the latest pass, of this many rows, has chosen. Of a long one, only the last rows are known.
    pub fn used(&self, rows: usize) -> Vec<ExpertId> {
        let mut used = Vec::new();
        for &layer in &self.ran {
            for routed in self.moe.routed(layer, rows) {
                used.push(ExpertId { layer, index: routed.expert as usize });
            }
        }
        used
    }

    pub(super) fn rebalance(&mut self, used: &[ExpertId]) {
        for token in used.chunks(self.top_k.max(1)) {
            self.policy.observe(token[0].layer, token.iter().map(|expert| expert.index));
        }
        if self.moe.slots.poll_uploads() {
            let at_once = (UPLOAD_BYTES * self.layers).div_ceil(self.moe.slots.slot_bytes().max(1));
            self.uploads += self.upload(at_once) as u64;
        }
    }

    pub(super) fn release(&mut self, bytes: usize) -> usize {
        let mut freed = 0;
        while freed < bytes && self.moe.slots.shrink() {
            freed += self.step_bytes();
        }
        self.policy.resize(self.moe.slots.slots_per_layer());
        freed
    }

    /// Returns how many it has started.
    fn upload(&mut self, max_uploads: usize) -> usize {
        let uploads = self.policy.admit(max_uploads);
        self.moe.slots.upload(&uploads);
        uploads.len()
    }
}

//! A stage on a GPU. Its cache of experts yields VRAM to long passes and to pages, and takes it back afterwards.

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow;

use strata_kernels::DeviceError;
use strata_kernels::gpu::{Gpu, SHARED_ROWS};

use super::stage::{Blocks, Input, Layers, Output, Pass, Stage};
use super::vram::VramPlan;
use crate::experts::{ExpertStore, Tier};
use crate::protocol::engine::GpuStats;

/// Longer passes are prompts, which do not count towards the hit rate.
const DECODE_ROWS: usize = 32;

pub struct GpuStage {
    layers: Layers<Gpu>,
    plan: VramPlan,
    /// In each layer. Lowered if the card turns out to have less room than planned.
    max_slots: Cell<usize>,
    stats: RefCell<GpuStats>,
}

impl GpuStage {
    /// Fills the cache, telling `progress` how many experts are in and how many will be.
    pub fn new(
        layers: Layers<Gpu>,
        plan: VramPlan,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self, DeviceError> {
        let stats = GpuStats {
            vram_total_bytes: layers.device.card().limits().total_bytes as u64,
            total_experts: layers.model.manifest.experts.iter().map(|layer| layer.count).sum(),
            ..GpuStats::default()
        };
        let stage = Self { layers, max_slots: Cell::new(plan.slots), plan, stats: RefCell::new(stats) };
        let mut store = stage.layers.experts.borrow_mut();
        stage.grow_cache(&mut store);
        let capacity = store.vram().capacity();
        store.vram().fill(&mut |done| progress(done, capacity));
        drop(store);
        stage.gpu().card().fault()?;
        Ok(stage)
    }

    fn gpu(&self) -> &Gpu {
        &self.layers.device
    }

    /// VRAM that is free beyond what is assured to pages and states, or `None` if not even that is.
    fn spare_bytes(&self) -> Option<usize> {
        let still_assured = self.plan.assured_block_bytes.saturating_sub(self.gpu().block_bytes());
        self.gpu().card().spare_bytes().checked_sub(still_assured)
    }

    fn before_pass(&self, rows: usize) -> Result<(), DeviceError> {
        let store = &mut *self.layers.experts.borrow_mut();
        let mut stream = false;
        if rows > SHARED_ROWS {
            stream = self.borrow(store, rows)?;
        } else {
            self.grow_cache(store);
        }
        self.gpu().take_calls();
        store.vram().start_pass(self.gpu(), stream);
        Ok(())
    }

    /// For a pass that ran to its end.
    fn after_pass(&self, rows: usize) {
        let store = &mut *self.layers.experts.borrow_mut();
        let mut stats = self.stats.borrow_mut();
        let calls = self.gpu().take_calls();
        stats.launches_per_step = calls.launches;
        stats.syncs_per_step = calls.synchronizations;
        let used = store.vram().used(rows);
        if rows <= DECODE_ROWS {
            let hits = used.iter().filter(|&&expert| store.tier(expert) == Tier::Vram).count();
            stats.hits += hits as u64;
            stats.misses += (used.len() - hits) as u64;
        }
        store.rebalance(&used);
    }

    /// Takes from the cache what a long pass needs. Says whether experts must be streamed.
    fn borrow(&self, store: &mut ExpertStore, rows: usize) -> Result<bool, DeviceError> {
        let workspace_bytes = self.plan.workspace.bytes(rows.next_power_of_two());
        loop {
            let slots = &mut store.vram().moe.slots;
            slots.wait_for_uploads();
            let stream = !slots.holds_all();
            if !stream {
                slots.free_stream_buffers();
            }
            let has_buffers = self.gpu().borrow_workspace(workspace_bytes) && (!stream || slots.take_stream_buffers());
            if (has_buffers && self.spare_bytes().is_some()) || store.release(Tier::Vram, 1) == 0 {
                self.gpu().card().fault()?;
                if !has_buffers {
                    return Err(DeviceError("another program has taken VRAM that a long prompt needs".into()));
                }
                return Ok(stream);
            }
        }
    }

    fn return_borrowed(&self, store: &mut ExpertStore) {
        self.gpu().return_workspace();
        store.vram().moe.slots.free_stream_buffers();
    }

    fn grow_cache(&self, store: &mut ExpertStore) {
        let mut slots = store.vram().moe.slots.slots_per_layer();
        if slots == self.max_slots.get() {
            return;
        }
        self.return_borrowed(store);
        let cache = store.vram();
        while slots < self.max_slots.get() && self.spare_bytes() >= Some(cache.step_bytes()) {
            if cache.grow() {
                slots += 1;
            } else {
                self.max_slots.set(slots);
            }
        }
    }
}

impl Stage for GpuStage {
    fn forward(&self, pass: Pass, input: Input, output: Output) -> Result<ControlFlow<()>, DeviceError> {
        let rows = pass.batch.rows();
        self.before_pass(rows)?;
        let ended = self.layers.forward(pass, input, output)?;
        if ended.is_continue() {
            self.after_pass(rows);
        }
        Ok(ended)
    }

    fn blocks(&self) -> &dyn Blocks {
        &self.layers
    }

    fn make_room(&self) -> bool {
        let store = &mut *self.layers.experts.borrow_mut();
        let used_before = self.gpu().card().used_bytes();
        self.return_borrowed(store);
        self.gpu().card().used_bytes() < used_before || store.release(Tier::Vram, 1) > 0
    }

    fn chunk_tokens(&self) -> usize {
        self.plan.chunk_tokens
    }

    fn bandwidth(&self) -> std::io::Result<f64> {
        Ok(self.gpu().card().limits().bytes_per_second)
    }

    fn gpu_stats(&self) -> Option<GpuStats> {
        let mut store = self.layers.experts.borrow_mut();
        let cache = store.vram();
        Some(GpuStats {
            vram_used_bytes: self.gpu().card().used_bytes() as u64,
            cached_experts: cache.capacity(),
            uploads: cache.uploads,
            uploaded_bytes: cache.moe.slots.uploaded_bytes(),
            ..*self.stats.borrow()
        })
    }
}

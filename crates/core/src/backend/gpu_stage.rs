//! A stage on a GPU. Its cache of experts yields VRAM to long passes and to pages, and takes it back afterwards.

use std::cell::{Cell, RefCell, RefMut};

use strata_kernels::gpu::{Gpu, Missing, SHARED_ROWS, SPLIT_ROWS, footprint};
use strata_kernels::{Batch, Device, DeviceError};

use super::stage::{Blocks, Input, Layers, Pass, Stage};
use super::vram::VramPlan;
use crate::experts::{DECODE_ROWS, VramCache};
use crate::layers::BatchTokens;
use crate::protocol::engine::{CardStats, GpuStats};

pub struct GpuStage {
    layers: Layers<Gpu>,
    number: usize,
    plan: VramPlan,
    /// In each layer. Lowered if the card turns out to have less room than planned.
    max_slots: Cell<usize>,
    stats: RefCell<GpuStats>,
}

impl GpuStage {
    /// Fills the cache, telling `progress` the bytes of each step.
    pub fn new(
        layers: Layers<Gpu>,
        number: usize,
        plan: VramPlan,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Self, DeviceError> {
        let stage = Self { layers, number, max_slots: Cell::new(plan.slots), plan, stats: RefCell::default() };
        stage.grow_cache();
        stage.cache().fill(progress);
        stage.gpu().card().fault()?;
        Ok(stage)
    }

    fn gpu(&self) -> &Gpu {
        &self.layers.device
    }

    fn cache(&self) -> RefMut<'_, VramCache> {
        RefMut::map(self.layers.experts.borrow_mut(), |store| store.vram(self.number))
    }

    /// All that is free or lent.
    fn idle_bytes(&self) -> usize {
        self.gpu().card().spare_bytes() + self.gpu().borrowed_bytes() + self.cache().moe.slots.stream_buffer_bytes()
    }

    /// With what is cached too.
    fn obtainable_bytes(&self) -> usize {
        let idle_bytes = self.idle_bytes();
        let cache = self.cache();
        idle_bytes + cache.moe.slots.slots_per_layer() * cache.step_bytes()
    }

    /// Takes from the cache what a long pass needs.
    fn borrow(&self, rows: usize) -> Result<Missing, DeviceError> {
        let workspace_bytes = self.plan.borrowed_workspace_bytes(rows);
        let can_stream = self.plan.can_stream(rows, self.obtainable_bytes()) || rows > SPLIT_ROWS;
        loop {
            let mut cache = self.cache();
            let slots = &mut cache.moe.slots;
            slots.wait_for_uploads();
            let uploads = can_stream && !slots.holds_all();
            if !uploads {
                slots.free_stream_buffers();
            }
            if self.gpu().borrow_workspace(workspace_bytes) && (!uploads || slots.take_stream_buffers()) {
                return Ok(match rows {
                    _ if !uploads => Missing::OnCpu,
                    ..=SPLIT_ROWS => Missing::Split,
                    _ => Missing::Streamed { layers: self.layers.part.run_experts },
                });
            }
            drop(cache);
            self.gpu().card().fault()?;
            // The workspace may be an earlier pass's, and larger than this one has room for.
            if self.gpu().borrowed_bytes() > footprint(workspace_bytes) {
                self.gpu().return_workspace();
            } else if !self.cache().shrink() {
                return Err(DeviceError("another program has taken VRAM that a long prompt needs".into()));
            }
        }
    }

    fn return_borrowed(&self) {
        self.gpu().return_workspace();
        self.cache().moe.slots.free_stream_buffers();
    }

    /// False if it has not grown.
    fn grow_cache(&self) -> bool {
        let before = self.cache().moe.slots.slots_per_layer();
        if before == self.max_slots.get() {
            return false;
        }
        self.return_borrowed();
        let mut cache = self.cache();
        let mut slots = before;
        while slots < self.max_slots.get() && self.gpu().card().spare_bytes() >= cache.step_bytes() {
            if cache.grow() {
                slots += 1;
            } else {
                self.max_slots.set(slots);
            }
        }
        slots > before
    }
}

impl Stage for GpuStage {
    fn begin<'a>(
        &'a self,
        batch: &Batch,
        tokens: &'a BatchTokens,
        input: Input,
    ) -> Result<Box<dyn Pass + 'a>, DeviceError> {
        let mut missing = Missing::OnCpu;
        if batch.rows() > SHARED_ROWS {
            missing = self.borrow(batch.rows())?;
        } else if self.grow_cache() {
            self.cache().refill();
        }
        self.gpu().take_calls();
        self.cache().start_pass(self.gpu(), missing);
        Ok(self.layers.begin(batch, tokens, input))
    }

    fn learn(&self, rows: usize) {
        let store = &mut *self.layers.experts.borrow_mut();
        let mut stats = self.stats.borrow_mut();
        let calls = self.gpu().take_calls();
        stats.launches_per_step = calls.launches;
        stats.syncs_per_step = calls.synchronizations;
        let used = store.vram(self.number).used(rows);
        if rows <= DECODE_ROWS {
            let hits = used.iter().filter(|&&expert| store.in_vram(expert)).count();
            stats.hits += hits as u64;
            stats.misses += (used.len() - hits) as u64;
        }
        store.learn(&used, rows);
        store.vram(self.number).rebalance(&used);
    }

    fn replay(&self, sequence: usize, tokens: usize) {
        self.gpu().replay(sequence, tokens);
    }

    fn blocks(&self) -> &dyn Blocks {
        &self.layers
    }

    fn make_room(&self) -> bool {
        let used_before = self.gpu().card().used_bytes();
        self.return_borrowed();
        self.gpu().card().used_bytes() < used_before || self.cache().shrink()
    }

    fn chunk_tokens(&self, beside_answers: bool) -> usize {
        let tokens = self.plan.chunk_tokens(self.obtainable_bytes(), beside_answers);
        // There the experts that a long pass displaced would have to be read from disk again.
        if self.gpu().card().limits().unified.is_some() && self.cache().moe.slots.holds_all() {
            return tokens.min(self.plan.chunk_tokens(self.idle_bytes(), beside_answers).max(SPLIT_ROWS));
        }
        tokens
    }

    fn max_rows(&self) -> usize {
        self.plan.max_rows(self.obtainable_bytes())
    }

    fn logit_rows(&self) -> usize {
        self.plan.logit_bytes() / (4 * self.layers.model.vocab_size)
    }

    fn bandwidth(&self) -> std::io::Result<f64> {
        Ok(self.gpu().bandwidth())
    }

    fn gpu_stats(&self) -> Option<GpuStats> {
        let Layers { model, part, .. } = &self.layers;
        let cache = self.cache();
        let card = CardStats {
            name: self.gpu().card().limits().name.clone(),
            first_layer: part.layers.start,
            last_layer: part.layers.end - 1,
            vram_used_bytes: self.gpu().card().used_bytes() as u64,
            vram_total_bytes: self.gpu().card().limits().total_bytes as u64,
            cached_experts: cache.capacity(),
            total_experts: model.manifest.experts[part.experts.clone()].iter().map(|layer| layer.count).sum(),
        };
        Some(GpuStats {
            vram_used_bytes: card.vram_used_bytes,
            vram_total_bytes: card.vram_total_bytes,
            cached_experts: card.cached_experts,
            total_experts: card.total_experts,
            uploads: cache.uploads,
            uploaded_bytes: cache.moe.slots.uploaded_bytes(),
            cards: vec![card],
            ..*self.stats.borrow()
        })
    }
}

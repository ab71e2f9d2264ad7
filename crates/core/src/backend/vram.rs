//! How VRAM is shared out.
//!
//! Dense weights and a small workspace are fixed. The expert cache takes the rest, and yields it for as long as a long
//! prompt needs a larger workspace, or conversations need pages.

use strata_kernels::gpu::{
    Card, Gpu, Limits, SHARED_ROWS, SPLIT_ROWS, VramBudget, footprint, padded, slot_bytes, stream_buffer_bytes,
};
use strata_kernels::{BlockKind, DeviceError, PAGE_TOKENS};

use super::plan::{MAX_DRAFT_TOKENS, MIN_CONTEXT, MTP_WINDOW_TOKENS, Sizes};
use crate::model::Model;
use crate::protocol::engine::{EngineConfig, ExpertCache};
use crate::store::{Error, Header};
use crate::system::terminal::size;

/// The longer a pass, the more tokens share each upload of the missing experts. But from about half of this on, the
/// arithmetic hides the upload anyway.
const MAX_ROWS: usize = 10_240;
/// Borrowed workspaces come in steps, so that one serves for several passes.
const STEP_ROWS: usize = 512;
/// In the time of an upload, a card is taken to use this many times its bytes in the products of single tokens.
const PRODUCTS_PER_UPLOAD: usize = 450;
/// A chat's prompt saves its state after the system prompt and at its end. More may cut the pass into two chunks.
const SAVED_STATES: usize = 2;
/// Graphs get room for passes of this many sizes, with this many kernels in a layer and as many around them.
const GRAPH_PASSES: usize = 6;
const LAYER_KERNELS: usize = 16;
const MAX_GRAPH_BYTES: usize = 256 << 20;
const MAX_STAGING_BYTES: usize = 32 << 20;
const PLENTY: usize = 1 << 50;

/// For one card.
pub struct VramPlan {
    pub budget: VramBudget,
    /// In each layer: as many as were asked for, and as many of those as fit.
    pub wanted_slots: usize,
    pub slots: usize,
    /// For cached prompts: what neither experts nor the longest pass can use.
    pub prefix_bytes: usize,
    /// The longest sequence that has room once every expert has yielded.
    pub max_context: usize,
    /// For a short conversation's experts and passes.
    pub left_bytes: usize,
    /// A pass this long takes no longer than uploading its experts, which a shorter one would have to do too.
    upload_rows: usize,
    max_allocation_bytes: usize,
    sizes: Sizes,
    sequences: usize,
    context: usize,
}

impl VramPlan {
    pub fn new(
        sizes: &Sizes,
        config: &EngineConfig,
        wanted_slots: usize,
        available: usize,
        limits: &Limits,
    ) -> Result<Self, DeviceError> {
        let layers = || sizes.expert_matrices.iter().copied();
        let count = sizes.expert_count;
        let workspace = |rows| workspace_bytes(sizes, config.parallel, config.max_context, rows);
        let weights = sizes.dense + sizes.dense_tensors * padded(4);
        let budget = VramBudget {
            weights,
            // A short pass holds its buffers longer, so that launches can be joined.
            workspace: workspace(SHARED_ROWS).max(workspace(2 * (1 + MAX_DRAFT_TOKENS)) + sizes.journal),
            graphs: (GRAPH_PASSES * (sizes.layers + 1) * LAYER_KERNELS * limits.graph_node_bytes).min(MAX_GRAPH_BYTES),
            // A pass's inputs are a small part of its buffers.
            staging: (sizes.logits + SHARED_ROWS * sizes.token_buffers / 3).min(MAX_STAGING_BYTES),
        };
        let fixed = budget.fixed_bytes() + footprint(24 * layers().len() * count + 16);

        let state = block_bytes(sizes, BlockKind::State, 1);
        let mtp_pages = block_bytes(sizes, BlockKind::MtpPage, MTP_WINDOW_TOKENS / PAGE_TOKENS);
        let min_blocks = state + mtp_pages + page_bytes(sizes, config.max_context.min(MIN_CONTEXT));
        let Some(left) = available.checked_sub(fixed + min_blocks) else {
            let text = |bytes: usize| size(bytes as u64);
            return Err(DeviceError(format!(
                "the model needs {} of VRAM ({} of dense weights, {} of buffers, {} for its context), but {} is \
                 available; free some, lower --vram-reserve-mib, or use --device cpu",
                text(fixed + min_blocks),
                text(weights),
                text(fixed - weights),
                text(min_blocks),
                text(available),
            )));
        };

        let slot = footprint(slot_bytes(layers())).max(1);
        let wanted_slots = wanted_slots.min(count);
        let slots = if slot <= limits.max_allocation_bytes { wanted_slots.min(left / slot) } else { 0 };
        let pages = Gpu::blocks_in(available - fixed - state, sizes.layout.bytes(BlockKind::Page));
        let mut plan = Self {
            budget,
            wanted_slots,
            slots,
            prefix_bytes: 0,
            max_context: pages.saturating_mul(PAGE_TOKENS),
            left_bytes: left,
            upload_rows: PRODUCTS_PER_UPLOAD * (count - slots) * slot / sizes.read_per_token(0),
            max_allocation_bytes: limits.max_allocation_bytes,
            sizes: sizes.clone(),
            sequences: config.parallel,
            context: config.max_context,
        };
        let unused = left - slots * slot;
        plan.prefix_bytes = unused.saturating_sub(plan.borrowed_bytes(MAX_ROWS)).max(unused / 10);
        Ok(plan)
    }

    /// The least that holds a sequence of this length, with no expert cached.
    pub fn min_bytes(sizes: &Sizes, config: &EngineConfig, tokens: usize, limits: &Limits) -> usize {
        let Ok(plan) = Self::new(sizes, config, 0, PLENTY, limits) else { return PLENTY };
        let longer = page_bytes(sizes, tokens).saturating_sub(page_bytes(sizes, config.max_context.min(MIN_CONTEXT)));
        PLENTY - plan.left_bytes + longer
    }

    /// The same with all experts that are wanted, one whole conversation and passes of a good length.
    pub fn ample_bytes(sizes: &Sizes, config: &EngineConfig, limits: &Limits) -> usize {
        let plan = Self::new(sizes, config, wanted_slots(sizes, config.expert_cache), PLENTY, limits);
        PLENTY - plan.map_or(0, |plan| plan.surplus_bytes())
    }

    /// What the engine can do without, beside its experts, one whole conversation and passes of a good length.
    pub fn surplus_bytes(&self) -> usize {
        let sizes = &self.sizes;
        let experts = self.slots * footprint(slot_bytes(sizes.expert_matrices.iter().copied()));
        let conversations =
            page_bytes(sizes, self.context) + block_bytes(sizes, BlockKind::State, self.sequences + SAVED_STATES);
        self.left_bytes.saturating_sub(experts + conversations + self.borrowed_bytes(4 * STEP_ROWS))
    }

    pub fn borrowed_workspace_bytes(&self, rows: usize) -> usize {
        workspace_bytes(&self.sizes, self.sequences, self.context, rows.next_multiple_of(STEP_ROWS))
    }

    pub fn logit_bytes(&self) -> usize {
        self.sizes.logits
    }

    /// Whether this much VRAM has room for the stream buffers too.
    pub fn can_stream(&self, rows: usize, bytes: usize) -> bool {
        self.borrowed_bytes(rows) <= bytes && self.stream_buffer_bytes() <= self.max_allocation_bytes
    }

    /// The longest pass that this much VRAM has the buffers for.
    pub fn max_rows(&self, bytes: usize) -> usize {
        self.longest(|_| bytes)
    }

    /// The same, if the pass's pages and saved states must fit too.
    pub fn chunk_tokens(&self, bytes: usize, beside_answers: bool) -> usize {
        let states = block_bytes(&self.sizes, BlockKind::State, SAVED_STATES);
        let rows = self.longest(|rows| bytes.saturating_sub(page_bytes(&self.sizes, rows) + states));
        if beside_answers { rows.min(self.upload_rows.max(SPLIT_ROWS)) } else { rows }
    }

    /// `room` gives the bytes that a pass of some length leaves for its buffers.
    fn longest(&self, room: impl Fn(usize) -> usize) -> usize {
        let fits = |&rows: &usize| match rows {
            _ if self.borrowed_workspace_bytes(rows) > self.max_allocation_bytes => false,
            // The CPU can take all of a short pass's missing experts.
            STEP_ROWS => footprint(self.borrowed_workspace_bytes(rows)) <= room(rows),
            _ => self.can_stream(rows, room(rows)),
        };
        (1..=MAX_ROWS / STEP_ROWS).rev().map(|steps| steps * STEP_ROWS).find(fits).unwrap_or(SHARED_ROWS)
    }

    fn borrowed_bytes(&self, rows: usize) -> usize {
        footprint(self.borrowed_workspace_bytes(rows)) + 2 * footprint(self.stream_buffer_bytes())
    }

    fn stream_buffer_bytes(&self) -> usize {
        stream_buffer_bytes(self.sizes.expert_matrices.iter().copied(), self.sizes.expert_count)
    }
}

/// In each layer, given the sizes of the whole model.
pub fn wanted_slots(sizes: &Sizes, cache: ExpertCache) -> usize {
    match cache {
        ExpertCache::Auto => sizes.expert_count,
        ExpertCache::Off => 0,
        ExpertCache::Bytes(bytes) => {
            bytes as usize / footprint(slot_bytes(sizes.expert_matrices.iter().copied())).max(1)
        }
        ExpertCache::Experts(experts) => experts.div_ceil(sizes.expert_matrices.len().max(1)),
    }
}

fn workspace_bytes(sizes: &Sizes, sequences: usize, context: usize, rows: usize) -> usize {
    // A quarter more, for the gaps between buffers. By the time of the logits, half of them are free again.
    let buffers = rows * sizes.token_buffers / 4 * 5;
    buffers.max(buffers / 2 + sizes.logits) + Gpu::own_workspace_bytes(rows, sequences, context, sizes.expert_count)
}

fn block_bytes(sizes: &Sizes, kind: BlockKind, count: usize) -> usize {
    Gpu::slab_bytes(count, sizes.layout.bytes(kind))
}

fn page_bytes(sizes: &Sizes, tokens: usize) -> usize {
    block_bytes(sizes, BlockKind::Page, tokens / PAGE_TOKENS + 2)
}

/// The lowest `--vram-limit` under which this share of the experts is cached.
pub fn vram_limit_for(share: f64, header: &Header, config: &EngineConfig, card: &Card) -> Result<u64, Error> {
    let sizes = Sizes::of(&Model::for_engine(header, config)?, config.parallel);
    let slots = (share * sizes.expert_count as f64).round() as usize;
    let mut too_low = 0;
    let mut enough = PLENTY;
    while enough - too_low > 1 {
        let middle = usize::midpoint(too_low, enough);
        if VramPlan::new(&sizes, config, slots, middle, card.limits()).is_ok_and(|plan| plan.slots >= slots) {
            enough = middle;
        } else {
            too_low = middle;
        }
    }
    Ok(enough as u64 + config.vram_reserve_bytes)
}

#[cfg(test)]
mod tests {
    use strata_kernels::{CacheLayout, CacheSpec, KvType};

    use super::*;
    use crate::backend::unified::{Supply, gpu_share};

    const GIB: usize = 1 << 30;

    /// About Qwen3.8-Flash-Next in three bits, at its full context.
    fn flash_next() -> (Sizes, EngineConfig) {
        let mut layout = CacheLayout::new(KvType::Int8);
        for _ in 0..12 {
            layout.add(CacheSpec::Kv { heads: 2, dim: 256 });
            layout.add(CacheSpec::IndexKeys { dim: 128 });
        }
        layout.add(CacheSpec::State { floats: 29 << 20 });
        let sizes = Sizes {
            dense: 3 * GIB,
            dense_tensors: 1200,
            layers: 48,
            embedding: 0,
            experts: 47 * GIB,
            expert_matrices: vec![[704_000, 704_000, 921_600]; 48],
            expert_count: 512,
            top_k: 10,
            attended_tokens: None,
            min_chunk_tokens: 512,
            mapped: 0,
            token_buffers: 330_000,
            logits: 4 << 20,
            journal: 47 << 20,
            widening: 0,
            states: 4 * layout.bytes(BlockKind::State),
            layout,
        };
        (sizes, EngineConfig { max_context: 262_144, ..EngineConfig::new("") })
    }

    fn limits(max_allocation_bytes: usize) -> Limits {
        Limits { graph_node_bytes: 8 << 10, max_allocation_bytes, ..Limits::default() }
    }

    fn plan(available: usize, expert_cache: ExpertCache) -> Result<VramPlan, DeviceError> {
        let (sizes, config) = flash_next();
        VramPlan::new(&sizes, &config, wanted_slots(&sizes, expert_cache), available, &limits(usize::MAX))
    }

    #[test]
    fn unified_memory_holds_all_experts_if_the_heaps_and_the_ram_together_have_room() {
        let (sizes, config) = flash_next();
        // The heaps, what the firmware has set aside of them, and the RAM. Then the GPU's share, and its cost in RAM.
        for (given, expected, holds_experts) in [
            ([112, 96, 28], [96, 0], true),
            ([120, 0, 120], [87, 87], true),
            ([62, 0, 120], [62, 62], true),
            ([40, 0, 120], [40, 40], false),
            ([60, 8, 40], [44, 36], false),
        ] {
            let [vram, set_aside, ram] = given.map(|gib| gib * GIB);
            let share = gpu_share(&sizes, &config, &limits(4 * GIB), Supply { vram, set_aside, ram, encoder: 0 });
            assert_eq!(
                ([share.vram_bytes / GIB, share.ram_bytes / GIB], share.holds_experts),
                (expected, holds_experts)
            );
        }
    }

    #[test]
    fn a_pass_is_no_longer_than_one_allocation_has_the_buffers_for() {
        for (max_allocation_bytes, rows) in [(2 * GIB, 5120), (4 * GIB, 10_240), (GIB / 2, 512)] {
            let (sizes, config) = flash_next();
            let plan = VramPlan::new(&sizes, &config, 512, 24 * GIB, &limits(max_allocation_bytes)).unwrap();
            assert_eq!(plan.chunk_tokens(plan.left_bytes, false), rows);
            assert!(plan.borrowed_workspace_bytes(rows) <= max_allocation_bytes);
        }
    }

    #[test]
    fn a_12_gb_card_caches_experts_and_still_reaches_the_full_context() {
        let plan = plan(11 * GIB, ExpertCache::Auto).unwrap();
        assert!(plan.slots == 73 && plan.max_context > 262_144);
        let chunk_at = |depth: usize| plan.chunk_tokens(plan.left_bytes - plan.sizes.kv(depth), false);
        assert_eq!([0, 150_000, 262_144].map(chunk_at), [10_240, 10_240, 7168]);
    }

    #[test]
    fn the_cache_has_the_size_asked_for_or_as_much_as_fits() {
        let slots = |cache| plan(11 * GIB, cache).map(|plan| (plan.wanted_slots, plan.slots)).unwrap();
        assert_eq!(slots(ExpertCache::Off), (0, 0));
        assert_eq!(slots(ExpertCache::Experts(480)), (10, 10));
        assert_eq!(slots(ExpertCache::Bytes(GIB as u64)), (9, 9));
        assert_eq!(slots(ExpertCache::Bytes(100 * GIB as u64)), (512, 73));
    }

    #[test]
    fn less_memory_shrinks_the_cache_until_the_refusal_gives_the_figures() {
        let mut previous = usize::MAX;
        for available in (4 * GIB..80 * GIB).step_by(GIB / 3).rev() {
            let plan = plan(available, ExpertCache::Auto).unwrap();
            let fixed = plan.budget.fixed_bytes();
            assert!(plan.slots <= previous && fixed + plan.prefix_bytes + plan.slots * 48 * 2_329_600 <= available);
            let rows = plan.chunk_tokens(plan.left_bytes, false);
            assert!(rows == SHARED_ROWS || fixed + plan.borrowed_workspace_bytes(rows) < available);
            previous = plan.slots;
        }
        let refusal = plan(3 * GIB, ExpertCache::Auto).err().unwrap().0;
        assert!(
            refusal.contains("3.00 GiB of dense weights") && refusal.contains("3.00 GiB is available"),
            "{refusal}"
        );
    }
}

//! How VRAM is shared out.
//!
//! Dense weights and a small workspace are fixed. The expert cache takes the rest, and yields it for as long as a long
//! prompt needs a larger workspace, or conversations need pages.

use strata_kernels::gpu::{Card, Gpu, SHARED_ROWS, VramBudget, footprint, padded, slot_bytes, stream_buffer_bytes};
use strata_kernels::{BlockKind, DeviceError, PAGE_TOKENS};

use super::plan::{MIN_CONTEXT, Sizes};
use crate::model::Model;
use crate::protocol::engine::{EngineConfig, ExpertCache};
use crate::store::{Error, Header};
use crate::system::terminal::size;

/// The longer a pass, the more tokens share each upload of the missing experts.
const CHUNKS: [usize; 5] = [8192, 4096, 2048, 1024, 512];
/// Graphs get room for passes of this many sizes. A pass launches about two kernels for each dense tensor.
const GRAPH_PASSES: usize = 6;
const MAX_GRAPH_BYTES: usize = 256 << 20;
const MAX_STAGING_BYTES: usize = 32 << 20;

pub struct VramPlan {
    pub budget: VramBudget,
    pub chunk_tokens: usize,
    /// In each layer: as many as were asked for, and as many of those as fit.
    pub wanted_slots: usize,
    pub slots: usize,
    /// The cache leaves this much to pages and states, in use or not.
    pub assured_block_bytes: usize,
    /// The part of that which is for cached prompts.
    pub prefix_bytes: usize,
    /// The longest sequence that has room once every expert has yielded.
    pub max_context: usize,
    pub workspace: Workspace,
}

#[derive(Clone, Copy)]
pub struct Workspace {
    token_bytes: usize,
    logits_bytes: usize,
    sequences: usize,
    context: usize,
    experts: usize,
}

impl Workspace {
    pub fn bytes(&self, rows: usize) -> usize {
        // A quarter more, for the gaps between buffers.
        let own = Gpu::own_workspace_bytes(rows, self.sequences, self.context, self.experts);
        rows * self.token_bytes / 4 * 5 + self.logits_bytes + own
    }
}

impl VramPlan {
    pub fn new(
        sizes: &Sizes,
        config: &EngineConfig,
        available: usize,
        graph_node_bytes: usize,
    ) -> Result<Self, DeviceError> {
        let layers = || sizes.expert_matrices.iter().copied();
        let count = sizes.expert_count;
        let workspace = Workspace {
            token_bytes: sizes.token_buffers,
            logits_bytes: sizes.logits,
            sequences: config.parallel,
            context: config.max_context,
            experts: count,
        };
        let weights = sizes.dense + sizes.dense_tensors * padded(4);
        let mut budget = VramBudget {
            weights,
            workspace: workspace.bytes(SHARED_ROWS),
            blocks: 0,
            graphs: (GRAPH_PASSES * 2 * sizes.dense_tensors * graph_node_bytes).min(MAX_GRAPH_BYTES),
            // A pass's inputs are a small part of its buffers.
            staging: (sizes.logits + SHARED_ROWS * sizes.token_buffers / 8).min(MAX_STAGING_BYTES),
        };
        let fixed = budget.fixed_bytes() + footprint(24 * layers().len() * count + 16);

        let page = sizes.layout.bytes(BlockKind::Page);
        let state = sizes.layout.bytes(BlockKind::State);
        let pages = |tokens: usize| Gpu::slab_bytes(tokens / PAGE_TOKENS + 2, page);
        let states = Gpu::slab_bytes(sizes.states / state.max(1), state);
        let min_blocks = states + pages(config.max_context.min(MIN_CONTEXT));
        let Some(left) = available.checked_sub(fixed + min_blocks) else {
            let text = |bytes: usize| size(bytes as u64);
            return Err(DeviceError(format!(
                "the model needs {} of VRAM ({} of dense weights, {} of buffers, {} for its context), but {} is \
                 available; free some, lower --vram-reserve-mib or --parallel, or use --device cpu",
                text(fixed + min_blocks),
                text(weights),
                text(fixed - weights),
                text(min_blocks),
                text(available),
            )));
        };

        // The longest context comes before the speed of prefill, unless it would not fit anyway.
        let for_prefill = (left + min_blocks).saturating_sub(states + pages(config.max_context)).max(left * 3 / 10);
        let streaming = 2 * footprint(stream_buffer_bytes(layers(), count));
        let borrowed_bytes = |rows: usize| footprint(workspace.bytes(rows)) + streaming;
        let long_chunk = CHUNKS.into_iter().find(|&rows| borrowed_bytes(rows) <= for_prefill);
        let chunk_tokens = long_chunk.unwrap_or(SHARED_ROWS);
        budget.blocks = min_blocks + left - long_chunk.map_or(0, borrowed_bytes);

        let slot = footprint(slot_bytes(layers())).max(1);
        let wanted_slots = match config.expert_cache {
            ExpertCache::Auto => count,
            ExpertCache::Off => 0,
            ExpertCache::Bytes(bytes) => (bytes as usize / slot).min(count),
            ExpertCache::Experts(experts) => experts.div_ceil(layers().len().max(1)).min(count),
        };
        let for_prefixes = (left / 10).min(config.cache_ram_bytes.map_or(usize::MAX, |bytes| bytes as usize));
        let slots = wanted_slots.min((left - for_prefixes) / slot);
        Ok(Self {
            budget,
            chunk_tokens,
            wanted_slots,
            slots,
            assured_block_bytes: min_blocks + for_prefixes,
            prefix_bytes: for_prefixes,
            max_context: Gpu::blocks_in(budget.blocks - Gpu::slab_bytes(1, state), page).saturating_mul(PAGE_TOKENS),
            workspace,
        })
    }
}

/// The lowest `--vram-limit` under which this share of the experts is cached.
pub fn vram_limit_for(share: f64, header: &Header, config: &EngineConfig, card: &Card) -> Result<u64, Error> {
    let sizes = Sizes::of(&Model::for_engine(header, config)?, config.parallel);
    let slots = (share * sizes.expert_count as f64).round() as usize;
    let mut too_low = 0;
    let mut enough = 1 << 50;
    while enough - too_low > 1 {
        let middle = usize::midpoint(too_low, enough);
        if VramPlan::new(&sizes, config, middle, card.limits().graph_node_bytes).is_ok_and(|plan| plan.slots >= slots) {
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

    const GIB: usize = 1 << 30;

    /// About Qwen3.8-Flash-Next in three bits, at its full context.
    fn plan(available: usize, expert_cache: ExpertCache) -> Result<VramPlan, DeviceError> {
        let mut layout = CacheLayout::new(KvType::Int8);
        for _ in 0..12 {
            layout.add(CacheSpec::Kv { heads: 2, dim: 256 });
            layout.add(CacheSpec::IndexKeys { dim: 128 });
        }
        layout.add(CacheSpec::State { floats: 29 << 20 });
        let sizes = Sizes {
            dense: 3 * GIB,
            dense_tensors: 1200,
            embedding: 0,
            experts: 47 * GIB,
            expert_matrices: vec![[704_000, 704_000, 921_600]; 48],
            expert_count: 512,
            top_k: 10,
            attended_tokens: None,
            mapped: 0,
            token_buffers: 330_000,
            logits: 4 << 20,
            states: 4 * layout.bytes(BlockKind::State),
            layout,
        };
        let config = EngineConfig { expert_cache, max_context: 262_144, ..EngineConfig::new("") };
        VramPlan::new(&sizes, &config, available, 8 << 10)
    }

    #[test]
    fn a_12_gb_card_caches_experts_and_still_reaches_the_full_context() {
        let plan = plan(11 * GIB, ExpertCache::Auto).unwrap();
        assert_eq!((plan.chunk_tokens, plan.slots), (4096, 68));
        assert!(plan.budget.blocks > 262_144 * 14_000 + 4 * (116 << 20));
    }

    #[test]
    fn the_cache_has_the_size_asked_for_or_as_much_as_fits() {
        let slots = |cache| plan(11 * GIB, cache).map(|plan| (plan.wanted_slots, plan.slots)).unwrap();
        assert_eq!(slots(ExpertCache::Off), (0, 0));
        assert_eq!(slots(ExpertCache::Experts(480)), (10, 10));
        assert_eq!(slots(ExpertCache::Bytes(GIB as u64)), (9, 9));
        assert_eq!(slots(ExpertCache::Bytes(100 * GIB as u64)), (512, 68));
    }

    #[test]
    fn less_memory_shrinks_the_cache_until_the_refusal_gives_the_figures() {
        let mut previous = usize::MAX;
        for available in (4 * GIB..80 * GIB).step_by(GIB / 3).rev() {
            let plan = plan(available, ExpertCache::Auto).unwrap();
            let fixed = plan.budget.fixed_bytes();
            assert!(
                plan.slots <= previous && fixed + plan.assured_block_bytes + plan.slots * 48 * 2_329_600 <= available
            );
            assert!(
                plan.chunk_tokens == SHARED_ROWS
                    || fixed + plan.budget.blocks + plan.workspace.bytes(plan.chunk_tokens) < available
            );
            previous = plan.slots;
        }
        let refusal = plan(3 * GIB, ExpertCache::Auto).err().unwrap().0;
        assert!(
            refusal.contains("3.00 GiB of dense weights") && refusal.contains("3.00 GiB is available"),
            "{refusal}"
        );
    }
}

//! Loads a model onto one or more GPUs, each with a stage of its own.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use strata_kernels::gpu::{Card, Gpu};
use strata_kernels::{Bytes, DeviceError};

use super::cards::{Cards, Share};
use super::encoder::{self, Encoder};
use super::gpu_stage::GpuStage;
use super::load::{Loader, Progress};
use super::plan::MIN_CONTEXT;
use super::self_check;
use super::stage::{Layers, Stage};
use super::start::{Load, LoadError, Placement, Started, describe};
use super::vram::VramPlan;
use crate::experts::ExpertStore;
use crate::protocol::engine::{Device, ExpertCache, NeighbourVram};
use crate::system::terminal::size;

impl Load<'_> {
    pub fn onto_gpus(mut self, mut cards: Cards, progress: Progress) -> Result<Started, LoadError> {
        let config = self.config;
        cards.check(|card| self.check(card, progress))?;
        let limit = config.vram_limit_bytes.map_or(usize::MAX, |bytes| bytes as usize);
        let neighbours = config.neighbours.unwrap_or_default();
        for card in &cards.open {
            let free = card.free_bytes().saturating_sub(neighbours.unused_bytes as usize);
            card.set_budget(free.min(limit).saturating_sub(config.vram_reserve_bytes as usize));
        }
        let host = self.cpu()?;
        let mut loader = Loader::new(host.pool(), &self.plan, &self.sizes, progress);
        let mut encoder = None;
        self.check_room(&cards, neighbours)?;
        if let Some(tower) = self.tower.take() {
            let largest = cards.open.iter().max_by_key(|card| card.spare_bytes()).expect("there is a card");
            encoder = Some(Encoder::on_gpu(tower, largest, &host, &mut loader)?);
        }
        let mut shares = cards.share_out(&self.model, config)?;
        if config.neighbours.is_some() {
            shares = cards.leave_surplus(&shares, &self.model, config)?;
        }
        self.warnings.append(&mut cards.warnings);

        let tables = loader.tables(&self.model)?;
        let mut loaded = Vec::new();
        for share in &shares {
            let gpu = Gpu::new(&share.card, host.sibling(share.part.layout, 0), share.plan.budget)?;
            loaded.push((loader.dense(&self.model, &share.part, &tables, &gpu)?, gpu));
        }
        let mut store = ExpertStore::new(loader.experts(&self.model)?, self.sizes.top_k);
        let arenas = loader.expert_arenas;
        for (share, (_, gpu)) in shares.iter().zip(&loaded) {
            store.add_vram(gpu, share.part.experts.clone())?;
        }
        self.pin(&mut store, &shares, &arenas, progress);
        self.warn_of_small_cache(&shares);
        let scores = self.read_scores(&mut store)?;

        let mut description = format!("CUDA ({})", Vec::from_iter(shares.iter().map(describe_share)).join("; "));
        if self.sizes.experts > 0 {
            description += &format!(" and {}", describe(&host));
        }
        let max_context = shares.iter().map(|share| share.plan.max_context).min().expect("there is a card");
        let prefix_vram_bytes = self.prefix_vram_bytes(&shares);
        let experts = Rc::new(RefCell::new(store));
        let total_bytes = shares.iter().map(|share| cache_bytes(share, share.plan.slots)).sum();
        let mut done_bytes = 0;
        let mut stages: Vec<Box<dyn Stage>> = Vec::new();
        for (share, (weights, device)) in shares.into_iter().zip(loaded) {
            let layers =
                Layers { model: self.model.clone(), part: share.part, experts: experts.clone(), weights, device };
            let mut filling = |bytes| {
                done_bytes += bytes;
                progress("filling the expert cache", done_bytes, total_bytes);
            };
            stages.push(Box::new(GpuStage::new(layers, stages.len(), share.plan, &mut filling)?));
        }
        let placement = Placement {
            stages,
            experts,
            scores,
            encoder,
            cards: cards.open,
            description,
            arithmetic: format!("CUDA {:?}", config.gpu_bypass),
            max_context,
            prefix_vram_bytes: Some(prefix_vram_bytes),
        };
        let started = self.finish(placement, progress)?;
        // A shape that the kernels cannot take, or a fault, should end the load and not the first request.
        started.runner.try_one_token()?;
        Ok(started)
    }

    /// A model that would fit without its neighbours takes their place, rather than the CPU or a shorter context.
    fn check_room(&self, cards: &Cards, neighbours: NeighbourVram) -> Result<(), LoadError> {
        let config = self.config;
        let count = cards.open.len();
        let spare: usize = cards.open.iter().map(|card| card.spare_bytes()).sum();
        let tower_bytes = self.tower.as_ref().map_or(0, encoder::vram_bytes);
        for tokens in [config.assured_context, MIN_CONTEXT].map(|tokens| tokens.min(config.max_context)) {
            let needed = VramPlan::min_bytes(&self.sizes, config, tokens, cards.open[0].limits().graph_node_bytes);
            match (needed + tower_bytes).saturating_sub(spare).div_ceil(count) as u64 {
                0 => break,
                missing_bytes if missing_bytes <= neighbours.claimed_bytes => {
                    return Err(LoadError::Crowded { missing_bytes });
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Compares the GPU with the CPU. This also loads the kernels, so the VRAM that is free afterwards is ours.
    fn check(&self, card: &Arc<Card>, progress: Progress) -> Result<(), DeviceError> {
        let mut cases = self_check::cases(&self.model.manifest, self.model.layout.kv_type());
        if let Some(tower) = &self.tower {
            cases.extend(self_check::cases(&tower.manifest, tower.layout.kv_type()));
        }
        for mut case in cases {
            case.precision = self.precision();
            progress("checking the GPU", 0, 0);
            case.check(card).map_err(|error| match self.config.device {
                Device::Cuda(_) => DeviceError(format!("{error}; try --gpu-bypass, or use --device cpu")),
                _ => error,
            })?;
        }
        Ok(())
    }

    fn pin(&mut self, store: &mut ExpertStore, shares: &[Share], arenas: &[Bytes], progress: Progress) {
        let mut pinned = 0;
        let mut refused = 0;
        for (stage, share) in shares.iter().enumerate() {
            let own = arenas.get(share.part.experts.clone()).unwrap_or_default();
            refused += store.vram(stage).moe.slots.pin(own, &mut |bytes| {
                pinned += bytes as u64;
                progress("pinning experts", pinned, self.sizes.experts as u64);
            });
        }
        if refused > 0 {
            let refused = size(refused as u64);
            self.warnings.push(format!("the system refused to pin {refused} of experts: expect slower prompts"));
        }
    }

    fn warn_of_small_cache(&mut self, shares: &[Share]) {
        let fits: u64 = shares.iter().map(|share| cache_bytes(share, share.plan.slots)).sum();
        let wanted: u64 = shares.iter().map(|share| cache_bytes(share, share.plan.wanted_slots)).sum();
        if self.config.expert_cache != ExpertCache::Auto && fits < wanted {
            let fits = size(fits);
            let wanted = size(wanted);
            self.warnings.push(format!("the expert cache is {fits} and not {wanted}, because VRAM has no more room"));
        }
    }

    /// A page has a part on every card, so the card with the least room for its part decides.
    fn prefix_vram_bytes(&self, shares: &[Share]) -> usize {
        let pages = shares.iter().filter_map(|share| share.plan.prefix_bytes.checked_div(share.sizes.kv(1))).min();
        let bytes = pages.unwrap_or(0) * self.sizes.kv(1);
        bytes.min(self.config.cache_ram_bytes.map_or(usize::MAX, |bytes| bytes as usize))
    }
}

fn cache_bytes(share: &Share, slots: usize) -> u64 {
    (slots * share.sizes.experts / share.sizes.expert_count.max(1)) as u64
}

fn describe_share(Share { card, sizes, plan, .. }: &Share) -> String {
    let name = &card.limits().name;
    let layers = sizes.expert_matrices.len();
    match layers * sizes.expert_count {
        0 => name.clone(),
        all => format!("{name}, {} of {all} experts", layers * plan.slots),
    }
}

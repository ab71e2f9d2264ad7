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
use super::plan::{HostPlan, MIN_CONTEXT};
use super::self_check;
use super::stage::{Layers, Stage};
use super::start::{Load, LoadError, Placement, Started, available_ram, describe};
use super::unified::{Supply, gpu_share};
use super::vram::VramPlan;
use crate::experts::ExpertStore;
use crate::protocol::engine::{EngineConfig, ExpertCache, NeighbourVram};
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
        if !self.share_ram(&cards) {
            self.check_residence()?;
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

        let api = cards.open[0].limits().api;
        let mut description = format!("{api} ({})", Vec::from_iter(shares.iter().map(describe_share)).join("; "));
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
            arithmetic: format!("{api} {:?}", config.gpu_bypass),
            max_context,
            prefix_vram_bytes: Some(prefix_vram_bytes),
        };
        let started = self.finish(placement, progress)?;
        // A shape that the kernels cannot take, or a fault, should end the load and not the first request.
        started.runner.try_one_token()?;
        Ok(started)
    }

    /// Divides the RAM with a GPU that shares it. True if that holds all experts, and the host none.
    fn share_ram(&mut self, cards: &Cards) -> bool {
        let [card] = &cards.open[..] else { return false };
        let Some(set_aside) = card.limits().unified else { return false };
        let config = self.config;
        let available = available_ram();
        let encoder_bytes = self.tower.as_ref().map_or(0, |tower| encoder::host_bytes(tower, true));
        let host_experts = if self.can_map_experts() { 0 } else { self.sizes.experts };
        let ram = available.min(config.ram_limit_bytes.map_or(usize::MAX, |bytes| bytes as usize));
        let supply = Supply {
            vram: card.spare_bytes(),
            set_aside: set_aside.saturating_sub(card.limits().total_bytes.saturating_sub(card.free_bytes())),
            ram: ram.saturating_sub(encoder_bytes + host_experts),
            encoder: self.tower.as_ref().map_or(0, encoder::vram_bytes),
        };
        let share = gpu_share(&self.sizes, config, card.limits(), supply);
        card.set_budget(share.vram_bytes);
        let is_held_once = share.holds_experts && host_experts == 0;
        let host_config = EngineConfig { map_experts: config.map_experts || is_held_once, ..config.clone() };
        self.plan = HostPlan::new(&self.sizes, true, &host_config, available, encoder_bytes + share.ram_bytes);
        is_held_once
    }

    /// A model that would fit without its neighbours takes their place, rather than the CPU or a shorter context.
    fn check_room(&self, cards: &Cards, neighbours: NeighbourVram) -> Result<(), LoadError> {
        let config = self.config;
        let count = cards.open.len();
        let spare: usize = cards.open.iter().map(|card| card.spare_bytes()).sum();
        let tower_bytes = self.tower.as_ref().map_or(0, encoder::vram_bytes);
        for tokens in [config.assured_context, MIN_CONTEXT].map(|tokens| tokens.min(config.max_context)) {
            let needed = VramPlan::min_bytes(&self.sizes, config, tokens, cards.open[0].limits());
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
            case.check(card).map_err(|error| match self.config.device.named() {
                Some(_) => DeviceError(format!("{error}; try --gpu-bypass, or use --device cpu")),
                None => error,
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

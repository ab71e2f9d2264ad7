//! A cache of experts in RAM, for a model whose experts do not all fit there.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_kernels::{Arena, Expert, ExpertId, Fetched};

use super::popularity::Popularity;
use super::reader::Reader;
use crate::store::FileRange;
use crate::system::memory;

/// How often it looks whether other programs need memory.
const PRESSURE_INTERVAL: Duration = Duration::from_secs(1);

/// Where an expert's gate, up and down are.
pub type Places = [Option<FileRange>; 3];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RamBudget {
    /// For the experts and the conversations together.
    pub bytes: usize,
    /// For the experts that are in use at one time.
    pub min_bytes: usize,
    /// What is left to the system and to other programs.
    pub reserve_bytes: usize,
}

/// The lowest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    InVram,
    /// Read for a prompt. That uses nearly all experts, and must not displace those that its later layers need.
    Passing,
    /// The bits of a score, which is never negative, and so sorts as they do.
    Scored(u32),
}

struct Layer {
    places: Vec<Places>,
    held: Vec<Option<Fetched>>,
    popularity: Popularity,
    /// The memory for one expert.
    room_bytes: usize,
}

pub struct RamCache {
    layers: Vec<Layer>,
    reader: Reader,
    budget: RamBudget,
    bytes: usize,
    max_bytes: usize,
    /// The most that the system could spare when it was last asked.
    system_bytes: usize,
    system_asked: Instant,
    /// All that are held, as they ranked at the start of the pass or when they came.
    ranking: BinaryHeap<Reverse<(Rank, ExpertId)>>,
    is_prompt: bool,
    read_in_pass: HashSet<ExpertId>,
    /// Without those that VRAM holds too.
    pub experts: usize,
    pub read_bytes: u64,
}

impl RamCache {
    /// `places` are by layer and index.
    pub fn new(places: Vec<Vec<Places>>, budget: RamBudget) -> std::io::Result<Self> {
        let mut layers = Vec::new();
        for places in places {
            let room_bytes = places[0].iter().flatten().map(|place| FileRange::room(place.bytes())).sum();
            let count = places.len();
            layers.push(Layer { places, held: vec![None; count], popularity: Popularity::new(count), room_bytes });
        }
        Ok(Self {
            layers,
            reader: Reader::new()?,
            budget,
            bytes: 0,
            max_bytes: budget.bytes,
            system_bytes: usize::MAX,
            system_asked: Instant::now(),
            ranking: BinaryHeap::new(),
            is_prompt: true,
            read_in_pass: HashSet::new(),
            experts: 0,
            read_bytes: 0,
        })
    }

    pub fn popularity(&mut self) -> impl Iterator<Item = &mut Popularity> {
        self.layers.iter_mut().map(|layer| &mut layer.popularity)
    }

    /// Counts one token's choices in one layer.
    pub fn observe(&mut self, experts: &[ExpertId]) {
        self.layers[experts[0].layer].popularity.observe(experts.iter().map(|expert| expert.index));
    }

    pub fn was_read(&self, expert: ExpertId) -> bool {
        self.read_in_pass.contains(&expert)
    }

    pub fn failure(&self) -> Option<&String> {
        self.reader.failure()
    }

    /// Yields to conversations that now take this much, and to other programs.
    pub fn leave(&mut self, bytes: usize) {
        if self.system_asked.elapsed() >= PRESSURE_INTERVAL {
            self.system_asked = Instant::now();
            if let Some(available) = memory::available(&[]) {
                self.system_bytes = (self.bytes + available.bytes as usize).saturating_sub(self.budget.reserve_bytes);
            }
        }
        self.max_bytes = self.budget.bytes.saturating_sub(bytes).min(self.system_bytes).max(self.budget.min_bytes);
        while self.bytes > self.max_bytes && self.evict().is_some() {}
    }

    pub fn start_pass(&mut self, is_prompt: bool, in_vram: &dyn Fn(ExpertId) -> bool) {
        self.is_prompt = is_prompt;
        self.read_in_pass.clear();
        let mut ranks = Vec::with_capacity(self.ranking.len());
        for &Reverse((_, expert)) in &self.ranking {
            let rank = if in_vram(expert) { Rank::InVram } else { Rank::Scored(self.score(expert).to_bits()) };
            ranks.push(Reverse((rank, expert)));
        }
        self.experts = ranks.iter().filter(|rank| rank.0.0 != Rank::InVram).count();
        self.ranking = ranks.into();
    }

    /// Drops all but the best of those that VRAM lacks, as many as there is room for, and returns those.
    pub fn keep_best(&mut self, in_vram: &dyn Fn(ExpertId) -> bool) -> Vec<ExpertId> {
        let mut best = Vec::new();
        for (number, layer) in self.layers.iter().enumerate() {
            best.extend((0..layer.held.len()).map(|index| ExpertId { layer: number, index }));
        }
        best.retain(|&expert| !in_vram(expert));
        best.sort_by_key(|&expert| (Reverse(self.score(expert).to_bits()), expert.index));
        let mut bytes = 0;
        best.retain(|expert| {
            bytes += self.layers[expert.layer].room_bytes;
            bytes <= self.max_bytes
        });
        // Only the fill of VRAM has come before.
        while self.evict().is_some() {}
        best.sort();
        best
    }

    /// `like` gives each expert's shapes.
    pub fn fetch<'a>(&mut self, experts: &[ExpertId], like: impl Fn(ExpertId) -> &'a Expert) -> Vec<Fetched> {
        // Those that are held come first, since an expert that is in use is not evicted.
        let held = Vec::from_iter(experts.iter().map(|expert| self.layers[expert.layer].held[expert.index].clone()));
        let mut fetched = Vec::new();
        for (&expert, held) in experts.iter().zip(held) {
            fetched.push(held.unwrap_or_else(|| self.read(expert, like(expert))));
        }
        fetched
    }

    fn score(&self, expert: ExpertId) -> f32 {
        self.layers[expert.layer].popularity.score(expert.index)
    }

    fn read(&mut self, expert: ExpertId, like: &Expert) -> Fetched {
        let room_bytes = self.layers[expert.layer].room_bytes;
        let mut spare = Vec::new();
        while self.bytes + room_bytes > self.max_bytes {
            let Some(rooms) = self.evict() else { break };
            spare.extend(rooms);
        }
        self.read_in_pass.insert(expert);
        let mut matrices = Vec::new();
        for (matrix, place) in self.layers[expert.layer].places[expert.index].iter().enumerate() {
            let Some(place) = place else { continue };
            let bytes = FileRange::room(place.bytes());
            // A used room is quicker, as the system need not clear it.
            let used = spare.iter().position(|room| room.len() == bytes).map(|at| spare.swap_remove(at));
            let Some(room) = used.or_else(|| Arena::among_many(bytes).ok()) else {
                // The file's mapping needs no memory of ours.
                return Arc::new(like.clone().into());
            };
            matrices.push((matrix, place.clone(), room));
            self.read_bytes += place.bytes() as u64;
        }
        let fetched = self.reader.start(like, matrices);
        let rank = if self.is_prompt { Rank::Passing } else { Rank::Scored((self.score(expert) + 1.0).to_bits()) };
        self.ranking.push(Reverse((rank, expert)));
        self.layers[expert.layer].held[expert.index] = Some(fetched.clone());
        self.bytes += room_bytes;
        fetched
    }

    /// Drops the lowest expert that is not in use, and returns its memory.
    fn evict(&mut self) -> Option<Vec<Arena>> {
        let mut in_use = Vec::new();
        let mut evicted = None;
        while evicted.is_none()
            && let Some(lowest) = self.ranking.pop()
        {
            let Reverse((_, expert)) = lowest;
            let layer = &mut self.layers[expert.layer];
            evicted = layer.held[expert.index].take_if(|held| Arc::strong_count(held) == 1);
            match evicted {
                Some(_) => self.bytes -= layer.room_bytes,
                None => in_use.push(lowest),
            }
        }
        self.ranking.extend(in_use);
        let expert = evicted?;
        let matrices =
            Vec::from_iter(expert.wait().matrices().into_iter().flatten().map(|matrix| matrix.bytes().clone()));
        drop(expert);
        Some(matrices.into_iter().filter_map(|bytes| bytes.into_arena()).collect())
    }
}

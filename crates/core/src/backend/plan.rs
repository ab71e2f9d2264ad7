//! How much host memory a model needs, and what is done when there is less.

use strata_kernels::cpu::ATTENTION_SCRATCH_BYTES;
use strata_kernels::{BlockKind, CacheLayout, KvType, PAGE_TOKENS};

use super::encoder;
use crate::experts::RamBudget;
use crate::layers::{ExpertTensors, dense_bytes};
use crate::model::{Model, Part, converted, target_format};
use crate::protocol::admin::Purpose;
use crate::protocol::engine::EngineConfig;
use crate::store::{Error, FileRange, Header, Tensor};
use crate::system::physical_cores;
use crate::vision::Tower;

const MIN_CHUNK_TOKENS: usize = 512;
pub const MAX_DRAFT_TOKENS: usize = 15;
/// The MTP layer starts afresh after this many tokens.
pub const MTP_WINDOW_TOKENS: usize = 4096;
/// The program itself, the header and a grammar's tables.
const OVERHEAD_BYTES: usize = 64 << 20;
/// A load fails without room for this much context.
pub const MIN_CONTEXT: usize = 4096;
/// The conversation that `--cache-ram` holds by default has this many snapshots.
const KEPT_SNAPSHOTS: usize = 4;
/// A cache of experts leaves this part of the available memory alone.
pub(super) const RESERVE_DIVISOR: usize = 16;
/// More cores look a codebook up as fast as a desktop's memory delivers it, so larger weights would only slow them.
const MAX_WIDENING_THREADS: usize = 8;

/// Host memory for running on the CPU. With a GPU the engine needs less.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryNeed {
    /// With the experts left on disk.
    pub required_bytes: u64,
    /// With the experts in RAM.
    pub wanted_bytes: u64,
    /// Beyond either: for the context that is assured, and the most that conversations, cached prompts and wider
    /// weights could use.
    pub context_bytes: u64,
    pub max_extra_bytes: u64,
}

pub fn memory_need(header: &Header, config: &EngineConfig) -> Result<MemoryNeed, Error> {
    let model = match &config.quantize {
        Some(quantize) => Model::for_engine(&converted(header, target_format(&quantize.format)?), config)?,
        None => Model::for_engine(header, config)?,
    };
    let sizes = Sizes::of(&model, config.parallel);
    let min_context = config.max_context.min(MIN_CONTEXT);
    let assured_context = config.max_context.min(config.assured_context).max(min_context);
    let conversation = sizes.kv(config.max_context.max(MIN_CONTEXT)) + KEPT_SNAPSHOTS * sizes.state();
    let max_extra = match model.purpose() {
        Purpose::Generation => {
            config.parallel * conversation + config.cache_ram_bytes.map_or(conversation, |bytes| bytes as usize)
        }
        Purpose::Embedding | Purpose::Reranking => conversation,
    };
    let mut required = sizes.required(min_context);
    if let Some(vision) = &config.vision {
        required += encoder::host_bytes(&Tower::read(vision, model.hidden, KvType::F32)?, false);
    }
    Ok(MemoryNeed {
        required_bytes: required as u64,
        wanted_bytes: (required + if config.map_experts { 0 } else { sizes.experts }) as u64,
        context_bytes: (sizes.kv(assured_context + PAGE_TOKENS) - sizes.kv(min_context)) as u64,
        max_extra_bytes: (max_extra + sizes.widening) as u64,
    })
}

/// A model's parts, in bytes.
#[derive(Debug, Clone)]
pub struct Sizes {
    /// The weights that every token uses, the head included.
    pub dense: usize,
    pub(crate) dense_tensors: usize,
    pub(crate) layers: usize,
    /// The embedding table, unless it is also the head.
    pub embedding: usize,
    pub experts: usize,
    /// What all of these would take more with their codebooks looked up.
    pub(crate) widening: usize,
    /// One expert's gate, up and down in each layer, and how many experts a layer has.
    pub(crate) expert_matrices: Vec<[usize; 3]>,
    pub(crate) expert_count: usize,
    pub(crate) top_k: usize,
    pub(crate) attended_tokens: Option<usize>,
    /// An encoder takes its longest text in one pass.
    pub(crate) min_chunk_tokens: usize,
    /// Tables that are always read from disk.
    pub mapped: usize,
    /// Buffers, for each token of a pass.
    pub token_buffers: usize,
    pub logits: usize,
    /// What recurrent layers keep of a draft until it has been checked.
    pub(crate) journal: usize,
    /// The recurrent state of every running sequence, and at least one more to save a state in.
    pub states: usize,
    pub(crate) layout: CacheLayout,
}

impl Sizes {
    pub fn of(model: &Model, parallel: usize) -> Self {
        Self::of_part(model, &model.all(), parallel)
    }

    pub(crate) fn of_part(model: &Model, part: &Part, parallel: usize) -> Self {
        let manifest = &model.manifest;
        let layout = part.layout;
        let embedding = manifest.tables[model.embedding.0].bytes();
        let experts = &manifest.experts[part.experts.clone()];
        let mut vectors = manifest.vectors[part.vectors.clone()].to_vec();
        vectors.extend(experts.iter().flat_map(ExpertTensors::biases).cloned());
        let widened =
            manifest.matrices[part.matrices.clone()].iter().chain(experts.iter().flat_map(ExpertTensors::stacks));
        Self {
            dense: dense_bytes(&manifest.matrices[part.matrices.clone()], &vectors),
            embedding: if model.tied_output().is_some() { 0 } else { embedding },
            experts: experts.iter().map(ExpertTensors::bytes).sum(),
            widening: widened.map(Tensor::widening_bytes).sum(),
            dense_tensors: part.matrices.len() + vectors.len(),
            layers: part.layers.len(),
            expert_matrices: experts.iter().map(ExpertTensors::matrix_bytes).collect(),
            expert_count: experts.first().map_or(0, |layer| layer.count),
            top_k: experts.first().map_or(0, |layer| layer.top_k),
            attended_tokens: manifest.attended_tokens,
            min_chunk_tokens: MIN_CHUNK_TOKENS.max(if model.is_encoder() { model.context_length } else { 0 }),
            mapped: manifest.tables.iter().map(Tensor::bytes).sum::<usize>() - embedding,
            token_buffers: 4 * model.activation_floats(),
            logits: if part.is_last { 4 * model.vocab_size * parallel.max(1 + MAX_DRAFT_TOKENS) } else { 0 },
            journal: 4 * manifest.journal_floats * (1 + MAX_DRAFT_TOKENS),
            states: layout.bytes(BlockKind::State).saturating_mul(parallel.max(2)),
            layout,
        }
    }

    /// Keys and values for one sequence of this length.
    pub fn kv(&self, tokens: usize) -> usize {
        tokens.div_ceil(PAGE_TOKENS) * self.layout.bytes(BlockKind::Page)
    }

    /// What a sequence keeps whatever its length: windows and recurrent states.
    pub fn state(&self) -> usize {
        self.layout.bytes(BlockKind::State)
    }

    /// Host memory on the CPU for one sequence of this length, without the experts.
    pub fn required(&self, tokens: usize) -> usize {
        self.fixed(false) + self.states + self.kv(tokens)
    }

    /// The weights, keys, values and state that one token reads at this length.
    pub(crate) fn read_per_token(&self, tokens: usize) -> usize {
        let experts = self.experts / self.expert_count.max(1) * self.top_k;
        let attended = self.attended_tokens.unwrap_or(tokens).min(tokens);
        self.dense + experts + self.kv(attended) + self.state()
    }

    /// The most tokens in one pass on the CPU. A pass unpacks every expert, which only pays if each gets many.
    /// But its buffers should stay small beside the weights.
    pub(crate) fn cpu_chunk_tokens(&self) -> usize {
        let affordable = (self.dense + self.experts) / 20 / self.token_buffers;
        (256 * self.expert_count / self.top_k.max(1)).min(affordable).min(2048).max(self.min_chunk_tokens)
    }

    /// What a cache in RAM needs to hold any one layer's experts.
    fn largest_layer_room(&self) -> usize {
        let room = |matrices: &[usize; 3]| matrices.map(FileRange::room).iter().sum();
        self.expert_count * self.expert_matrices.iter().map(room).max().unwrap_or(0)
    }

    /// Host memory for everything but experts, pages and states.
    pub(crate) fn fixed(&self, on_gpu: bool) -> usize {
        let dense = if on_gpu { 0 } else { self.dense };
        let tokens = if on_gpu { MIN_CHUNK_TOKENS } else { self.cpu_chunk_tokens() };
        dense
            + self.embedding
            + tokens * self.token_buffers
            + 2 * self.logits
            + 2 * ATTENTION_SCRATCH_BYTES
            + OVERHEAD_BYTES
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    Ram,
    /// On disk, with the best in RAM.
    Cached(RamBudget),
    /// The system keeps those in use.
    Mapped,
}

#[derive(Debug, PartialEq, Eq)]
pub struct HostPlan {
    pub experts: Residence,
    /// Whether the CPU's weights have their codebooks looked up at the load.
    pub widens: bool,
    /// Whether there is room for the system's cached copy of the file beside ours.
    pub keep_file_cached: bool,
    /// For pages, states and snapshots.
    pub block_bytes: usize,
}

/// The memory that prefixes may take while no running job uses them.
#[derive(Debug, Clone, Copy)]
pub struct CacheBudget {
    /// `None` on the CPU.
    pub vram_bytes: Option<usize>,
    pub ram_bytes: usize,
    /// For them and, on the CPU, the running jobs together. Unlike the others, it is never exceeded for a while.
    pub max_host_bytes: usize,
}

impl HostPlan {
    /// `taken` is the part of what is available that a vision encoder needs, or a GPU that shares the RAM.
    pub fn new(sizes: &Sizes, on_gpu: bool, config: &EngineConfig, available: usize, taken: usize) -> Self {
        let blocks_for = |tokens: usize| {
            sizes.states + if on_gpu { 0 } else { sizes.kv(config.max_context.min(tokens) + PAGE_TOKENS) }
        };
        let assured_bytes = blocks_for(config.assured_context);
        let limit = config.ram_limit_bytes.map_or(usize::MAX, |bytes| (bytes as usize).saturating_sub(taken));
        let available = available.saturating_sub(taken);
        let spare = available.min(limit).saturating_sub(sizes.fixed(on_gpu));
        let min_block_bytes = blocks_for(MIN_CONTEXT);
        let keep_file_cached = available >= 2 * (sizes.dense + sizes.embedding + sizes.experts);
        if sizes.experts == 0 || (spare >= sizes.experts + assured_bytes && !config.map_experts) {
            let left = spare - sizes.experts;
            // One conversation that runs and one in the cache come before speed.
            let has_room = left >= sizes.widening + 2 * blocks_for(config.max_context);
            let is_packed = !on_gpu && !config.no_repack;
            let widens = is_packed && has_room && config.threads.unwrap_or_else(physical_cores) <= MAX_WIDENING_THREADS;
            let block_bytes = if widens { left - sizes.widening } else { left }.max(min_block_bytes);
            return Self { experts: Residence::Ram, widens, keep_file_cached, block_bytes };
        }

        let reserve_bytes = available / RESERVE_DIVISOR;
        let bytes = (available - reserve_bytes).min(limit).saturating_sub(sizes.fixed(on_gpu));
        // A prompt uses all of a layer's experts at once, and a GPU asks for the next layer's meanwhile.
        let min_bytes = sizes.largest_layer_room() * if on_gpu { 2 } else { 1 };
        let (experts, max_block_bytes) = if config.map_experts || bytes < min_bytes + min_block_bytes {
            (Residence::Mapped, spare)
        } else {
            (Residence::Cached(RamBudget { bytes, min_bytes, reserve_bytes }), bytes - min_bytes)
        };
        // However long the conversations grow, the experts keep a quarter.
        let block_bytes = (spare / 4 * 3).min(max_block_bytes).max(min_block_bytes);
        Self { experts, widens: false, keep_file_cached, block_bytes }
    }

    /// The longest sequence that the CPU has room for.
    pub fn max_context(&self, sizes: &Sizes) -> usize {
        let pages = (self.block_bytes - sizes.states).checked_div(sizes.kv(PAGE_TOKENS));
        pages.map_or(usize::MAX, |pages| (pages - 1).saturating_mul(PAGE_TOKENS))
    }

    /// A share of what is spare. But one whole conversation comes first, unless it would displace experts beside a GPU.
    pub fn default_cache_bytes(&self, sizes: &Sizes, on_gpu: bool, max_context: usize) -> usize {
        let share = self.block_bytes / if self.experts == Residence::Ram { 2 } else { 8 };
        if on_gpu && self.experts != Residence::Ram {
            return share;
        }
        let conversation = sizes.kv(max_context) + KEPT_SNAPSHOTS * sizes.state();
        share.max(conversation).min(self.block_bytes)
    }
}

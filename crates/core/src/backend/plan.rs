//! How much host memory a model needs, and what is done when there is less.

use strata_kernels::{BlockKind, KvType, Layout, PAGE_TOKENS};

use crate::layers::{ExpertTensors, Tower};
use crate::model::Spec;
use crate::protocol::engine::{EngineConfig, KvFormat};
use crate::store::{self, Error, Header, Tensor};

const LEAST_CHUNK_TOKENS: usize = 512;
pub const MOST_DRAFT_TOKENS: usize = 15;
/// The program itself, the header and a grammar's tables.
const OVERHEAD_BYTES: usize = 64 << 20;
/// Pages are taken as they are needed, but a load makes sure of this much context.
pub const ASSURED_CONTEXT: usize = 4096;

/// Host memory for running on the CPU. With a GPU the engine needs less.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryNeed {
    /// With the experts left on disk.
    pub required_bytes: u64,
    /// With the experts in RAM.
    pub wanted_bytes: u64,
}

pub fn memory_need(header: &Header, config: &EngineConfig) -> Result<MemoryNeed, Error> {
    let converted = config.quantize.as_ref().map(|to| Ok(header.converted(store::target_format(&to.format)?)));
    let converted = converted.transpose()?;
    let spec = Spec::for_engine(converted.as_ref().unwrap_or(header), config)?;
    let sizes = Sizes::of(&spec, config.kv, config.parallel);
    let tower = config.vision.as_ref().map(|vision| Tower::read(vision, spec.hidden)).transpose()?;
    let required =
        sizes.required(config.max_context.min(ASSURED_CONTEXT)) + tower.map_or(0, |tower| tower.host_bytes(false));
    Ok(MemoryNeed {
        required_bytes: required as u64,
        wanted_bytes: (required + if config.map_experts { 0 } else { sizes.experts }) as u64,
    })
}

/// A model's parts, in bytes.
#[derive(Debug, Clone)]
pub struct Sizes {
    /// The weights that every token uses, the head included.
    pub dense: usize,
    pub(crate) dense_tensors: usize,
    /// The embedding table, unless it is also the head.
    pub embedding: usize,
    pub experts: usize,
    /// One expert's gate, up and down in each layer, and how many experts a layer has.
    pub(crate) expert_matrices: Vec<[usize; 3]>,
    pub(crate) expert_count: usize,
    pub(crate) experts_used: usize,
    pub(crate) attended_tokens: Option<usize>,
    /// Tables that are always read from disk.
    pub mapped: usize,
    /// Buffers, for each token of a pass.
    pub token_buffers: usize,
    pub logits: usize,
    /// The recurrent state of every running sequence. One that runs alone keeps a second for its drafts.
    pub states: usize,
    pub(crate) layout: Layout,
}

impl Sizes {
    pub fn of(spec: &Spec, kv: KvFormat, parallel: usize) -> Self {
        let kv = match kv {
            KvFormat::F32 => KvType::F32,
            KvFormat::F16 => KvType::F16,
            KvFormat::Int8 => KvType::Int8,
        };
        let (manifest, layout) = (&spec.manifest, Layout { kv, ..spec.layout });
        let embedding = manifest.tables[spec.embedding.0].bytes();
        let vectors: usize = manifest.vectors.iter().map(|vector| 4 * vector.rows() * vector.cols()).sum();
        Self {
            dense: manifest.matrices.iter().map(Tensor::bytes).sum::<usize>() + vectors,
            embedding: if spec.tied_output.is_some() { 0 } else { embedding },
            experts: manifest.experts.iter().map(|layer| layer.bytes()).sum(),
            dense_tensors: manifest.matrices.len() + manifest.vectors.len(),
            expert_matrices: manifest.experts.iter().map(ExpertTensors::matrix_bytes).collect(),
            expert_count: manifest.experts.first().map_or(0, |layer| layer.count),
            experts_used: manifest.experts.first().map_or(0, |layer| layer.used),
            attended_tokens: manifest.attended_tokens,
            mapped: manifest.tables.iter().map(Tensor::bytes).sum::<usize>() - embedding,
            token_buffers: 4 * spec.activation_floats(),
            logits: 4 * spec.vocab_size * parallel.max(1 + MOST_DRAFT_TOKENS),
            states: layout.bytes(BlockKind::State).saturating_mul(parallel.max(2)),
            layout,
        }
    }

    /// Keys and values for one sequence of this length.
    pub fn kv(&self, tokens: usize) -> usize {
        tokens.div_ceil(PAGE_TOKENS) * self.layout.bytes(BlockKind::Page)
    }

    /// Host memory on the CPU for one sequence of this length, without the experts.
    pub fn required(&self, tokens: usize) -> usize {
        self.fixed(false) + self.states + self.kv(tokens)
    }

    /// The weights, keys, values and state that one token reads at this length.
    pub(crate) fn read_per_token(&self, tokens: usize) -> usize {
        let experts = self.experts / self.expert_count.max(1) * self.experts_used;
        let attended = self.attended_tokens.unwrap_or(tokens).min(tokens);
        self.dense + experts + self.kv(attended) + self.layout.bytes(BlockKind::State)
    }

    /// The most tokens in one pass on the CPU. A pass reads and unpacks every expert, which only pays if each gets many.
    /// But its buffers should stay small beside the weights.
    pub(crate) fn cpu_chunk_tokens(&self) -> usize {
        let affordable = (self.dense + self.experts) / 20 / self.token_buffers;
        (256 * self.expert_count / self.experts_used.max(1)).min(affordable).clamp(LEAST_CHUNK_TOKENS, 2048)
    }

    /// Host memory for everything but experts, pages and states.
    pub(crate) fn fixed(&self, on_gpu: bool) -> usize {
        let (dense, tokens) = if on_gpu { (0, LEAST_CHUNK_TOKENS) } else { (self.dense, self.cpu_chunk_tokens()) };
        dense + self.embedding + tokens * self.token_buffers + 2 * self.logits + OVERHEAD_BYTES
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct HostPlan {
    /// Otherwise all of them stay mapped, and the system keeps the ones in use.
    pub experts_in_ram: bool,
    /// Whether there is room for the system's cached copy of the file beside ours.
    pub keep_file_cached: bool,
    /// For pages, states and snapshots.
    pub block_bytes: usize,
}

impl HostPlan {
    pub fn new(sizes: &Sizes, on_gpu: bool, config: &EngineConfig, available: usize) -> Self {
        let least =
            sizes.states + if on_gpu { 0 } else { sizes.kv(config.max_context.min(ASSURED_CONTEXT) + PAGE_TOKENS) };
        let spare = available.saturating_sub(sizes.fixed(on_gpu));
        let experts_in_ram = sizes.experts == 0 || (spare >= sizes.experts + least && !config.map_experts);
        Self {
            experts_in_ram,
            keep_file_cached: available >= 2 * (sizes.dense + sizes.embedding + sizes.experts),
            block_bytes: if experts_in_ram { spare - sizes.experts } else { spare / 4 * 3 }.max(least),
        }
    }
}

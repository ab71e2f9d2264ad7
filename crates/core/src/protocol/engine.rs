//! The messages between the daemon and its engine. Each is one frame on a socket pair.
//!
//! The engine opens with [`FromEngine::Hello`], the daemon answers [`ToEngine::Load`], and progress follows until
//! `Ready`, `GaveUpGpu`, `Crowded` or `Failed`. The engine exits when the socket closes.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use llguidance::api::ParserLimits;
use serde::{Deserialize, Serialize};
use strata_kernels::ExpertId;
use strata_kernels::gpu::Api;
pub use strata_kernels::gpu::Bypass;

use super::ImageFile;

/// Goes up with every change to these messages. The daemon refuses an engine of another version.
pub const VERSION: u32 = 8;
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

pub type Token = u32;
pub type JobId = u64;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToEngine {
    Load(Box<EngineConfig>),
    Generate(JobId, Box<Job>),
    /// For a model that embeds or reranks. The job yields `Started`, a vector for each text, and `Finished`.
    Embed(JobId, Vec<Text>),
    /// Frees the job's slot or its place in the queue. Events that were already on their way still arrive.
    Cancel(JobId),
    /// Empties the folder of cached prompts, and calls off what is still to be written there.
    ClearDiskCache,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FromEngine {
    Hello {
        version: u32,
    },
    Progress(Progress),
    Ready(EngineInfo),
    /// The reason why the engine is about to exit, during the load or after it.
    Failed(String),
    /// The GPU that `auto` chose is of no use, for this reason. The engine exits, and the next should take the CPU.
    GaveUpGpu(String),
    /// The model would have room in VRAM if the daemon's other engines had this much less. The engine exits.
    Crowded {
        missing_bytes: u64,
    },
    Heartbeat(Box<Heartbeat>),
    ExpertUse(ExpertUse),
    Job(JobId, JobEvent),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EngineConfig {
    /// A GGUF file or a Hugging Face folder.
    pub model: PathBuf,
    pub quantize: Option<Quantize>,
    pub device: Device,
    pub gpu_bypass: Vec<Bypass>,
    /// Why the engine before this one gave up the GPU.
    pub gpu_failure: Option<String>,
    /// `None` means the physical cores that the process may use.
    pub threads: Option<usize>,
    /// The CPU's instruction set, by name. `None` means the fastest.
    pub isa: Option<String>,
    pub parallel: usize,
    /// The engine lowers it to what its memory holds.
    pub max_context: usize,
    /// For this many tokens of context, experts give up their place in RAM.
    pub assured_context: usize,
    pub rope_scaling: Option<RopeScaling>,
    pub kv: KvFormat,
    /// The inputs of quantized matrices are not rounded to int8.
    pub exact_activations: bool,
    /// RAM for prefixes that no running job uses. `None` means a share of what is spare.
    pub cache_ram_bytes: Option<u64>,
    pub disk_cache: Option<DiskCache>,
    /// How long the engine may go on saving its cache after SIGTERM.
    pub save_timeout: Duration,
    pub expert_cache: ExpertCache,
    /// VRAM that `ExpertCache::Auto` leaves to the desktop and other programs.
    pub vram_reserve_bytes: u64,
    /// Treats the card as if it had no more memory than this.
    pub vram_limit_bytes: Option<u64>,
    /// The same for RAM.
    pub ram_limit_bytes: Option<u64>,
    /// Set if the daemon may run other engines beside this one.
    pub neighbours: Option<NeighbourVram>,
    /// Leaves the experts on disk even if they would fit in RAM.
    pub map_experts: bool,
    /// Keeps weights in the file's order, as they are beside a GPU.
    pub no_repack: bool,
    pub speculation: Speculation,
    /// A GGUF or safetensors file with the model's MTP layer.
    pub mtp_file: Option<PathBuf>,
    /// The length of that layer's drafts. `None` follows how often they are right.
    pub mtp_tokens: Option<usize>,
    pub vision: Option<VisionConfig>,
    /// The control tokens that mark reasoning and tool calls, which grammars treat as their text.
    pub markers: Vec<Token>,
}

impl EngineConfig {
    /// For running a model outside the daemon.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            quantize: None,
            device: Device::Auto,
            gpu_bypass: Vec::new(),
            gpu_failure: None,
            threads: None,
            isa: None,
            parallel: 4,
            max_context: 4096,
            assured_context: usize::MAX,
            rope_scaling: None,
            kv: KvFormat::F16,
            exact_activations: false,
            cache_ram_bytes: Some(0),
            disk_cache: None,
            save_timeout: Duration::ZERO,
            expert_cache: ExpertCache::Auto,
            vram_reserve_bytes: 700 << 20,
            vram_limit_bytes: None,
            ram_limit_bytes: None,
            neighbours: None,
            map_experts: false,
            no_repack: false,
            speculation: Speculation::Off,
            mtp_file: None,
            mtp_tokens: None,
            vision: None,
            markers: Vec::new(),
        }
    }

    pub fn wants_mtp(&self) -> bool {
        matches!(self.speculation, Speculation::Auto | Speculation::Mtp) && self.mtp_tokens != Some(0)
    }
}

/// What the daemon's other engines have of each card.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct NeighbourVram {
    pub claimed_bytes: u64,
    /// The part of that which they have yet to take.
    pub unused_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RopeScaling {
    pub kind: RopeKind,
    /// Without one, the factor is what it takes to reach `wanted_context`, or else the model's own.
    pub factor: Option<f32>,
    pub wanted_context: Option<u32>,
    pub original_context: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RopeKind {
    None,
    Linear,
    Yarn,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DiskCache {
    pub folder: PathBuf,
    pub max_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VisionConfig {
    /// An mmproj GGUF file or a Hugging Face folder.
    pub encoder: PathBuf,
    /// An image that would take more is scaled down.
    pub image_tokens: usize,
}

/// Run from this GGUF, converting the model into it first if it does not exist.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Quantize {
    /// A weight type's GGUF name, such as `Q8_0`.
    pub format: String,
    pub file: PathBuf,
    /// The repository's name, or the folder's path. A conversion replaces earlier ones of the same source.
    pub source: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    /// All GPUs that work, or else the CPU.
    Auto,
    /// As `Auto`, with the GPU of this number.
    Prefer(usize),
    Cpu,
    /// The GPUs of these numbers in `nvidia-smi`, in the order of their layers. With none, the fastest.
    Cuda(Vec<usize>),
    /// The same, with the numbers of `strata doctor`.
    Vulkan(Vec<usize>),
}

impl Device {
    /// The GPUs that must be used.
    pub fn named(&self) -> Option<(Api, &[usize])> {
        match self {
            Self::Cuda(numbers) => Some((Api::Cuda, numbers)),
            Self::Vulkan(numbers) => Some((Api::Vulkan, numbers)),
            Self::Auto | Self::Prefer(_) | Self::Cpu => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KvFormat {
    F32,
    F16,
    Int8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExpertCache {
    Auto,
    Off,
    Bytes(u64),
    Experts(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Speculation {
    /// Whatever pays on this model and device.
    Auto,
    Off,
    /// Drafts are copied from earlier in the same sequence.
    Lookup,
    /// Drafts come from the model's multi-token prediction layer.
    Mtp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// What is being done, such as "reading weights".
    pub stage: String,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EngineInfo {
    /// The device in use and, under `Device::Auto`, why it was chosen.
    pub device: String,
    /// The longest sequence that it has memory for, up to the one that was asked for.
    pub max_context: usize,
    /// The most that it will take of any one card.
    pub vram_bytes: u64,
    /// Things that the user should know, such as experts that are read from disk.
    pub warnings: Vec<String>,
}

/// Sent by a thread of its own from `Hello` on, so it arrives during a long step too.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// Grows with every layer computed and every piece loaded. With work to do, a count that stands still is a hang.
    pub work_done: u64,
    pub stats: EngineStats,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct EngineStats {
    pub running: usize,
    pub queued: usize,
    pub kv_bytes: u64,
    /// In VRAM and RAM together.
    pub prefix_cache_bytes: u64,
    pub prefix_cache: CacheTiers,
    /// Tokens that speculation guessed, and those of them that were right.
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    pub gpu: Option<GpuStats>,
    pub experts: Option<HostTiers>,
}

/// The experts that are not in VRAM.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct HostTiers {
    pub in_ram: usize,
    pub on_disk: usize,
    /// Expert uses in decode that found the expert there.
    pub ram_hits: u64,
    pub disk_hits: u64,
    /// Into the cache in RAM, since the load began.
    pub read_bytes: u64,
}

/// Where the prefixes are that no running job uses.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct CacheTiers {
    pub vram: Option<TierUse>,
    pub ram: TierUse,
    /// Of the whole folder, which other models and daemons may share.
    pub disk: Option<TierUse>,
    /// Since the load.
    pub disk_written_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TierUse {
    pub bytes: u64,
    pub max_bytes: u64,
}

/// The sums over all cards.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuStats {
    pub vram_used_bytes: u64,
    pub vram_total_bytes: u64,
    pub cached_experts: usize,
    pub total_experts: usize,
    /// Expert uses in decode that found the expert in VRAM, and those that did not.
    pub hits: u64,
    pub misses: u64,
    pub uploads: u64,
    /// Of experts, for the cache and for long prompts, since the load began.
    pub uploaded_bytes: u64,
    /// Kernel or graph launches, and waits for the GPU, in the latest forward pass.
    pub launches_per_step: u64,
    pub syncs_per_step: u64,
    pub cards: Vec<CardStats>,
}

impl GpuStats {
    pub fn merge(mut self, other: Self) -> Self {
        self.vram_used_bytes += other.vram_used_bytes;
        self.vram_total_bytes += other.vram_total_bytes;
        self.cached_experts += other.cached_experts;
        self.total_experts += other.total_experts;
        self.hits += other.hits;
        self.misses += other.misses;
        self.uploads += other.uploads;
        self.uploaded_bytes += other.uploaded_bytes;
        self.launches_per_step += other.launches_per_step;
        self.syncs_per_step += other.syncs_per_step;
        self.cards.extend(other.cards);
        self
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CardStats {
    /// With its number, if the machine has several.
    pub name: String,
    pub first_layer: usize,
    pub last_layer: usize,
    pub vram_used_bytes: u64,
    pub vram_total_bytes: u64,
    pub cached_experts: usize,
    pub total_experts: usize,
}

/// How often each expert of each layer has been chosen since the load.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpertUse(Vec<Vec<u64>>);

impl ExpertUse {
    pub fn new(experts_by_layer: impl IntoIterator<Item = usize>) -> Self {
        Self(experts_by_layer.into_iter().map(|experts| vec![0; experts]).collect())
    }

    pub fn count(&mut self, expert: ExpertId) {
        self.0[expert.layer][expert.index] += 1;
    }
}

/// One generation. The daemon has checked that the prompt is not empty, that every token is in the vocabulary, and
/// that prompt and `max_tokens` fit the context together.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub prompt: Vec<Token>,
    /// Prompt lengths at which a turn ends, ascending. Recurrent state is saved there for later prompts.
    pub turn_ends: Vec<usize>,
    /// The one of them that follows the user's last message. Templates drop the reasoning after it at the next.
    pub user_turn_end: Option<usize>,
    /// The daemon may replace the job once it has generated this many tokens.
    pub reasoning_budget: Option<usize>,
    /// A job that ends without an event, and whose slot this one takes.
    pub replaces: Option<JobId>,
    /// 0 only brings the prompt into the prefix cache.
    pub max_tokens: usize,
    /// Jobs share what is cached only if this is equal. It tells nothing of the key or the salt that it comes from.
    pub cache_scope: String,
    /// Tokens that end the job. Empty under `ignore_eos`.
    pub stop_tokens: Vec<Token>,
    pub sampling: Sampling,
    /// Report each token's raw log-probability, with this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// Report those of the prompt's tokens too. Nothing of such a prompt comes from the prefix cache.
    pub scores_prompt: bool,
    /// Report [`JobEvent::Read`].
    pub reports_progress: bool,
    pub grammar: Option<Grammar>,
    /// In the prompt's order.
    pub images: Vec<Image>,
}

/// What is embedded or scored as a whole. It is not empty, and fits the context.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Text {
    pub tokens: Vec<Token>,
    /// Where the document begins, after a reranker's query.
    pub document_start: Option<usize>,
}

/// What a job's output must follow.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Grammar {
    /// In llguidance's dialect.
    pub lark: String,
    /// If it proves too much for llguidance, the job fails. Any other grammar is lifted.
    pub is_promised: bool,
    /// It allows any text, and holds only the calls that the model opens.
    pub is_free: bool,
}

impl Grammar {
    /// The defaults are used up by an object with 500 optional properties, or by a pattern in XML.
    pub fn limits() -> ParserLimits {
        const HEADROOM: usize = 10;
        let usual = ParserLimits::default();
        ParserLimits {
            max_items_in_row: usual.max_items_in_row * HEADROOM,
            step_max_items: usual.step_max_items * HEADROOM,
            step_lexer_fuel: usual.step_lexer_fuel * HEADROOM as u64,
            verbose_errors: false,
            ..usual
        }
    }

    /// llguidance's errors go on to quote the grammar.
    pub fn summary(error: impl ToString) -> String {
        error.to_string().lines().next().unwrap_or_default().chars().take(200).collect()
    }
}

/// A file that the daemon has decoded, and the tokens of the prompt that take its embeddings.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// Of the job's cache scope and the file.
    pub digest: [u8; 32],
    pub file: ImageFile,
    /// Where each view begins in the prompt.
    pub starts: Vec<usize>,
    /// A view's columns and rows of tokens.
    pub grid: [usize; 2],
}

impl Image {
    pub fn views(&self) -> impl Iterator<Item = Range<usize>> {
        self.starts.iter().map(|&start| start..start + self.grid[0] * self.grid[1])
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
    pub min_p: f32,
    /// Applies to tokens of the prompt and the answer, as in transformers.
    pub repetition_penalty: f32,
    /// Then it applies to those of the answer alone.
    pub spares_prompt: bool,
    /// These two apply to tokens of the answer, as in OpenAI's API.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Penalties look at this many of the latest tokens only.
    pub penalty_last_n: Option<usize>,
    pub logit_bias: Vec<(Token, f32)>,
    pub seed: u64,
}

impl Default for Sampling {
    /// The model's own distribution, unchanged.
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            spares_prompt: false,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            penalty_last_n: None,
            logit_bias: Vec::new(),
            seed: 0,
        }
    }
}

/// A job yields `Started`, its tokens and `Finished`, or ends with `Failed` at any point.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum JobEvent {
    /// The job left the queue; this much of its prompt came from the prefix cache.
    Started {
        cached_tokens: usize,
    },
    /// So much of the prompt has been computed or was cached.
    Read {
        prompt_tokens: usize,
    },
    /// For the next of the prompt's tokens. Its first has none.
    Scored(Vec<Logprobs>),
    /// A pass has checked so many guesses, and its tokens have been reported.
    Drafted {
        tokens: usize,
        accepted: usize,
    },
    /// A stop token is reported like any other, before `Finished`.
    Token {
        token: Token,
        logprobs: Option<Logprobs>,
    },
    /// For the next of the job's texts, and not normalized. A reranker's has one value, its logit.
    Vector(Vec<f32>),
    Finished(Finish),
    Failed(JobError),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    pub chosen: f32,
    pub top: Vec<(Token, f32)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    StopToken,
    MaxTokens,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum JobError {
    #[error("the answer cannot be held to its schema ({0}); simplify the schema")]
    Grammar(String),
    #[error("the request is too large for the engine: {0}")]
    TooLarge(String),
    #[error("{0}")]
    OutOfMemory(String),
    #[error("the model produced values that are not numbers; its file is probably corrupt")]
    NotFinite,
}

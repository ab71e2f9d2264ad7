//! Plans a model's memory, loads it onto devices, and runs its passes.

mod block_map;
mod cards;
mod cpu_stage;
mod encoder;
mod fingerprint;
mod gpu_load;
mod gpu_stage;
mod load;
mod pipeline;
mod plan;
mod runner;
mod self_check;
mod stage;
mod start;
#[cfg(test)]
mod tests;
mod unified;
mod vram;

pub use load::Progress;
pub(crate) use plan::{CacheBudget, MAX_DRAFT_TOKENS, MTP_WINDOW_TOKENS};
pub use plan::{MemoryNeed, Sizes, memory_need};
pub(crate) use runner::{ModelRunner, Runner, SequenceInput};
#[cfg(test)]
pub(crate) use stage::Blocks;
pub(crate) use stage::Outputs;
pub(crate) use start::{LoadError, Started, start};
pub use vram::vram_limit_for;

//! One budget for the host and a GPU that shares its RAM.

use strata_kernels::gpu::Limits;

use super::plan::{RESERVE_DIVISOR, Sizes};
use super::vram::{VramPlan, wanted_slots};
use crate::protocol::engine::EngineConfig;

/// In bytes.
pub struct Supply {
    /// What the driver and the flags allow the GPU.
    pub vram: usize,
    /// Of that, what the firmware has set aside, and so costs no RAM.
    pub set_aside: usize,
    pub ram: usize,
    /// What the vision encoder needs of the GPU's share.
    pub encoder: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct GpuShare {
    pub vram_bytes: usize,
    /// What the host loses by it.
    pub ram_bytes: usize,
    /// Then the host needs none of them.
    pub holds_experts: bool,
}

/// The GPU gets what the model needs, and half of the rest for more conversations and longer passes.
pub fn gpu_share(sizes: &Sizes, config: &EngineConfig, limits: &Limits, supply: Supply) -> GpuShare {
    let host_bytes = sizes.fixed(true) + sizes.states + supply.ram / RESERVE_DIVISOR;
    let spare = supply.set_aside + supply.ram.saturating_sub(host_bytes);
    let needed = VramPlan::ample_bytes(sizes, config, limits) + supply.encoder;
    let vram_bytes = spare.min(usize::midpoint(needed, spare)).max(supply.set_aside).min(supply.vram);
    let slots = wanted_slots(sizes, config.expert_cache);
    let plan = VramPlan::new(sizes, config, slots, vram_bytes.saturating_sub(supply.encoder), limits);
    GpuShare {
        vram_bytes,
        ram_bytes: vram_bytes.saturating_sub(supply.set_aside),
        holds_experts: plan.is_ok_and(|plan| plan.slots == sizes.expert_count),
    }
}

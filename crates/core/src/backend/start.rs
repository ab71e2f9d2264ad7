//! Chooses a device and loads a model onto it.

use std::rc::Rc;

use strata_kernels::DeviceError;
use strata_kernels::cpu::{Cpu, Pool};

use super::cpu::CpuBackend;
use super::host::{choose_isa, physical_cores};
use super::load::Loader;
use super::plan::{HostPlan, Sizes};
use super::runner::{Model, Runner};
use crate::model::Spec;
use crate::protocol::engine::{Device, EngineConfig, EngineInfo};
use crate::store::{self, Header};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("the system refused memory or a thread: {0}")]
    System(std::io::Error),
    #[error("this CPU cannot run --isa {wanted}; it has {available}")]
    Isa { wanted: String, available: String },
}

pub struct Started {
    pub runner: Rc<dyn Runner>,
    pub info: EngineInfo,
    /// The most that the prefix cache should hold.
    pub cache_bytes: usize,
}

/// Calls `progress` with the bytes loaded and their total.
pub fn start(header: &Header, config: &EngineConfig, progress: &mut dyn FnMut(u64, u64)) -> Result<Started, LoadError> {
    if let Device::Cuda(_) = config.device {
        return Err(DeviceError("this build has no CUDA backend; use --device cpu".into()).into());
    }
    let mut spec = Spec::read(header)?;
    let sizes = Sizes::of(&spec, config.kv, config.parallel);
    spec.layout = sizes.layout;
    let plan = HostPlan::new(
        &sizes,
        false,
        config.max_context,
        crate::memory::available(&[]).map_or(usize::MAX, |memory| memory.bytes as usize),
    );
    let (isa, threads) = (choose_isa(config.isa.as_deref())?, config.threads.unwrap_or_else(physical_cores));
    let cpu = Cpu::new(isa, Pool::new(threads).map_err(LoadError::System)?, sizes.layout, plan.block_bytes);

    let mut loader = Loader::new(cpu.pool(), &plan, &sizes, progress);
    let weights = loader.dense(&spec, &cpu)?;
    let experts =
        spec.manifest.experts.iter().map(|layer| Ok(loader.experts(layer)?.0)).collect::<Result<_, LoadError>>()?;
    let mut info = EngineInfo { device: format!("CPU ({}, {threads} threads)", isa.name()), warnings: Vec::new() };
    if !plan.experts_in_ram {
        let experts = crate::terminal::size(sizes.experts as u64);
        info.warnings
            .push(format!("{experts} of experts do not fit in RAM and are read from disk: expect slower answers"));
    }
    let runner = Rc::new(Model { spec, weights, backend: CpuBackend { cpu, experts }, batch: Default::default() });
    let spare = plan.block_bytes / if plan.experts_in_ram { 2 } else { 8 };
    Ok(Started { runner, info, cache_bytes: spare.min(config.cache_ram_bytes as usize) })
}

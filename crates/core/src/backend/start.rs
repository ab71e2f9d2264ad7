//! Chooses a device and loads a model onto it.

use std::rc::Rc;
use std::sync::Arc;

use strata_kernels::cpu::{Cpu, Pool};
use strata_kernels::cuda::{Cuda, Experts, Gpu, Residence, has_driver};
use strata_kernels::{DeviceError, KvType};

use super::Backend;
use super::cpu::CpuBackend;
use super::cuda::CudaBackend;
use super::encoder::Encoder;
use super::host::{choose_isa, physical_cores};
use super::load::{Loader, Progress};
use super::plan::{HostPlan, Sizes};
use super::runner::{Model, Runner};
use super::self_check;
use super::vram::VramPlan;
use crate::layers::{Tower, Weights};
use crate::model::Spec;
use crate::protocol::engine::{Device, EngineConfig, EngineInfo, ExpertCache};
use crate::store::{self, Header, Sources};
use crate::terminal::size;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("--device cuda: {0}")]
    NoGpu(DeviceError),
    /// Under `--device auto`. The CPU should run the model, in a process that the driver holds nothing in.
    #[error("{0}")]
    GaveUpGpu(String),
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
    pub gpu: Option<Arc<Gpu>>,
}

pub fn start(header: &Header, config: &EngineConfig, progress: Progress) -> Result<Started, LoadError> {
    let load = |on_gpu| Load::new(header, config, on_gpu);
    let number = match config.device {
        Device::Cpu => return load(false)?.onto_cpu(progress),
        Device::Cuda(number) => {
            let gpu = Gpu::open(number, &config.gpu_bypass).map_err(LoadError::NoGpu)?;
            return load(true)?.onto_gpu(&gpu, progress);
        }
        Device::Auto => None,
        Device::Prefer(number) => Some(number),
    };
    let opened = match &config.gpu_failure {
        Some(failure) => Err(DeviceError(failure.clone())),
        None => Gpu::open(number, &config.gpu_bypass),
    };
    match opened {
        Ok(gpu) => match load(true)?.onto_gpu(&gpu, progress) {
            Ok(started) => Ok(started.because("it passed its check")),
            Err(LoadError::Device(error)) => Err(LoadError::GaveUpGpu(format!("{}: {error}", gpu.name()))),
            Err(other) => Err(other),
        },
        Err(reason) => {
            let mut started = load(false)?.onto_cpu(progress)?.because(&reason.0);
            if config.gpu_failure.is_some() || has_driver() {
                started.info.warnings.push(format!("the GPU is not used: {reason}"));
            }
            Ok(started)
        }
    }
}

impl Started {
    fn because(mut self, reason: &str) -> Self {
        self.info.device += &format!(", because {reason}");
        self
    }
}

struct Load<'a> {
    config: &'a EngineConfig,
    spec: Spec,
    tower: Option<Tower>,
    sources: Sources,
    sizes: Sizes,
    plan: HostPlan,
    warnings: Vec<String>,
}

impl<'a> Load<'a> {
    fn new(header: &Header, config: &'a EngineConfig, on_gpu: bool) -> Result<Self, LoadError> {
        let mut spec = Spec::for_engine(header, config)?;
        let sizes = Sizes::of(&spec, config.kv, config.parallel);
        spec.layout = sizes.layout;
        let available = crate::memory::available(&[]).map_or(usize::MAX, |memory| memory.bytes as usize);
        let mut tower = config.vision.as_ref().map(|vision| Tower::read(vision, spec.hidden)).transpose()?;
        if config.quantize.as_ref().is_some_and(|to| store::target_format(&to.format).is_ok_and(|to| !to.is_float())) {
            tower.as_mut().map(Tower::quantize).transpose()?;
        }
        if let Some(tower) = tower.as_mut().filter(|_| on_gpu && sizes.layout.kv != KvType::F32) {
            tower.layout.kv = KvType::F16;
        }
        let available = available.saturating_sub(tower.as_ref().map_or(0, |tower| tower.host_bytes(on_gpu)));
        let (plan, experts) = (HostPlan::new(&sizes, on_gpu, config, available), size(sizes.experts as u64));
        let on_disk = format!("{experts} of experts do not fit in RAM and are read from disk: expect slower answers");
        let encoder_tensors = tower.iter().flat_map(|tower| tower.manifest.tensors());
        Ok(Self {
            sources: Sources::of(spec.manifest.tensors().chain(encoder_tensors)),
            config,
            spec,
            tower,
            sizes,
            warnings: Vec::from_iter((!plan.experts_in_ram && !config.map_experts).then_some(on_disk)),
            plan,
        })
    }

    /// With its description.
    fn cpu(&self) -> Result<(Cpu, String), LoadError> {
        let (isa, threads) =
            (choose_isa(self.config.isa.as_deref())?, self.config.threads.unwrap_or_else(physical_cores));
        let cpu =
            Cpu::new(isa, Pool::new(threads).map_err(LoadError::System)?, self.sizes.layout, self.plan.block_bytes);
        Ok((cpu, format!("CPU ({}, {threads} threads)", isa.name())))
    }

    fn onto_cpu(mut self, progress: Progress) -> Result<Started, LoadError> {
        let (cpu, device) = self.cpu()?;
        let mut loader = Loader::new(cpu.pool(), &self.plan, &self.sizes, progress);
        (loader.stays_in_ram, loader.packed_for) = (true, (!self.config.no_repack).then(|| cpu.isa()));
        let encoder = self.tower.take().map(|tower| Encoder::on_cpu(tower, &cpu, &mut loader)).transpose()?;
        let weights = loader.dense(&self.spec, &cpu)?;
        let experts = loader.experts(&self.spec, |_| ())?;
        let backend = CpuBackend::new(cpu, experts, self.sizes.cpu_chunk_tokens());
        self.finish(backend, weights, encoder, device)
    }

    /// Compares the GPU with the CPU. This also loads the kernels, so the VRAM that is free afterwards is ours.
    fn check(&self, gpu: &Arc<Gpu>, progress: Progress) -> Result<(), DeviceError> {
        let mut cases = self_check::cases(&self.spec.manifest, self.sizes.layout);
        if let Some(tower) = &self.tower {
            cases.extend(self_check::cases(&tower.manifest, tower.layout));
        }
        for case in cases {
            progress("checking the GPU", 0, 0);
            case.check(gpu).map_err(|error| match self.config.device {
                Device::Cuda(_) => DeviceError(format!("{error}; try --gpu-bypass, or use --device cpu")),
                _ => error,
            })?;
        }
        Ok(())
    }

    fn onto_gpu(mut self, gpu: &Arc<Gpu>, progress: Progress) -> Result<Started, LoadError> {
        self.check(gpu, progress)?;
        let (config, (cpu, helper)) = (self.config, self.cpu()?);
        let free = gpu.memory().0.min(config.vram_limit_bytes.map_or(usize::MAX, |bytes| bytes as usize));
        let available = free.saturating_sub(config.vram_reserve_bytes as usize);
        gpu.set_budget(available);
        let host = cpu.sibling(self.sizes.layout, 0);
        let mut loader = Loader::new(host.pool(), &self.plan, &self.sizes, progress);
        let on_gpu = |tower| Encoder::on_gpu(tower, gpu, &host, &mut loader);
        let (used, encoder) = (gpu.used_bytes(), self.tower.take().map(on_gpu).transpose()?);
        let available = available.saturating_sub(gpu.used_bytes() - used);
        let vram = VramPlan::new(&self.sizes, config, available, gpu.graph_node_bytes())?;
        let cuda = Cuda::new(gpu, cpu, vram.allotment)?;

        let weights = loader.dense(&self.spec, &cuda)?;
        let mut arenas = Vec::new();
        let layers = loader.experts(&self.spec, |arena| arenas.push(arena.clone()))?;
        let mut experts = Experts::new(&cuda, Residence::new(&cuda, layers)?, self.sizes.experts_used)?;
        let mut pinned = 0;
        let unpinned = experts.residence.pin(&arenas, &mut |bytes| {
            pinned += bytes as u64;
            progress("pinning experts", pinned, self.sizes.experts as u64);
        });

        let (slot_bytes, layers) =
            (self.sizes.experts / self.sizes.expert_count.max(1), self.sizes.expert_matrices.len());
        if unpinned > 0 {
            let unpinned = size(unpinned as u64);
            self.warnings.push(format!("the system refused to pin {unpinned} of experts: expect slower prompts"));
        }
        if config.expert_cache != ExpertCache::Auto && vram.slots < vram.wanted_slots {
            let [fits, wanted] = [vram.slots, vram.wanted_slots].map(|slots| size((slots * slot_bytes) as u64));
            self.warnings.push(format!("the expert cache is {fits} and not {wanted}, because VRAM has no more room"));
        }
        let device = match layers * self.sizes.expert_count {
            0 => format!("CUDA ({})", gpu.name()),
            all => format!("CUDA ({}, {} of {all} experts) and {helper}", gpu.name(), layers * vram.slots),
        };
        let bytes = |experts: usize| (experts * slot_bytes / layers) as u64;
        let mut progress = |done, total| progress("filling the expert cache", bytes(done), bytes(total));
        let started = self.finish(CudaBackend::new(cuda, experts, vram, &mut progress)?, weights, encoder, device)?;
        // A shape that the kernels cannot take, or a fault, should end the load and not the first request.
        started.runner.try_one_token()?;
        Ok(Started { gpu: Some(gpu.clone()), ..started })
    }

    fn finish<B: Backend + 'static>(
        self,
        backend: B,
        weights: Weights<B::Device>,
        encoder: Option<Encoder<B::Device>>,
        device: String,
    ) -> Result<Started, LoadError> {
        self.sources.verify()?;
        let mapped = self.sources.mapped();
        let spare = self.plan.block_bytes / if self.plan.experts_in_ram { 2 } else { 8 };
        Ok(Started {
            runner: Rc::new(Model { spec: self.spec, mapped, weights, encoder, backend, batch: Default::default() }),
            info: EngineInfo { device, warnings: self.warnings },
            cache_bytes: spare.min(self.config.cache_ram_bytes as usize),
            gpu: None,
        })
    }
}

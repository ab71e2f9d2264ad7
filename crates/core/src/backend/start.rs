//! Chooses a device and loads a model onto it.

use std::collections::BTreeSet;
use std::rc::Rc;

use strata_kernels::DeviceError;
use strata_kernels::cpu::{Cpu, Pool};
use strata_kernels::cuda::{Case, Cuda, Experts, Gpu, Residence};

use super::Backend;
use super::cpu::CpuBackend;
use super::cuda::CudaBackend;
use super::encoder::Encoder;
use super::host::{choose_isa, physical_cores};
use super::load::{Loader, Progress};
use super::plan::{HostPlan, Sizes};
use super::runner::{Model, Runner};
use super::vram::VramPlan;
use crate::layers::{Tower, Weights};
use crate::model::Spec;
use crate::protocol::engine::{Device, EngineConfig, EngineInfo, ExpertCache};
use crate::store::{self, Header};
use crate::terminal::size;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("--device cuda: {0}")]
    NoGpu(DeviceError),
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

pub fn start(header: &Header, config: &EngineConfig, progress: Progress) -> Result<Started, LoadError> {
    let load = |on_gpu| Load::new(header, config, on_gpu);
    let (reason, warning) = match config.device {
        Device::Cpu => return load(false)?.onto_cpu(progress),
        Device::Cuda(number) => return load(true)?.onto_gpu(&Gpu::open(number).map_err(LoadError::NoGpu)?, progress),
        Device::Auto => match Gpu::open(0) {
            Err(absent) => (absent, None),
            Ok(gpu) => match load(true)?.checked(&gpu).and_then(|load| load.onto_gpu(&gpu, progress)) {
                Err(LoadError::Device(error)) => {
                    let warning = format!("{} is not used: {error}", gpu.name());
                    (error, Some(warning))
                }
                started => return started.map(|started| started.because("it is the first GPU and passed its check")),
            },
        },
    };
    let mut started = load(false)?.onto_cpu(progress)?.because(&reason.0);
    started.info.warnings.extend(warning);
    Ok(started)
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
        let available = available.saturating_sub(tower.as_ref().map_or(0, |tower| tower.host_bytes(on_gpu)));
        let (plan, experts) = (HostPlan::new(&sizes, on_gpu, config, available), size(sizes.experts as u64));
        let on_disk = format!("{experts} of experts do not fit in RAM and are read from disk: expect slower answers");
        Ok(Self {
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
        Ok(self.finish(backend, weights, encoder, device))
    }

    /// Compares the GPU with the CPU, in this model's weight formats and shape of attention.
    fn checked(self, gpu: &Rc<Gpu>) -> Result<Self, LoadError> {
        let manifest = &self.spec.manifest;
        let tensors = manifest.matrices.iter().chain(manifest.experts.iter().flat_map(|layer| &layer.stacks));
        let formats: BTreeSet<_> = tensors.map(|tensor| tensor.format).collect();
        let linear = |format| [1, 40].map(|tokens| Case::Linear { format, rows: 40, cols: 512, tokens });
        let attention = Case::Attention { group: 2, passes: vec![[40, 3], [1, 1]], budget: None };
        for case in formats.into_iter().flat_map(linear).chain([attention]) {
            case.check(gpu, self.sizes.layout)?;
        }
        if let Some(tower) = &self.tower {
            Case::Image { patches: 40, head_dim: 24 }.check(gpu, tower.layout)?;
        }
        Ok(self)
    }

    fn onto_gpu(mut self, gpu: &Rc<Gpu>, progress: Progress) -> Result<Started, LoadError> {
        let (config, (cpu, helper)) = (self.config, self.cpu()?);
        let free = gpu.memory().0.min(config.vram_limit_bytes.map_or(usize::MAX, |bytes| bytes as usize));
        let available = free.saturating_sub(config.vram_reserve_bytes as usize);
        gpu.set_budget(available);
        let host = cpu.sibling(self.sizes.layout, 0);
        let (mut loader, mut unpinned) = (Loader::new(host.pool(), &self.plan, &self.sizes, progress), 0);
        let on_gpu = |tower| Encoder::on_gpu(tower, gpu, &host, self.sizes.layout.kv, &mut loader);
        let (used, encoder) = (gpu.used_bytes(), self.tower.take().map(on_gpu).transpose()?);
        let vram = VramPlan::new(&self.sizes, config, available.saturating_sub(gpu.used_bytes() - used))?;
        let cuda = Cuda::new(gpu, cpu, vram.allotment)?;

        let weights = loader.dense(&self.spec, &cuda)?;
        let layers = loader.experts(&self.spec, |stack| unpinned += if gpu.pin(stack) { 0 } else { stack.len() })?;
        let experts = Experts::new(&cuda, Residence::new(&cuda, layers)?, self.sizes.experts_used)?;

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
        let pinned = unpinned == 0 && self.plan.experts_in_ram;
        let bytes = |experts: usize| (experts * slot_bytes / layers) as u64;
        let mut progress = |done, total| progress("filling the expert cache", bytes(done), bytes(total));
        let started =
            self.finish(CudaBackend::new(cuda, experts, vram, pinned, &mut progress)?, weights, encoder, device);
        // A shape that the kernels cannot take, or a fault, should end the load and not the first request.
        started.runner.try_one_token()?;
        Ok(started)
    }

    fn finish<B: Backend + 'static>(
        self,
        backend: B,
        weights: Weights<B::Device>,
        encoder: Option<Encoder<B::Device>>,
        device: String,
    ) -> Started {
        let spare = self.plan.block_bytes / if self.plan.experts_in_ram { 2 } else { 8 };
        Started {
            runner: Rc::new(Model { spec: self.spec, weights, encoder, backend, batch: Default::default() }),
            info: EngineInfo { device, warnings: self.warnings },
            cache_bytes: spare.min(self.config.cache_ram_bytes as usize),
        }
    }
}

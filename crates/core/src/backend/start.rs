//! Chooses a device and loads a model onto it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use strata_kernels::cpu::{Cpu, Pool};
use strata_kernels::gpu::{Card, Gpu, cuda};
use strata_kernels::{DeviceError, Isa, KvType};

use super::block_map::BlockMap;
use super::cpu_stage::CpuStage;
use super::encoder::{self, Encoder};
use super::fingerprint::fingerprint;
use super::gpu_stage::GpuStage;
use super::load::{Loader, Progress};
use super::plan::{CacheBudget, HostPlan, Sizes};
use super::runner::ModelRunner;
use super::self_check;
use super::stage::{Layers, Stage};
use super::vram::VramPlan;
use crate::experts::ExpertStore;
use crate::model::{Model, target_format};
use crate::protocol::engine::{Device, EngineConfig, EngineInfo, ExpertCache, KvFormat};
use crate::store::prompts::Key;
use crate::store::{self, Header, Sources};
use crate::system::terminal::size;
use crate::system::{memory, physical_cores};
use crate::vision::Tower;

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
    pub runner: Rc<ModelRunner>,
    pub info: EngineInfo,
    pub cache_budget: CacheBudget,
    pub fingerprint: Key,
    pub card: Option<Arc<Card>>,
}

pub fn start(header: &Header, config: &EngineConfig, progress: Progress) -> Result<Started, LoadError> {
    let load = |on_gpu| Load::new(header, config, on_gpu);
    let number = match config.device {
        Device::Cpu => return load(false)?.onto_cpu(progress),
        Device::Cuda(number) => {
            let card = cuda::open(number, &config.gpu_bypass).map_err(LoadError::NoGpu)?;
            return load(true)?.onto_gpu(&card, progress);
        }
        Device::Auto => None,
        Device::Prefer(number) => Some(number),
    };
    let opened = match &config.gpu_failure {
        Some(failure) => Err(DeviceError(failure.clone())),
        None => cuda::open(number, &config.gpu_bypass),
    };
    match opened {
        Ok(card) => match load(true)?.onto_gpu(&card, progress) {
            Ok(started) => Ok(started.because("it passed its check")),
            Err(LoadError::Device(error)) => Err(LoadError::GaveUpGpu(format!("{}: {error}", card.limits().name))),
            Err(other) => Err(other),
        },
        Err(reason) => {
            let mut started = load(false)?.onto_cpu(progress)?.because(&reason.0);
            if config.gpu_failure.is_some() || cuda::has_driver() {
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

/// What a load has made of its device.
struct Placement {
    description: String,
    /// See [`fingerprint`].
    arithmetic: String,
    max_context: usize,
    /// For cached prompts. `None` on the CPU.
    prefix_vram_bytes: Option<usize>,
}

/// A model with its plan for host memory.
struct Load<'a> {
    config: &'a EngineConfig,
    model: Rc<Model>,
    tower: Option<Tower>,
    sources: Sources,
    sizes: Sizes,
    plan: HostPlan,
    warnings: Vec<String>,
}

impl<'a> Load<'a> {
    fn new(header: &Header, config: &'a EngineConfig, on_gpu: bool) -> Result<Self, LoadError> {
        let model = Model::for_engine(header, config)?;
        let sizes = Sizes::of(&model, config.parallel);
        let mut available = memory::available(&[]).map_or(usize::MAX, |memory| memory.bytes as usize);
        let tower = read_tower(config, &model, on_gpu)?;
        if let Some(tower) = &tower {
            available = available.saturating_sub(encoder::host_bytes(tower, on_gpu));
        }
        let plan = HostPlan::new(&sizes, on_gpu, config, available);
        let mut warnings = Vec::new();
        if !plan.experts_in_ram && !config.map_experts {
            let experts = size(sizes.experts as u64);
            warnings
                .push(format!("{experts} of experts do not fit in RAM and are read from disk: expect slower answers"));
        }
        let encoder_tensors = tower.iter().flat_map(|tower| tower.manifest.tensors());
        let sources = Sources::of(model.manifest.tensors().chain(encoder_tensors));
        Ok(Self { config, model: Rc::new(model), tower, sources, sizes, plan, warnings })
    }

    fn cpu(&self) -> Result<Cpu, LoadError> {
        let isa = choose_isa(self.config.isa.as_deref())?;
        let pool = Pool::new(self.config.threads.unwrap_or_else(physical_cores)).map_err(LoadError::System)?;
        Ok(Cpu::new(isa, pool, self.model.layout, self.plan.block_bytes))
    }

    fn onto_cpu(mut self, progress: Progress) -> Result<Started, LoadError> {
        let cpu = self.cpu()?;
        let placement = Placement {
            description: describe(&cpu),
            arithmetic: cpu.isa().name().into(),
            max_context: self.plan.max_context(&self.sizes),
            prefix_vram_bytes: None,
        };
        let mut loader = Loader::new(cpu.pool(), &self.plan, &self.sizes, progress);
        loader.stays_in_ram = true;
        if !self.config.no_repack {
            loader.packed_for = Some(cpu.isa());
        }
        let mut encoder = None;
        if let Some(tower) = self.tower.take() {
            encoder = Some(Encoder::on_cpu(tower, &cpu, &mut loader)?);
        }
        let weights = loader.dense(&self.model, &cpu)?;
        let experts = Rc::new(RefCell::new(ExpertStore::new(loader.experts(&self.model)?)));
        let range = 0..self.model.layers.len();
        let layers = Layers { model: self.model.clone(), range, experts: experts.clone(), weights, device: cpu };
        let stage = CpuStage { layers, chunk_tokens: self.sizes.cpu_chunk_tokens() };
        self.finish(Box::new(stage), experts, encoder, placement)
    }

    fn onto_gpu(mut self, card: &Arc<Card>, progress: Progress) -> Result<Started, LoadError> {
        self.check(card, progress)?;
        let cpu = self.cpu()?;
        let limit = self.config.vram_limit_bytes.map_or(usize::MAX, |bytes| bytes as usize);
        card.set_budget(card.free_bytes().min(limit).saturating_sub(self.config.vram_reserve_bytes as usize));
        let host = cpu.sibling(self.model.layout, 0);
        let mut loader = Loader::new(host.pool(), &self.plan, &self.sizes, progress);
        let mut encoder = None;
        if let Some(tower) = self.tower.take() {
            encoder = Some(Encoder::on_gpu(tower, card, &host, &mut loader)?);
        }
        let vram = VramPlan::new(&self.sizes, self.config, card.spare_bytes(), card.limits().graph_node_bytes)?;
        let gpu = Gpu::new(card, cpu, vram.budget)?;

        let weights = loader.dense(&self.model, &gpu)?;
        let mut store = ExpertStore::new(loader.experts(&self.model)?);
        let arenas = loader.expert_arenas;
        store.add_vram(&gpu, self.sizes.top_k)?;
        let mut pinned = 0;
        let unpinned = store.vram().moe.slots.pin(&arenas, &mut |bytes| {
            pinned += bytes as u64;
            progress("pinning experts", pinned, self.sizes.experts as u64);
        });
        self.warn_of_shortages(&vram, unpinned);

        let expert_layers = self.sizes.expert_matrices.len();
        let name = &card.limits().name;
        let description = match expert_layers * self.sizes.expert_count {
            0 => format!("CUDA ({name})"),
            all => format!("CUDA ({name}, {} of {all} experts) and {}", expert_layers * vram.slots, describe(&host)),
        };
        let placement = Placement {
            description,
            arithmetic: format!("CUDA {:?}", self.config.gpu_bypass),
            max_context: vram.max_context,
            prefix_vram_bytes: Some(vram.prefix_bytes),
        };
        let experts = Rc::new(RefCell::new(store));
        let range = 0..self.model.layers.len();
        let layers = Layers { model: self.model.clone(), range, experts: experts.clone(), weights, device: gpu };
        let bytes = |experts: usize| (experts * self.slot_bytes() / expert_layers) as u64;
        let mut filling = |done, total| progress("filling the expert cache", bytes(done), bytes(total));
        let stage = GpuStage::new(layers, vram, &mut filling)?;
        let started = self.finish(Box::new(stage), experts, encoder, placement)?;
        // A shape that the kernels cannot take, or a fault, should end the load and not the first request.
        started.runner.try_one_token()?;
        Ok(Started { card: Some(card.clone()), ..started })
    }

    /// Compares the GPU with the CPU. This also loads the kernels, so the VRAM that is free afterwards is ours.
    fn check(&self, card: &Arc<Card>, progress: Progress) -> Result<(), DeviceError> {
        let mut cases = self_check::cases(&self.model.manifest, self.model.layout.kv_type());
        if let Some(tower) = &self.tower {
            cases.extend(self_check::cases(&tower.manifest, tower.layout.kv_type()));
        }
        for case in cases {
            progress("checking the GPU", 0, 0);
            case.check(card).map_err(|error| match self.config.device {
                Device::Cuda(_) => DeviceError(format!("{error}; try --gpu-bypass, or use --device cpu")),
                _ => error,
            })?;
        }
        Ok(())
    }

    /// Of one expert in every layer.
    fn slot_bytes(&self) -> usize {
        self.sizes.experts / self.sizes.expert_count.max(1)
    }

    fn warn_of_shortages(&mut self, vram: &VramPlan, unpinned_bytes: usize) {
        if unpinned_bytes > 0 {
            let unpinned = size(unpinned_bytes as u64);
            self.warnings.push(format!("the system refused to pin {unpinned} of experts: expect slower prompts"));
        }
        if self.config.expert_cache != ExpertCache::Auto && vram.slots < vram.wanted_slots {
            let fits = size((vram.slots * self.slot_bytes()) as u64);
            let wanted = size((vram.wanted_slots * self.slot_bytes()) as u64);
            self.warnings.push(format!("the expert cache is {fits} and not {wanted}, because VRAM has no more room"));
        }
    }

    fn max_context(&mut self, placement: &Placement) -> usize {
        let wanted = self.config.max_context;
        let fits = placement.max_context;
        if fits < wanted {
            let memory = if placement.prefix_vram_bytes.is_some() { "VRAM" } else { "RAM" };
            let advice = if self.config.kv == KvFormat::Int8 { "free some" } else { "use --kv int8, or free some" };
            self.warnings.push(format!(
                "the context is {fits} tokens and not {wanted}, because {memory} holds no more; {advice}"
            ));
        }
        fits.min(wanted)
    }

    fn cache_budget(&mut self, vram_bytes: Option<usize>, max_context: usize) -> CacheBudget {
        let max_host_bytes = self.plan.block_bytes;
        let wanted = match self.config.cache_ram_bytes {
            Some(bytes) => bytes as usize,
            None => self.plan.default_cache_bytes(&self.sizes, vram_bytes.is_some(), max_context),
        };
        if wanted > max_host_bytes {
            let spare = size(max_host_bytes as u64);
            self.warnings.push(format!("--cache-ram is lowered to {spare}, because no more RAM is spare"));
        }
        CacheBudget { vram_bytes, ram_bytes: wanted.min(max_host_bytes), max_host_bytes }
    }

    fn finish(
        mut self,
        stage: Box<dyn Stage>,
        experts: Rc<RefCell<ExpertStore>>,
        encoder: Option<Encoder>,
        placement: Placement,
    ) -> Result<Started, LoadError> {
        let fingerprint = fingerprint(self.config, &self.sources, self.model.layout, &placement.arithmetic)?;
        self.sources.verify()?;
        let max_context = self.max_context(&placement);
        let cache_budget = self.cache_budget(placement.prefix_vram_bytes, max_context);
        let blocks = BlockMap::new(vec![stage]);
        let runner = ModelRunner { model: self.model, mapped: self.sources.mapped(), encoder, experts, blocks };
        Ok(Started {
            runner: Rc::new(runner),
            info: EngineInfo { device: placement.description, max_context, warnings: self.warnings },
            cache_budget,
            fingerprint,
            card: None,
        })
    }
}

fn read_tower(config: &EngineConfig, model: &Model, on_gpu: bool) -> Result<Option<Tower>, LoadError> {
    let Some(vision) = &config.vision else { return Ok(None) };
    let kv_type = if on_gpu && config.kv != KvFormat::F32 { KvType::F16 } else { KvType::F32 };
    let mut tower = Tower::read(vision, model.hidden, kv_type)?;
    if let Some(quantize) = &config.quantize
        && !target_format(&quantize.format)?.is_float()
    {
        tower.quantize()?;
    }
    Ok(Some(tower))
}

fn choose_isa(wanted: Option<&str>) -> Result<Isa, LoadError> {
    let available = Isa::available();
    let Some(wanted) = wanted else { return Ok(available[0]) };
    available.iter().copied().find(|isa| isa.name() == wanted).ok_or_else(|| LoadError::Isa {
        wanted: wanted.into(),
        available: available.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", "),
    })
}

fn describe(cpu: &Cpu) -> String {
    format!("CPU ({}, {} threads)", cpu.isa().name(), cpu.pool().threads())
}

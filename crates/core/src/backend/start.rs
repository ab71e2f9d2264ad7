//! Chooses a device and loads a model onto it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use strata_kernels::cpu::{Cpu, Pool};
use strata_kernels::gpu::{Api, Card, cuda};
use strata_kernels::{DeviceError, Isa, KvType, Precision};

use super::block_map::BlockMap;
use super::cards::Cards;
use super::cpu_stage::CpuStage;
use super::encoder::{self, Encoder};
use super::fingerprint::fingerprint;
use super::load::{Loader, Progress};
use super::plan::{CacheBudget, HostPlan, Residence, Sizes};
use super::runner::ModelRunner;
use super::stage::{Layers, Stage};
use crate::experts::{ExpertStore, ScoreFile};
use crate::layers::ExpertTensors;
use crate::model::{Model, is_encoder, target_format};
use crate::protocol::engine::{Device, EngineConfig, EngineInfo, KvFormat};
use crate::store::prompts::Key;
use crate::store::{self, Header, Sources, Tensor};
use crate::system::terminal::size;
use crate::system::{memory, physical_cores};
use crate::vision::Tower;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("{}: {reason}", flag(*.api))]
    NoGpu { api: Api, reason: DeviceError },
    /// Under `--device auto`. The CPU should run the model, in a process that the driver holds nothing in.
    #[error("{0}")]
    GaveUpGpu(String),
    /// See [`FromEngine::Crowded`](crate::protocol::engine::FromEngine::Crowded).
    #[error("other models leave too little VRAM")]
    Crowded { missing_bytes: u64 },
    #[error("the system refused memory or a thread: {0}")]
    System(std::io::Error),
    #[error(
        "{0} of experts would have to stay on disk, but cannot be read from there as this folder stores them; \
         convert it by adding :Q8_0 or :Q4_0 to the model's name, or use a GGUF"
    )]
    CannotMap(String),
    #[error("this CPU cannot run --isa {wanted}; it has {available}")]
    Isa { wanted: String, available: String },
}

pub struct Started {
    pub runner: Rc<ModelRunner>,
    pub info: EngineInfo,
    pub cache_budget: CacheBudget,
    pub fingerprint: Key,
    pub cards: Vec<Arc<Card>>,
}

pub fn start(header: &Header, config: &EngineConfig, progress: Progress) -> Result<Started, LoadError> {
    let load = |on_gpu| Load::new(header, config, on_gpu);
    let named = config.device.named().map(|(api, _)| api);
    if config.device == Device::Cpu {
        return load(false)?.onto_cpu(progress);
    }
    if is_encoder(header) {
        let mut started = load(false)?.onto_cpu(progress)?.because("encoders run there");
        started.info.warnings.extend(named.map(|api| format!("{} is not used: encoders run on the CPU", flag(api))));
        return Ok(started);
    }
    if let Some(api) = named {
        let cards = Cards::open(config).map_err(|reason| LoadError::NoGpu { api, reason })?;
        return load(true)?.onto_gpus(cards, progress);
    }
    let opened = match &config.gpu_failure {
        Some(failure) => Err(DeviceError(failure.clone())),
        None => Cards::open(config),
    };
    match opened {
        Ok(cards) => match load(true)?.onto_gpus(cards, progress) {
            Ok(started) if started.cards.len() > 1 => Ok(started.because("they passed their check")),
            Ok(started) => Ok(started.because("it passed its check")),
            Err(LoadError::Device(error)) => Err(LoadError::GaveUpGpu(error.0)),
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

fn flag(api: Api) -> String {
    format!("--device {api}").to_lowercase()
}

impl Started {
    fn because(mut self, reason: &str) -> Self {
        self.info.device += &format!(", because {reason}");
        self
    }
}

/// What a load has made of its devices.
pub(super) struct Placement {
    pub stages: Vec<Box<dyn Stage>>,
    pub experts: Rc<RefCell<ExpertStore>>,
    pub scores: Option<ScoreFile>,
    pub encoder: Option<Encoder>,
    pub cards: Vec<Arc<Card>>,
    pub description: String,
    /// See [`fingerprint`].
    pub arithmetic: String,
    pub max_context: usize,
    /// For cached prompts. `None` on the CPU.
    pub prefix_vram_bytes: Option<usize>,
}

/// A model with its plan for host memory.
pub(super) struct Load<'a> {
    pub config: &'a EngineConfig,
    pub model: Rc<Model>,
    pub tower: Option<Tower>,
    pub sources: Sources,
    pub sizes: Sizes,
    pub plan: HostPlan,
    pub warnings: Vec<String>,
}

impl<'a> Load<'a> {
    fn new(header: &Header, config: &'a EngineConfig, on_gpu: bool) -> Result<Self, LoadError> {
        let model = Model::for_engine(header, config)?;
        let sizes = Sizes::of(&model, config.parallel);
        let tower = read_tower(config, &model, on_gpu)?;
        let tower_bytes = tower.as_ref().map_or(0, |tower| encoder::host_bytes(tower, on_gpu));
        let plan = HostPlan::new(&sizes, on_gpu, config, available_ram(), tower_bytes);
        let encoder_tensors = tower.iter().flat_map(|tower| tower.manifest.tensors());
        let sources = Sources::of(model.manifest.tensors().chain(encoder_tensors));
        Ok(Self { config, model: Rc::new(model), tower, sources, sizes, plan, warnings: Vec::new() })
    }

    pub fn can_map_experts(&self) -> bool {
        self.model.manifest.experts.iter().flat_map(ExpertTensors::stacks).all(Tensor::can_map)
    }

    /// Refuses or warns if experts are to be read from disk.
    pub fn check_residence(&mut self) -> Result<(), LoadError> {
        let experts = size(self.sizes.experts as u64);
        let place = match self.plan.experts {
            Residence::Ram => return Ok(()),
            _ if !self.can_map_experts() => return Err(LoadError::CannotMap(experts)),
            _ if self.config.map_experts => return Ok(()),
            Residence::Cached(budget) => format!("RAM holds up to {}, and the rest", size(budget.bytes as u64)),
            Residence::Mapped => "they".into(),
        };
        self.warnings
            .push(format!("{experts} of experts do not fit in RAM; {place} are read from disk: expect slower answers"));
        Ok(())
    }

    pub fn cpu(&self) -> Result<Cpu, LoadError> {
        let isa = choose_isa(self.config.isa.as_deref())?;
        let pool = Pool::new(self.config.threads.unwrap_or_else(physical_cores)).map_err(LoadError::System)?;
        Ok(Cpu::new(isa, pool, self.model.layout, self.plan.block_bytes).with_precision(self.precision()))
    }

    pub fn precision(&self) -> Precision {
        if self.config.exact_activations { Precision::F32 } else { Precision::Int8 }
    }

    fn onto_cpu(mut self, progress: Progress) -> Result<Started, LoadError> {
        self.check_residence()?;
        let cpu = self.cpu()?;
        let description = describe(&cpu);
        let arithmetic = cpu.isa().name().into();
        let mut loader = Loader::new(cpu.pool(), &self.plan, &self.sizes, progress);
        loader.stays_in_ram = true;
        if !self.config.no_repack {
            loader.packed_for = Some(cpu.isa());
        }
        let mut encoder = None;
        if let Some(tower) = self.tower.take() {
            encoder = Some(Encoder::on_cpu(tower, &cpu, &mut loader)?);
        }
        let part = self.model.all();
        let tables = loader.tables(&self.model)?;
        let weights = loader.dense(&self.model, &part, &tables, &cpu)?;
        let mut store = ExpertStore::new(loader.experts(&self.model)?, self.sizes.top_k);
        let mut scores = None;
        if let Residence::Cached(_) = self.plan.experts {
            scores = self.read_scores(&mut store)?;
        }
        let experts = Rc::new(RefCell::new(store));
        let layers = Layers { model: self.model.clone(), part, experts: experts.clone(), weights, device: cpu };
        let placement = Placement {
            stages: vec![Box::new(CpuStage { layers, chunk_tokens: self.sizes.cpu_chunk_tokens() })],
            experts,
            scores,
            encoder,
            cards: Vec::new(),
            description,
            arithmetic,
            max_context: self.plan.max_context(&self.sizes),
            prefix_vram_bytes: None,
        };
        self.finish(placement, progress)
    }

    /// Gives the store what an earlier run has learned, and returns the file for what this one learns.
    pub fn read_scores(&self, store: &mut ExpertStore) -> Result<Option<ScoreFile>, LoadError> {
        let Some(cache) = &self.config.disk_cache else { return Ok(None) };
        let file = ScoreFile::new(&cache.folder, &self.sources.identities()?);
        store.set_shares(&file.read().unwrap_or_default());
        Ok(Some(file))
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

    pub fn finish(mut self, placement: Placement, progress: Progress) -> Result<Started, LoadError> {
        placement.experts.borrow().fill_ram(&mut |done, total| progress("reading experts", done, total))?;
        let fingerprint = fingerprint(self.config, &self.sources, self.model.layout, &placement.arithmetic)?;
        self.sources.verify()?;
        let max_context = self.max_context(&placement);
        let cache_budget = self.cache_budget(placement.prefix_vram_bytes, max_context);
        let Placement { stages, experts, scores, encoder, cards, .. } = placement;
        let vram_bytes = cards.iter().map(|card| card.used_bytes() + card.spare_bytes()).max().unwrap_or(0) as u64;
        let blocks = BlockMap::new(stages);
        let runner = ModelRunner { model: self.model, mapped: self.sources.mapped(), encoder, experts, scores, blocks };
        Ok(Started {
            runner: Rc::new(runner),
            info: EngineInfo { device: placement.description, max_context, vram_bytes, warnings: self.warnings },
            cache_budget,
            fingerprint,
            cards,
        })
    }
}

pub(super) fn available_ram() -> usize {
    memory::available(&[]).map_or(usize::MAX, |memory| memory.bytes as usize)
}

fn read_tower(config: &EngineConfig, model: &Model, on_gpu: bool) -> Result<Option<Tower>, LoadError> {
    let Some(vision) = &config.vision else { return Ok(None) };
    let kv_type = if on_gpu && config.kv != KvFormat::F32 { KvType::F16 } else { KvType::F32 };
    let mut tower = Tower::read(vision, model.hidden, kv_type)?;
    if let Some(quantize) = &config.quantize
        && !target_format(&quantize.format)?.is_float()
    {
        tower.quantize();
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

pub(super) fn describe(cpu: &Cpu) -> String {
    format!("CPU ({}, {} threads)", cpu.isa().name(), cpu.pool().threads())
}

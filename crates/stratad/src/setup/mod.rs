//! One reading of a model's settings, and the model that they name. A reload replaces both at once.

mod lineup;
mod outline;

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use strata_core::chat::{ChatModel, ToolSyntax};
use strata_core::engine::{MemoryNeed, memory_need};
use strata_core::hub::name::{Located, Network, Watcher, locate, locate_encoder, locate_mtp};
use strata_core::model::{self, MtpSource};
use strata_core::protocol::admin::Purpose;
use strata_core::protocol::engine::{DiskCache, EngineConfig, RopeScaling, Speculation, VisionConfig};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

pub use self::lineup::Lineup;
pub use self::outline::Outline;
use crate::config::{Mtp, ReplyDefaults, Settings};
use crate::progress::Meter;

/// Without `--max-context`, a longer context than this is not worth reading the experts from disk.
const ASSURED_CONTEXT: usize = 32 << 10;
/// Without `--max-context`, a model that embeds does not take memory for more than this.
const EMBEDDED_TOKENS: usize = 8 << 10;
/// What takes the place of `--parallel` for such a model.
const TEXTS_PER_PASS: usize = 64;

/// All that the daemon knows of a model without an engine.
pub struct Model {
    pub name: String,
    /// What was asked for, until an engine has said what fits.
    max_context: AtomicUsize,
    pub outline: Arc<Outline>,
    pub vocab_size: usize,
    pub is_recurrent: bool,
    pub chat: ChatModel,
    pub defaults: ReplyDefaults,
    pub engine: EngineConfig,
    pub need: MemoryNeed,
    /// How it could be faster.
    pub advice: Option<String>,
    files: Located,
}

impl Model {
    pub fn max_context(&self) -> usize {
        self.max_context.load(Ordering::Relaxed)
    }

    pub fn set_max_context(&self, tokens: usize) {
        self.max_context.store(tokens, Ordering::Relaxed);
    }
}

pub struct Setup {
    pub settings: Settings,
    pub meter: Meter,
    /// What the flags and the file name. It differs from `settings.model` after a switch.
    configured_model: String,
    model: Mutex<Option<Arc<Model>>>,
    outline: Mutex<Option<Arc<Outline>>>,
    /// Held while the model is read, so that a crowd of callers reads it once.
    reading: tokio::sync::Mutex<()>,
}

impl Setup {
    fn new(settings: Settings, meter: Meter) -> Self {
        Self {
            configured_model: settings.model.clone(),
            settings,
            meter,
            model: Mutex::default(),
            outline: Mutex::default(),
            reading: Default::default(),
        }
    }

    /// Whether a reload has this one take the other's place. The only model does so under any name.
    pub fn replaces(&self, other: &Self) -> bool {
        match (self.settings.has_several, other.settings.has_several) {
            (false, false) => true,
            _ => self.settings.served_name() == other.settings.served_name(),
        }
    }

    pub fn known_outline(&self) -> Option<Arc<Outline>> {
        self.known_model().map(|model| model.outline.clone()).or(self.outline.lock().expect("no holder panics").clone())
    }

    /// `None` if the model is not on disk, or cannot run.
    pub async fn outline(self: &Arc<Self>) -> Option<Arc<Outline>> {
        if let Some(known) = self.known_outline() {
            return Some(known);
        }
        let setup = self.clone();
        spawn_blocking(move || setup.read_outline()).await.ok()?
    }

    fn read_outline(&self) -> Option<Arc<Outline>> {
        let files = locate(&self.settings.model, Network::Never, &mut |_| ControlFlow::Continue(())).ok()?;
        let header = model::open(&files.path).ok()?;
        let outline = Arc::new(Outline::new(&files, &header, &model::Model::read(&header).ok()?).ok()?);
        Some(self.outline.lock().expect("no holder panics").insert(outline).clone())
    }

    /// `None` until enough of the model has been read.
    pub fn max_context(&self) -> Option<usize> {
        if let Some(model) = self.known_model() {
            return Some(model.max_context());
        }
        let outline = self.known_outline().filter(|_| self.settings.rope_scaling.is_none())?;
        Some(self.asked_context(&outline).min(outline.context_length))
    }

    fn asked_context(&self, outline: &Outline) -> usize {
        match (self.settings.max_context, outline.purpose) {
            (Some(tokens), _) => tokens as usize,
            (None, Purpose::Generation) => outline.context_length,
            (None, Purpose::Embedding | Purpose::Reranking) => outline.context_length.min(EMBEDDED_TOKENS),
        }
    }

    pub fn known_model(&self) -> Option<Arc<Model>> {
        self.model.lock().expect("no holder panics").clone()
    }

    /// Resolves once no reading of the model is under way.
    pub async fn settled(&self) {
        drop(self.reading.lock().await);
    }

    /// Reads the model unless it is known.
    pub async fn model(self: &Arc<Self>) -> Result<Arc<Model>, String> {
        match self.known_model() {
            Some(model) => Ok(model),
            None => self.refresh_model().await,
        }
    }

    /// Fetches the model if need be, and reads it again if its files have changed. Dropping this ends a download.
    pub async fn refresh_model(self: &Arc<Self>) -> Result<Arc<Model>, String> {
        let _turn = self.reading.lock().await;
        let (sender, mut reports) = watch::channel(None);
        let setup = self.clone();
        let mut work = spawn_blocking(move || {
            setup.read_model(&mut |progress| match sender.send(Some(progress)) {
                Ok(()) => ControlFlow::Continue(()),
                Err(_) => ControlFlow::Break(()),
            })
        });
        let mut reporter = self.meter.reporter();
        let model = loop {
            tokio::select! {
                result = &mut work => break result.map_err(|error| format!("reading the model failed: {error}"))?,
                Ok(()) = reports.changed() => {
                    if let Some(latest) = reports.borrow().clone() {
                        reporter.report(latest);
                    }
                }
            }
        };
        let model = model.map_err(|error| error.to_string())?;
        *self.model.lock().expect("no holder panics") = Some(model.clone());
        Ok(model)
    }

    fn read_model(&self, watcher: Watcher) -> Result<Arc<Model>, Box<dyn std::error::Error + Send + Sync>> {
        let settings = &self.settings;
        let network = if settings.offline { Network::Never } else { Network::IfMissing };
        let files = locate(&settings.model, network, watcher)?;
        // The advice may have been followed since.
        if let Some(unchanged) = self.known_model().filter(|model| model.files == files && model.advice.is_none()) {
            return Ok(unchanged);
        }
        let mut header = model::open(&files.path)?;
        let rope_scaling = settings.rope_scaling.map(|kind| RopeScaling {
            kind,
            factor: settings.rope_scale,
            wanted_context: settings.max_context,
            original_context: settings.yarn_orig_ctx.filter(|&tokens| tokens > 0),
        });
        if let Some(scaling) = rope_scaling {
            model::scale_rope(&mut header, scaling)?;
        }
        let shape = model::Model::read(&header)?;
        let outline = Arc::new(Outline::new(&files, &header, &shape)?);
        let generates = outline.purpose == Purpose::Generation;
        let asked = self.asked_context(&outline);
        let max_context = asked.min(shape.context_length);
        if max_context < asked {
            tracing::warn!(
                "--max-context is {asked}, but the model was trained for {max_context} tokens, so that is used"
            );
        }
        let encoder = match &settings.mmproj {
            _ if !generates => None,
            Some(named) => Some(std::path::absolute(named)?),
            None if settings.vision => locate_encoder(&settings.model, &files.path, shape.hidden, network, watcher)?,
            None => None,
        };
        let vision = encoder.map(|encoder| VisionConfig { encoder, image_tokens: settings.image_tokens.into() });
        let mut chat = ChatModel::load(&header, settings.template_text.as_deref())?;
        match chat.tool_syntax().filter(|_| generates) {
            Some(ToolSyntax { name, example, is_own: true }) => {
                tracing::info!("tool calls are in the {name} syntax: {example:?}");
            }
            Some(ToolSyntax { name, .. }) => tracing::warn!(
                "{}the chat template has no tool syntax that Strata can read, so the model is asked to use the {name} \
                 syntax as a fallback, which it may not be trained on; --chat-template names another template",
                settings.label()
            ),
            None => {}
        }
        if (settings.vision && generates) || vision.is_some() {
            chat.enable_vision(vision.as_ref(), shape.hidden)?;
            match &vision {
                Some(vision) => tracing::info!("images are read with the encoder in {}", vision.encoder.display()),
                None => tracing::warn!(
                    "--vision found no encoder for this model, so images are refused; --mmproj names one"
                ),
            }
        }
        let mut engine = EngineConfig {
            quantize: files.quantize.clone(),
            parallel: if generates { settings.parallel.into() } else { TEXTS_PER_PASS },
            max_context,
            rope_scaling,
            assured_context: if settings.max_context.is_some() { max_context } else { ASSURED_CONTEXT },
            cache_ram_bytes: settings.cache_ram,
            disk_cache: if generates { disk_cache(settings) } else { None },
            // The rest is for the system, which takes seconds to free a large model.
            save_timeout: settings.stop_timeout / 2,
            vram_reserve_bytes: u64::from(settings.vram_reserve_mib) << 20,
            map_experts: settings.mmap_experts,
            no_repack: settings.no_repack,
            speculation: if generates { settings.speculate } else { Speculation::Off },
            mtp_file: if let Some(Mtp::File(file)) = &settings.mtp { Some(file.clone()) } else { None },
            mtp_tokens: if let Some(Mtp::Tokens(tokens)) = settings.mtp { Some(tokens) } else { None },
            vision,
            markers: chat.markers(),
            ..settings.engine_flags.config(files.path.clone())
        };
        let mut advice = None;
        if engine.wants_mtp() && engine.mtp_file.is_none() {
            match locate_mtp(&settings.model, &files.path, &header, network, watcher)? {
                MtpSource::File(file) => {
                    tracing::info!("drafts come from the MTP layer in {}", file.display());
                    engine.mtp_file = Some(file);
                }
                MtpSource::Lacking(text) => tracing::warn!("{}", advice.insert(text)),
                MtpSource::Own | MtpSource::Nowhere => {}
            }
        }
        Ok(Arc::new(Model {
            name: settings.served_name().into(),
            max_context: max_context.into(),
            outline,
            vocab_size: shape.vocab_size,
            is_recurrent: shape.is_recurrent(),
            chat,
            defaults: settings.replies.clone(),
            need: memory_need(&header, &engine)?,
            engine,
            advice,
            files,
        }))
    }
}

fn disk_cache(settings: &Settings) -> Option<DiskCache> {
    if settings.cache_disk == 0 {
        return None;
    }
    match settings.prompt_folder() {
        Ok(folder) => Some(DiskCache { folder, max_bytes: settings.cache_disk }),
        Err(problem) => {
            tracing::warn!("no prompts are kept on disk: {problem}");
            None
        }
    }
}

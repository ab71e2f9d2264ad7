//! Times the model by itself: no scheduler, and no sampling but a draw among the 20 likeliest tokens.

use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;
use strata_kernels::gpu::{Card, KernelTimes};
use strata_kernels::{BlockId, BlockKind, PAGE_TOKENS};

use super::sampler::Sampler;
use super::scheduler::even_share;
use crate::backend::{self, LoadError, Outputs, Progress, Runner, SequenceInput, Sizes};
use crate::hub::conversions;
use crate::model::Model;
use crate::protocol::engine::{EngineConfig, EngineInfo, GpuStats, Sampling, Token};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// One sequence that grows.
pub struct Bench {
    pub info: EngineInfo,
    /// Bytes per second: what the CPU's threads were measured to read, or the GPU's nominal figure.
    pub bandwidth: f64,
    /// On a GPU, measurements also time each kernel, which slows them.
    pub profile: bool,
    runner: Rc<dyn Runner>,
    cards: Vec<Arc<Card>>,
    sizes: Sizes,
    tokens: Vec<Token>,
    pages: Vec<BlockId>,
    state: Option<BlockId>,
    outputs: Outputs,
    rng: fastrand::Rng,
}

#[derive(Debug, Serialize)]
pub struct Measurement {
    /// The tokens before the prompt.
    pub depth: usize,
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
    /// Weights, keys, values and state that a token must read.
    pub decode_bytes_per_token: usize,
    /// Experts that were uploaded for the prompt.
    pub prefill_uploaded_bytes: Option<u64>,
    /// The counts are those of the answer alone.
    pub gpu: Option<GpuStats>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_kernels: Option<KernelTimes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decode_kernels: Option<KernelTimes>,
}

impl Bench {
    pub fn load(config: &EngineConfig, progress: Progress) -> Result<Self> {
        let header = conversions::open(&config.model, config.quantize.as_ref(), progress)?;
        let model = Model::with_kv(&header, config.kv)?;
        if model.pooling().is_some() {
            return Err("this measures generation, and the model only embeds or reranks".into());
        }
        if config.max_context > model.context_length {
            return Err(format!(
                "this needs {} tokens, but the model's context is {}",
                config.max_context, model.context_length
            )
            .into());
        }
        let backend::Started { runner, info, cards, .. } = match backend::start(&header, config, progress) {
            Err(LoadError::GaveUpGpu(reason)) => {
                backend::start(&header, &EngineConfig { gpu_failure: Some(reason), ..config.clone() }, progress)?
            }
            started => started?,
        };
        let sizes = Sizes::of(&model, 1);
        let bandwidth = runner.bandwidth()?;
        let rng = fastrand::Rng::with_seed(1);
        let state = if sizes.states > 0 {
            Some(allocate(&*runner, BlockKind::State).ok_or("no memory for the state")?)
        } else {
            None
        };
        Ok(Self {
            info,
            bandwidth,
            profile: false,
            runner,
            cards,
            sizes,
            tokens: Vec::new(),
            pages: Vec::new(),
            state,
            outputs: Outputs::default(),
            rng,
        })
    }

    /// Fills the sequence up to `depth` if it is shorter, and then times a prompt of random tokens and its answer.
    pub fn measure(&mut self, depth: usize, prompt_tokens: usize, answer_tokens: usize) -> Result<Measurement> {
        self.prefill(depth.saturating_sub(self.tokens.len()))?;
        let depth = self.tokens.len();
        let first = self.runner.gpu_stats().unwrap_or_default();
        let (prefill_seconds, prefill_kernels) = self.time(|bench| bench.prefill(prompt_tokens))?;
        let before = self.runner.gpu_stats().unwrap_or_default();
        let (decode_seconds, decode_kernels) = self.time(|bench| bench.decode(answer_tokens))?;
        Ok(Measurement {
            depth,
            prefill_tokens_per_second: prompt_tokens as f64 / prefill_seconds,
            decode_tokens_per_second: answer_tokens as f64 / decode_seconds,
            decode_bytes_per_token: self.sizes.read_per_token(self.tokens.len() - answer_tokens / 2),
            prefill_uploaded_bytes: self.is_on_gpu().then_some(before.uploaded_bytes - first.uploaded_bytes),
            gpu: self.runner.gpu_stats().map(|gpu| GpuStats {
                hits: gpu.hits - before.hits,
                misses: gpu.misses - before.misses,
                uploads: gpu.uploads - before.uploads,
                uploaded_bytes: gpu.uploaded_bytes - before.uploaded_bytes,
                ..gpu
            }),
            prefill_kernels,
            decode_kernels,
        })
    }

    pub fn is_on_gpu(&self) -> bool {
        !self.cards.is_empty()
    }

    /// In seconds.
    fn time(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<(f64, Option<KernelTimes>)> {
        let start = Instant::now();
        let profiled = if self.profile { self.cards.clone() } else { Vec::new() };
        for card in &profiled {
            card.start_timing();
        }
        work(self)?;
        let mut kernels = None;
        for card in &profiled {
            card.stop_timing(kernels.get_or_insert_default());
        }
        Ok((start.elapsed().as_secs_f64(), kernels))
    }

    pub fn decode(&mut self, count: usize) -> Result<()> {
        let mut sampler = Sampler::new(Sampling { top_k: Some(20), ..Sampling::default() }, 0);
        for _ in 0..count {
            let token = sampler.sample(&self.outputs.logits);
            self.pass(&[token])?;
        }
        Ok(())
    }

    pub fn prefill(&mut self, count: usize) -> Result<()> {
        let tokens: Vec<_> = (0..count).map(|_| self.rng.u32(..self.runner.vocab_size() as u32)).collect();
        let mut rest = &tokens[..];
        while !rest.is_empty() {
            let len = even_share(rest.len(), self.runner.pass_tokens(false));
            self.pass(rest.split_off(..len).expect("it has that many"))?;
        }
        Ok(())
    }

    fn pass(&mut self, new: &[Token]) -> Result<()> {
        let computed = self.tokens.len();
        self.tokens.extend(new);
        while self.pages.len() * PAGE_TOKENS < self.tokens.len() {
            let page = allocate(&*self.runner, BlockKind::Page);
            self.pages.push(page.ok_or_else(|| format!("no memory for a context of {} tokens", self.tokens.len()))?);
        }
        let input = SequenceInput {
            tokens: &self.tokens,
            computed,
            pages: &self.pages,
            state: self.state,
            logit_rows: 1,
            ..SequenceInput::default()
        };
        Ok(self.runner.forward(&[input], None, &mut self.outputs, &mut || ControlFlow::Continue(())).map(drop)?)
    }
}

fn allocate(runner: &dyn Runner, kind: BlockKind) -> Option<BlockId> {
    loop {
        let block = runner.blocks().allocate(kind);
        if block.is_some() || !runner.make_room() {
            return block;
        }
    }
}

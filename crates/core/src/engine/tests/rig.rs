//! A scheduler on a model that checks its memory and computes nothing.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::ControlFlow;
use std::path::Path;
use std::rc::Rc;

use fastrand::Rng;
use strata_kernels::{BlockId, BlockKind, DeviceError, PAGE_TOKENS};

use crate::backend::{Blocks, CacheBudget, Outputs, Runner, SequenceInput};
use crate::engine::prefix_cache::Disk;
use crate::engine::scheduler::{Client, Scheduler};
use crate::protocol::engine::*;
use crate::store::prompts::PromptFolder;

const VOCAB: usize = 3;
pub const CHUNK: usize = 64;
/// A token's place in a page, and a state, hold a hash of all tokens so far.
pub const PAGE_BYTES: usize = 8 * PAGE_TOKENS;
pub const STATE_BYTES: usize = 2 * PAGE_BYTES;

#[derive(Default)]
pub struct Fake {
    is_recurrent: bool,
    pub max_blocks: Cell<usize>,
    /// Blocks that `make_room` frees, one at a time.
    pub experts: Cell<usize>,
    pub blocks: RefCell<HashMap<BlockId, Vec<u64>>>,
    /// The rows of each sequence of each pass.
    pub passes: RefCell<Vec<Vec<usize>>>,
    pub is_corrupt: Cell<bool>,
    /// For each tentative sequence of a pass: the state, and what it would hold after each token.
    journal: RefCell<Vec<Vec<(BlockId, u64)>>>,
}

/// Mostly a cycle, so that drafts are tried, and often right.
fn next_token(tokens: &[Token]) -> Token {
    (tokens[tokens.len() - 1] + 1 + Token::from(tokens.iter().sum::<Token>().is_multiple_of(17))) % VOCAB as Token
}

impl Blocks for Fake {
    fn bytes(&self, kind: BlockKind) -> usize {
        match kind {
            BlockKind::Page => PAGE_BYTES,
            BlockKind::State => STATE_BYTES * usize::from(self.is_recurrent),
            BlockKind::MtpPage => 0,
        }
    }

    fn allocate(&self, kind: BlockKind) -> Option<BlockId> {
        let mut blocks = self.blocks.borrow_mut();
        let id = (0..self.max_blocks.get() as BlockId).find(|id| !blocks.contains_key(id))?;
        blocks.insert(id, vec![0; self.bytes(kind) / 8]);
        Some(id)
    }

    fn free(&self, block: BlockId) {
        self.blocks.borrow_mut().remove(&block).unwrap();
    }

    fn copy(&self, from: BlockId, to: BlockId) {
        let contents = self.blocks.borrow()[&from].clone();
        self.blocks.borrow_mut().insert(to, contents).unwrap();
    }

    fn save(&self, block: BlockId, _: BlockKind, bytes: &mut [u8]) -> Result<(), DeviceError> {
        bytes.copy_from_slice(bytemuck::cast_slice(&self.blocks.borrow()[&block]));
        Ok(())
    }

    fn load(&self, block: BlockId, _: BlockKind, bytes: &[u8]) {
        bytemuck::cast_slice_mut(self.blocks.borrow_mut().get_mut(&block).unwrap()).copy_from_slice(bytes);
    }
}

impl Runner for Fake {
    fn vocab_size(&self) -> usize {
        VOCAB
    }

    fn pass_tokens(&self, beside_answers: bool) -> usize {
        if beside_answers { CHUNK / 8 } else { CHUNK }
    }

    fn logit_rows(&self) -> usize {
        8
    }

    fn blocks(&self) -> &dyn Blocks {
        self
    }

    fn make_room(&self) -> bool {
        if self.experts.get() == 0 {
            return false;
        }
        self.experts.update(|experts| experts - 1);
        self.max_blocks.update(|blocks| blocks + 1);
        true
    }

    fn gpu_stats(&self) -> Option<GpuStats> {
        None
    }

    fn leave_ram(&self, _: usize) {}

    fn host_tiers(&self) -> Option<HostTiers> {
        None
    }

    fn mtp_width(&self) -> Option<usize> {
        None
    }

    fn forward(
        &self,
        sequences: &[SequenceInput],
        _: Option<&[f32]>,
        outputs: &mut Outputs,
        should_continue: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, DeviceError> {
        let mut blocks = self.blocks.borrow_mut();
        self.passes.borrow_mut().push(sequences.iter().map(|input| input.tokens.len() - input.computed).collect());
        outputs.logits.clear();
        self.journal.take();
        for &SequenceInput { tokens, computed, pages, state, saves, is_tentative, logit_rows, .. } in sequences {
            let mut journal = Vec::new();
            let mut hasher = DefaultHasher::new();
            let mut hash = 0;
            for (position, token) in tokens.iter().enumerate() {
                if let Some(state) = state
                    && position == computed
                {
                    assert_eq!(blocks[&state][0], hash);
                }
                token.hash(&mut hasher);
                hash = hasher.finish();
                let place = &mut blocks.get_mut(&pages[position / PAGE_TOKENS]).unwrap()[position % PAGE_TOKENS];
                if position >= computed {
                    *place = hash;
                }
                assert_eq!(*place, hash);
                if let Some((_, saved)) = saves.iter().find(|&&(len, _)| len == position + 1) {
                    blocks.get_mut(saved).unwrap()[0] = hash;
                }
                if is_tentative && position >= computed {
                    journal.extend(state.map(|state| (state, hash)));
                }
            }
            self.journal.borrow_mut().push(journal);
            if let Some(state) = state.filter(|_| !is_tentative) {
                blocks.get_mut(&state).unwrap()[0] = hash;
            }
            for len in tokens.len() + 1 - logit_rows..=tokens.len() {
                outputs.logits.extend((0..VOCAB as Token).map(|token| f32::from(token == next_token(&tokens[..len]))));
            }
        }
        if self.is_corrupt.get() {
            outputs.logits.fill(f32::NAN);
        }
        Ok(should_continue())
    }

    fn replay(&self, sequence: usize, tokens: usize) {
        if let Some(&(state, hash)) = self.journal.borrow()[sequence].get(tokens - 1) {
            self.blocks.borrow_mut().get_mut(&state).unwrap()[0] = hash;
        }
    }
}

#[derive(Default)]
pub struct Events {
    pub by_job: HashMap<JobId, Vec<JobEvent>>,
    pub breaks_off: bool,
}

impl Client for Events {
    fn send(&mut self, job: JobId, event: JobEvent) {
        self.by_job.entry(job).or_default().push(event);
    }

    fn should_continue(&mut self, _: &[JobId]) -> ControlFlow<()> {
        if self.breaks_off { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// Sizes are in pages.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    pub is_recurrent: bool,
    pub device_blocks: usize,
    pub vram_budget: Option<usize>,
    pub ram_budget: usize,
    pub disk: Option<(&'a Path, usize)>,
    pub parallel: usize,
}

impl Shape<'_> {
    /// On the CPU, with room for everything in RAM.
    pub fn ample(is_recurrent: bool) -> Self {
        Self { is_recurrent, device_blocks: 5000, vram_budget: None, ram_budget: 5000, disk: None, parallel: 4 }
    }
}

pub struct Rig {
    pub model: Rc<Fake>,
    pub scheduler: Scheduler,
    pub events: Events,
    /// Each job's prompt length, and its prompt with its right answer.
    pub jobs: Vec<(usize, Vec<Token>)>,
}

impl Rig {
    pub fn new(shape: Shape) -> Self {
        let Shape { is_recurrent, parallel, .. } = shape;
        let model = Rc::new(Fake { is_recurrent, max_blocks: shape.device_blocks.into(), ..Fake::default() });
        let config = EngineConfig { speculation: Speculation::Auto, parallel, ..EngineConfig::new("") };
        let budget = CacheBudget {
            vram_bytes: shape.vram_budget.map(|pages| pages * PAGE_BYTES),
            ram_bytes: shape.ram_budget * PAGE_BYTES,
            max_host_bytes: (shape.ram_budget + 2 * shape.device_blocks) * PAGE_BYTES,
        };
        let open = |(folder, pages): (&Path, usize)| {
            Disk::open(PromptFolder::new(folder.into()), (pages * (PAGE_BYTES + 48)) as u64).unwrap()
        };
        let scheduler = Scheduler::new(model.clone(), &config, budget, [0; 32], shape.disk.map(open));
        Self { scheduler, model, events: Events::default(), jobs: Vec::new() }
    }

    pub fn submit(&mut self, job: Job) -> JobId {
        let id = self.jobs.len() as JobId;
        let mut all = job.prompt.clone();
        for _ in 0..job.max_tokens {
            all.push(next_token(&all));
        }
        self.jobs.push((job.prompt.len(), all));
        self.scheduler.submit(id, job, None);
        id
    }

    pub fn step(&mut self) {
        self.scheduler.admit();
        self.scheduler.step(&mut self.events).unwrap();
    }

    pub fn finish(&mut self) {
        assert!((0..100_000).any(|_| {
            self.step();
            self.scheduler.is_idle()
        }));
    }

    /// Returns how much of the prompt was cached.
    pub fn run(&mut self, job: Job) -> usize {
        let id = self.submit(job);
        self.finish();
        self.cached(id)
    }

    pub fn cached(&self, job: JobId) -> usize {
        let JobEvent::Started { cached_tokens } = self.events.by_job[&job][0] else { panic!("it did not start") };
        cached_tokens
    }

    /// The rows of all passes so far.
    pub fn computed(&self) -> usize {
        self.model.passes.borrow().iter().flatten().sum()
    }
}

/// For one token, with the last turn ending just before it.
pub fn job(prompt: &[Token]) -> Job {
    let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
    Job { prompt: prompt.into(), max_tokens: 1, sampling, ..Job::default() }
}

/// Texts with different seeds part within a few tokens.
pub fn text(seed: u64, len: usize) -> Vec<Token> {
    let mut rng = Rng::with_seed(seed);
    [seed as Token % 3].into_iter().chain(std::iter::repeat_with(|| rng.u32(..VOCAB as Token))).take(len).collect()
}

//! Which tokens go into the next pass, and who is preempted when memory runs out.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::rc::Rc;

use strata_kernels::{BlockKind, DeviceError, PAGE_TOKENS};

use super::blocks::{Block, BlockPool, BlockTable};
use super::prefix_cache::{Match, PrefixCache};
use super::sequence::Sequence;
use super::speculation::{Attempt, Drafts, Speculator};
use crate::backend::{Outputs, Runner, SequenceInput};
use crate::protocol::engine::{EngineConfig, EngineStats, JobError, JobEvent, JobId};

/// While answers are streaming, a prompt advances by this fraction of a chunk between two of their tokens.
const SHARED_CHUNK_DIVISOR: usize = 8;
/// A recurrent model takes a snapshot where a prompt leaves a cached one, if that would have saved this much.
const WORTHWHILE_FORK_TOKENS: usize = 64;
const SNAPSHOT_INTERVAL_TOKENS: usize = 16 << 10;

/// Where the scheduler's results go, and how it hears of cancellations during a pass.
pub trait Client {
    fn send(&mut self, job: JobId, event: JobEvent);
    /// Asked after each layer, with the jobs of the pass. Breaks it off if none of them is wanted any more.
    fn should_continue(&mut self, jobs: &[JobId]) -> ControlFlow<()>;
}

/// A running job's part in the next pass.
#[derive(Clone, Copy)]
struct Scheduled {
    /// Its place in [`Scheduler::running`].
    index: usize,
    /// Without its draft.
    tokens: usize,
}

pub struct Scheduler {
    pool: Rc<BlockPool>,
    cache: PrefixCache,
    parallel: usize,
    queue: VecDeque<Sequence>,
    /// The oldest first.
    running: Vec<Sequence>,
    /// Memory ran out, so nothing new starts until a running job ends.
    full: bool,
    speculator: Speculator,
    outputs: Outputs,
}

impl Scheduler {
    pub fn new(runner: Rc<dyn Runner>, config: &EngineConfig, cache_bytes: usize) -> Self {
        let pool = Rc::new(BlockPool { runner, used_bytes: 0.into() });
        Self {
            speculator: Speculator::new(pool.clone(), config),
            pool,
            cache: PrefixCache::new(cache_bytes),
            parallel: config.parallel,
            queue: VecDeque::new(),
            running: Vec::new(),
            full: false,
            outputs: Outputs::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.queue.is_empty()
    }

    pub fn constrained_jobs(&self) -> usize {
        self.running.iter().chain(&self.queue).filter(|sequence| sequence.constraint.is_some()).count()
    }

    pub fn stats(&self) -> EngineStats {
        EngineStats {
            running: self.running.len(),
            queued: self.queue.len(),
            kv_bytes: self.pool.used_bytes.get() as u64,
            prefix_cache_bytes: self.cache.bytes() as u64,
            drafted_tokens: self.speculator.drafted_tokens,
            accepted_tokens: self.speculator.accepted_tokens,
            gpu: self.pool.runner.gpu_stats(),
        }
    }

    pub fn submit(&mut self, sequence: Sequence) {
        self.queue.push_back(sequence);
    }

    pub fn cancel(&mut self, job: JobId) {
        self.queue.retain(|sequence| sequence.id != job);
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == job) {
            self.cache_prefix(index);
            self.retire(index);
        }
    }

    /// Starts as many waiting jobs as there are slots and memory for.
    pub fn admit(&mut self, client: &mut impl Client) {
        while self.running.len() < self.parallel && !self.full {
            let Some(mut sequence) = self.queue.pop_front() else { return };
            self.speculator.rest();
            if !self.restore(&mut sequence) {
                self.preempt(sequence, client);
                continue;
            }
            if !sequence.announced {
                sequence.announced = true;
                client.send(sequence.id, JobEvent::Started { cached_tokens: sequence.blocks.len });
            }
            self.running.push(sequence);
        }
    }

    /// One forward pass over the running jobs.
    pub fn step(&mut self, client: &mut impl Client) -> Result<(), DeviceError> {
        let batch = loop {
            let batch = self.schedule();
            if batch.iter().all(|job| self.reserve(job.index, job.tokens)) {
                break batch;
            }
            if !self.speculator.free_backup() {
                let newest = self.retire(self.running.len() - 1);
                self.preempt(newest, client);
            }
        };
        if batch.is_empty() {
            return Ok(());
        }
        let attempt = self.draft(&batch)?;
        if self.forward(&batch, client)?.is_continue() {
            self.sample(&batch, attempt, client);
            return Ok(());
        }
        for job in batch.iter().rev() {
            if !self.pool.is_recurrent() {
                self.cache_prefix(job.index);
            }
            self.retire(job.index);
        }
        Ok(())
    }

    /// The running jobs that take part in the next pass, in order. Every answer gets its one token, and the prompts
    /// share the rest, the shortest first.
    fn schedule(&self) -> Vec<Scheduled> {
        let chunk = self.pool.runner.chunk_tokens();
        let streaming = self.running.iter().filter(|sequence| sequence.tokens.len() > sequence.prompt_tokens).count();
        let mut left = if streaming > 0 { chunk.min(chunk / SHARED_CHUNK_DIVISOR + streaming) } else { chunk };
        let mut order = Vec::from_iter(0..self.running.len());
        order.sort_by_key(|&index| self.running[index].pending());
        let mut batch = Vec::new();
        for index in order {
            let tokens = left.min(self.running[index].until_checkpoint());
            left -= tokens;
            if tokens > 0 {
                batch.push(Scheduled { index, tokens });
            }
        }
        batch.sort_unstable_by_key(|job| job.index);
        batch
    }

    /// Gives a job that runs alone its draft, if one would pay.
    fn draft(&mut self, batch: &[Scheduled]) -> Result<Option<Attempt>, DeviceError> {
        let ([sequence], [job]) = (&mut self.running[..], batch) else { return Ok(None) };
        if job.tokens < sequence.pending() {
            return Ok(None);
        }
        let Some(mut attempt) = self.speculator.plan(sequence) else { return Ok(None) };
        if !self.reserve(0, job.tokens + attempt.len) {
            return Ok(None);
        }
        self.speculator.draft(&mut self.running[0], &mut attempt)?;
        Ok(Some(attempt))
    }

    fn forward(&mut self, batch: &[Scheduled], client: &mut impl Client) -> Result<ControlFlow<()>, DeviceError> {
        for sequence in &mut self.running {
            sequence.tokens.extend(&sequence.drafts.tokens);
        }
        let ids: Vec<_> = batch.iter().map(|job| self.running[job.index].id).collect();
        let tables: Vec<_> = batch.iter().map(|job| self.running[job.index].blocks.page_ids()).collect();
        let mut inputs = Vec::new();
        for (job, pages) in batch.iter().zip(&tables) {
            let sequence = &self.running[job.index];
            let drafted = sequence.drafts.tokens.len();
            let rows = job.tokens + drafted;
            inputs.push(SequenceInput {
                tokens: &sequence.tokens[..sequence.blocks.len + rows],
                computed: sequence.blocks.len,
                images: &sequence.images,
                pages,
                state: sequence.blocks.state_id(),
                logit_rows: if rows == sequence.pending() { 1 + drafted } else { 0 },
                hidden_rows: if self.running.len() == 1 { self.speculator.hidden_rows(sequence, rows) } else { 0 },
            });
        }
        let ended = self.pool.runner.forward(&inputs, None, &mut self.outputs, &mut || client.should_continue(&ids));
        for sequence in &mut self.running {
            sequence.tokens.truncate(sequence.tokens.len() - sequence.drafts.tokens.len());
        }
        ended
    }

    fn sample(&mut self, batch: &[Scheduled], mut attempt: Option<Attempt>, client: &mut impl Client) {
        let mut outputs = std::mem::take(&mut self.outputs);
        let vocab_size = self.pool.runner.vocab_size();
        let mut logits = &mut outputs.logits[..];
        // Backwards, so that retiring a job moves none that is still to come.
        for &Scheduled { index, tokens } in batch.iter().rev() {
            let sequence = &mut self.running[index];
            let draft = std::mem::take(&mut sequence.drafts.tokens);
            let start = sequence.blocks.len;
            let rows = if tokens == sequence.pending() { 1 + draft.len() } else { 0 };
            let rows = logits.split_off_mut(logits.len() - rows * vocab_size..).expect("it asked for them");
            sequence.blocks.len += tokens;
            let mut worth_keeping = sequence.checkpoints.contains(&sequence.blocks.len);
            let end = sequence.answer(rows.chunks_exact_mut(vocab_size), &draft, |id, event| client.send(id, event));
            self.speculator.verify(sequence, start..start + tokens + draft.len(), &outputs.hidden, attempt.take());
            if let Some(end) = &end {
                worth_keeping = matches!(end, JobEvent::Finished(_));
                client.send(sequence.id, end.clone());
            }
            if worth_keeping {
                self.cache_prefix(index);
            }
            if end.is_some() {
                self.retire(index);
            }
        }
        self.outputs = outputs;
    }

    /// Gives a sequence the longest cached start of its tokens, but for the last, whose logits it needs. False if there
    /// is no memory to start it with.
    fn restore(&mut self, sequence: &mut Sequence) -> bool {
        let Match { blocks, shared } = self.cache.find(&sequence.cache_scope, &sequence.key(sequence.tokens.len() - 1));
        let Some(blocks) = self.writable(blocks).or_else(|| self.writable(BlockTable::default())) else { return false };
        sequence.blocks = blocks;
        sequence.checkpoints = self.checkpoints(sequence, shared);
        true
    }

    /// `shared` is how far the prompt agrees with a cached one.
    fn checkpoints(&self, sequence: &Sequence, shared: usize) -> Vec<usize> {
        if !self.pool.is_recurrent() {
            return vec![sequence.prompt_tokens];
        }
        if !self.cache.can_hold(self.pool.block_bytes(BlockKind::Snapshot)) {
            return Vec::new();
        }
        let last = sequence.prompt_tokens - 1;
        let mut checkpoints = Vec::from_iter((0..last).step_by(SNAPSHOT_INTERVAL_TOKENS));
        checkpoints.extend(sequence.turn_ends.first());
        checkpoints.push(sequence.turn_ends.last().map_or(last, |&end| end.min(last)));
        if shared >= sequence.blocks.len + WORTHWHILE_FORK_TOKENS {
            checkpoints.push(shared);
        }
        checkpoints
    }

    /// With copies of the blocks that the next pass writes to.
    fn writable(&mut self, mut blocks: BlockTable) -> Option<BlockTable> {
        if !blocks.len.is_multiple_of(PAGE_TOKENS) {
            let last = blocks.pages.last_mut()?;
            *last = self.allocate(BlockKind::Page, Some(last))?;
        }
        if self.pool.is_recurrent() {
            blocks.state = Some(self.allocate(BlockKind::State, blocks.state.as_deref())?);
        }
        Some(blocks)
    }

    /// Gives a running job pages for this many more tokens. False if there is no memory for them.
    fn reserve(&mut self, index: usize, tokens: usize) -> bool {
        let blocks = &self.running[index].blocks;
        for _ in blocks.pages.len()..(blocks.len + tokens).div_ceil(PAGE_TOKENS) {
            let Some(page) = self.allocate(BlockKind::Page, None) else { return false };
            self.running[index].blocks.pages.push(page);
        }
        true
    }

    /// Cached prefixes go first, then cached experts, but never for a snapshot.
    fn allocate(&mut self, kind: BlockKind, original: Option<&Block>) -> Option<Rc<Block>> {
        loop {
            if let Some(block) = self.pool.allocate(kind) {
                if let Some(original) = original {
                    self.pool.copy(original, &block);
                }
                return Some(block);
            }
            if !self.cache.evict() && (kind == BlockKind::Snapshot || !self.pool.runner.make_room()) {
                return None;
            }
        }
    }

    /// Offers what a running job has computed to the prefix cache.
    fn cache_prefix(&mut self, index: usize) {
        let mut blocks = self.running[index].blocks.clone();
        if let Some(state) = &blocks.state {
            if blocks.len == 0 || !self.cache.can_hold(blocks.iter().map(|block| block.bytes).sum()) {
                return;
            }
            let Some(snapshot) = self.allocate(BlockKind::Snapshot, Some(state)) else { return };
            blocks.state = Some(snapshot);
        }
        let sequence = &self.running[index];
        self.cache.insert(&sequence.cache_scope, &sequence.key(blocks.len), &blocks);
    }

    fn retire(&mut self, index: usize) -> Sequence {
        self.full = false;
        let mut sequence = self.running.remove(index);
        sequence.blocks = BlockTable::default();
        sequence.drafts = Drafts::default();
        self.speculator.rest();
        sequence
    }

    /// A job without memory waits for the running ones to end, and is then computed again. Alone, it fails.
    fn preempt(&mut self, sequence: Sequence, client: &mut impl Client) {
        self.full = !self.running.is_empty();
        if self.full {
            return self.queue.push_front(sequence);
        }
        let tokens = sequence.tokens.len();
        let advice = "shorten the conversation, use --kv int8, or free some memory";
        client.send(
            sequence.id,
            JobEvent::Failed(JobError::OutOfMemory(format!("no memory for a context of {tokens} tokens; {advice}"))),
        );
    }
}

//! Which tokens go into the next pass, and who is preempted when memory runs out.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::time::{Duration, Instant};

use strata_kernels::{BlockKind, DeviceError, PAGE_TOKENS};

use super::blocks::BlockPool;
use super::grammar::Constraint;
use super::prefix_cache::{Disk, PrefixCache, Restored};
use super::sequence::Sequence;
use super::speculation::{Attempt, Drafts, Speculator};
use crate::backend::{CacheBudget, Outputs, Runner, SequenceInput};
use crate::protocol::engine::{EngineConfig, EngineStats, Job, JobError, JobEvent, JobId};
use crate::store::prompts::Key;

/// While answers are streaming, a prompt advances by this fraction of a chunk between two of their tokens.
const SHARED_CHUNK_DIVISOR: usize = 8;
/// So many shared tokens are worth waiting for, and a recurrent model's snapshot.
const WORTHWHILE_TOKENS: usize = 64;
/// Restoring takes turns with passes, each turn as long as the last pass or this.
const MIN_RESTORE_TIME: Duration = Duration::from_millis(20);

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
    pub cache: PrefixCache,
    parallel: usize,
    queue: VecDeque<Sequence>,
    /// The oldest first.
    running: Vec<Sequence>,
    /// Memory ran out, so nothing new starts until a running job ends.
    full: bool,
    speculator: Speculator,
    outputs: Outputs,
    last_pass: Duration,
}

impl Scheduler {
    pub fn new(
        runner: Rc<dyn Runner>,
        config: &EngineConfig,
        budget: CacheBudget,
        fingerprint: Key,
        disk: Option<Disk>,
    ) -> Self {
        let pool = Rc::new(BlockPool { runner, used_bytes: 0.into() });
        Self {
            speculator: Speculator::new(pool.clone(), config),
            cache: PrefixCache::new(pool.clone(), budget, fingerprint, disk),
            pool,
            parallel: config.parallel,
            queue: VecDeque::new(),
            running: Vec::new(),
            full: false,
            outputs: Outputs::default(),
            last_pass: Duration::ZERO,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.queue.is_empty()
    }

    pub fn constrained_jobs(&self) -> usize {
        self.running.iter().chain(&self.queue).filter(|sequence| sequence.constraint.is_some()).count()
    }

    pub fn stats(&self) -> EngineStats {
        let tiers = self.cache.tiers();
        EngineStats {
            running: self.running.len(),
            queued: self.queue.len(),
            kv_bytes: (self.pool.used_bytes.get() + self.cache.host_bytes()) as u64,
            prefix_cache_bytes: tiers.ram.bytes + tiers.vram.map_or(0, |vram| vram.bytes),
            prefix_cache: tiers,
            drafted_tokens: self.speculator.drafted_tokens,
            accepted_tokens: self.speculator.accepted_tokens,
            gpu: self.pool.runner.gpu_stats(),
        }
    }

    pub fn submit(&mut self, id: JobId, mut job: Job, constraint: Option<Constraint>) {
        let replaces = job.replaces;
        let scope = std::mem::take(&mut job.cache_scope);
        let mut sequence = Sequence::new(id, job, constraint);
        self.cache.start_path(&mut sequence, &scope);
        match replaces {
            Some(old) => {
                if let Some(index) = self.running.iter().position(|sequence| sequence.id == old) {
                    self.retire(index);
                }
                self.cancel(old);
                self.queue.push_front(sequence);
            }
            None => self.queue.push_back(sequence),
        }
    }

    pub fn cancel(&mut self, job: JobId) {
        self.queue.retain(|sequence| sequence.id != job);
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == job) {
            self.suspend(index);
        }
    }

    /// Ends every job, and returns once the disk has all that they and the others have computed.
    pub fn stop(&mut self) {
        while !self.running.is_empty() {
            self.suspend(0);
        }
        self.cache.save_all();
    }

    /// Gives the free slots to waiting jobs. One whose start another is computing keeps its place until that is done.
    pub fn admit(&mut self) {
        let mut index = 0;
        while self.running.len() < self.parallel && !self.full && index < self.queue.len() {
            // The search is not repeated while it waits.
            if self.queue[index].is_waiting && self.awaits_prefix(index) {
                index += 1;
                continue;
            }
            let sequence = &mut self.queue[index];
            sequence.hit = self.cache.find(&sequence.path, sequence.tokens.len() - 1);
            self.queue[index].is_waiting = self.awaits_prefix(index);
            if self.queue[index].is_waiting {
                index += 1;
                continue;
            }
            let mut sequence = self.queue.remove(index).expect("it is in the queue");
            self.cache.claim(&mut sequence.path, sequence.hit);
            sequence.is_restoring = true;
            sequence.checkpoints = if self.cache.keeps_snapshots() { sequence.anchors() } else { Vec::new() };
            sequence.forks.clear();
            self.speculator.rest();
            self.running.push(sequence);
        }
    }

    /// Whether a running job is about to compute much of a queued one's prompt. If so, it will leave that in the cache.
    fn awaits_prefix(&mut self, index: usize) -> bool {
        let waiting = &self.queue[index];
        let is_recurrent = self.pool.is_recurrent();
        if is_recurrent && !self.cache.keeps_snapshots() {
            return false;
        }
        for leader in &mut self.running {
            let computed = leader.blocks.len.max(leader.hit.len);
            if computed >= leader.prompt_tokens {
                continue;
            }
            let shared = waiting.path.shared_with(&leader.path).min(waiting.tokens.len() - 1);
            let mut meeting = shared - shared % PAGE_TOKENS;
            if is_recurrent {
                let is_near = |len: &usize| *len <= shared && shared - *len < WORTHWHILE_TOKENS;
                meeting = leader.checkpoints.iter().copied().filter(is_near).max().unwrap_or(shared);
            }
            if computed < meeting && waiting.hit.len + WORTHWHILE_TOKENS <= meeting {
                if is_recurrent {
                    leader.add_fork(meeting);
                }
                return true;
            }
        }
        false
    }

    /// A turn of restoring, and then one forward pass over the running jobs.
    pub fn step(&mut self, client: &mut impl Client) -> Result<(), DeviceError> {
        self.restore(client);
        let batch = loop {
            let batch = self.schedule();
            if batch.iter().all(|job| self.reserve(job.index, job.tokens)) {
                break batch;
            }
            if !self.speculator.free_backup() {
                self.preempt(self.running.len() - 1, client);
            }
        };
        if batch.is_empty() {
            return Ok(());
        }
        let start = Instant::now();
        let attempt = self.draft(&batch)?;
        if self.forward(&batch, client)?.is_break() {
            for job in batch.iter().rev() {
                self.retire(job.index);
            }
            return Ok(());
        }
        self.last_pass = start.elapsed();
        let tokens = batch.iter().map(|job| job.tokens).sum();
        if tokens >= WORTHWHILE_TOKENS {
            self.cache.time_prefill(tokens, self.last_pass.as_secs_f64());
        }
        self.sample(&batch, attempt, client);
        self.cache.between_passes(self.last_pass);
        Ok(())
    }

    fn restore(&mut self, client: &mut impl Client) {
        let deadline = Instant::now() + self.last_pass.max(MIN_RESTORE_TIME);
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.is_restoring {
                match self.cache.restore(sequence, deadline) {
                    Restored::Done => self.start(index, client),
                    // To the watchdog, this is work too. A cancel is heard before the next step.
                    Restored::Unfinished => _ = client.should_continue(&[]),
                    Restored::NoMemory => {
                        self.preempt(self.running.len() - 1, client);
                        continue;
                    }
                }
            }
            index += 1;
        }
    }

    /// For a job that has the blocks of its hit.
    fn start(&mut self, index: usize, client: &mut impl Client) {
        let sequence = &mut self.running[index];
        sequence.is_restoring = false;
        let is_fork = sequence.hit.shared >= sequence.hit.len + WORTHWHILE_TOKENS && !sequence.path.continues_answer;
        if is_fork && self.cache.keeps_snapshots() {
            sequence.add_fork(sequence.hit.shared);
        }
        if !sequence.announced {
            sequence.announced = true;
            client.send(sequence.id, JobEvent::Started { cached_tokens: sequence.blocks.len });
        }
    }

    /// The running jobs that take part in the next pass, in order. Every answer gets its one token, and the prompts
    /// share the rest, the shortest first.
    fn schedule(&self) -> Vec<Scheduled> {
        let chunk = self.pool.runner.chunk_tokens();
        let streaming = self.running.iter().filter(|sequence| sequence.tokens.len() > sequence.prompt_tokens).count();
        let mut left = if streaming > 0 { chunk.min(chunk / SHARED_CHUNK_DIVISOR + streaming) } else { chunk };
        let mut order = Vec::from_iter((0..self.running.len()).filter(|&index| !self.running[index].is_restoring));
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
            let end = sequence.answer(rows.chunks_exact_mut(vocab_size), &draft, |id, event| client.send(id, event));
            self.speculator.verify(sequence, start..start + tokens + draft.len(), &outputs.hidden, attempt.take());
            match end {
                Some(end) => self.end(index, end, client),
                None => self.cache_prefix(index),
            }
        }
        self.outputs = outputs;
    }

    fn end(&mut self, index: usize, event: JobEvent, client: &mut impl Client) {
        if event == JobEvent::Failed(JobError::NotFinite) {
            self.cache.discard(&mut self.running[index]);
        }
        client.send(self.running[index].id, event);
        self.suspend(index);
    }

    /// Shares what a running job has computed so far.
    fn cache_prefix(&mut self, index: usize) {
        let sequence = &mut self.running[index];
        self.cache.insert_pages(sequence);
        let len = sequence.blocks.len;
        // A cancel breaks off the pass and spoils the state, so a long prompt leaves a snapshot after every chunk.
        let is_long =
            len < sequence.prompt_tokens && len >= sequence.path.last_snapshot() + self.pool.runner.chunk_tokens();
        if is_long || sequence.checkpoints.contains(&len) {
            self.cache.take_snapshot(sequence);
        }
    }

    /// Gives a running job pages for this many more tokens. False if there is no memory for them.
    fn reserve(&mut self, index: usize, tokens: usize) -> bool {
        let blocks = &self.running[index].blocks;
        for _ in blocks.pages.len()..(blocks.len + tokens).div_ceil(PAGE_TOKENS) {
            let Some(page) = self.cache.allocate(BlockKind::Page) else { return false };
            self.running[index].blocks.pages.push(page);
        }
        true
    }

    /// Frees a job's slot, and leaves its state in the cache too.
    fn suspend(&mut self, index: usize) -> Sequence {
        self.cache.take_snapshot(&mut self.running[index]);
        self.retire(index)
    }

    /// Frees a job's slot, and leaves its pages in the cache.
    fn retire(&mut self, index: usize) -> Sequence {
        self.full = false;
        self.speculator.rest();
        let mut sequence = self.running.remove(index);
        self.cache.release(&mut sequence);
        sequence.drafts = Drafts::default();
        sequence
    }

    /// A job without memory waits for a running one to end, with its pages in the cache. Alone, it fails.
    fn preempt(&mut self, index: usize, client: &mut impl Client) {
        let sequence = self.suspend(index);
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

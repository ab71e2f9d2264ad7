//! The jobs that wait and those that run, and who is preempted when memory runs out.

mod admission;
mod pass;

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::time::Duration;

pub use pass::even_share;

use super::blocks::BlockPool;
use super::grammar::Constraint;
use super::prefix_cache::{Disk, PrefixCache};
use super::sequence::Sequence;
use super::speculation::{Drafts, Speculator};
use crate::backend::{CacheBudget, Outputs, Runner};
use crate::protocol::engine::{EngineConfig, EngineStats, Job, JobError, JobEvent, JobId};
use crate::store::prompts::Key;

/// So many shared tokens are worth waiting for, and a recurrent model's snapshot.
const WORTHWHILE_TOKENS: usize = 64;

/// Where the scheduler's results go, and how it hears of cancellations during a pass.
pub trait Client {
    fn send(&mut self, job: JobId, event: JobEvent);
    /// Asked after each layer, with the jobs of the pass. Breaks it off if none of them is wanted any more.
    fn should_continue(&mut self, jobs: &[JobId]) -> ControlFlow<()>;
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
            experts: self.pool.runner.host_tiers(),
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

    /// Frees a job's slot, and leaves its state in the cache too.
    fn suspend(&mut self, index: usize) -> Sequence {
        self.cache.keep_saved_states(&mut self.running[index]);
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

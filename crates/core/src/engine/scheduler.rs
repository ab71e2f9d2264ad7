//! Which tokens go into the next pass, and who gives way when memory runs out.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::rc::Rc;

use strata_kernels::{BlockKind, DeviceError, PAGE_TOKENS};

use super::context::{Block, Context, Memory};
use super::prefix_cache::{Match, PrefixCache};
use super::sequence::Sequence;
use super::speculation::{Attempt, Speculator};
use crate::backend::{Outputs, Runner, Step};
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
    fn proceed(&mut self, jobs: &[JobId]) -> ControlFlow<()>;
}

pub struct Scheduler {
    memory: Rc<Memory>,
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
        let memory = Rc::new(Memory { runner, used_bytes: 0.into() });
        Self {
            speculator: Speculator::new(memory.clone(), config),
            memory,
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
            kv_bytes: self.memory.used_bytes.get() as u64,
            prefix_cache_bytes: self.cache.bytes() as u64,
            drafted_tokens: self.speculator.drafted_tokens,
            accepted_tokens: self.speculator.accepted_tokens,
            gpu: self.memory.runner.gpu_stats(),
        }
    }

    pub fn submit(&mut self, sequence: Sequence) {
        self.queue.push_back(sequence);
    }

    pub fn cancel(&mut self, job: JobId) {
        self.queue.retain(|sequence| sequence.id != job);
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == job) {
            self.remember(index);
            self.retire(index);
        }
    }

    /// Starts as many waiting jobs as there are slots and memory for.
    pub fn admit(&mut self, client: &mut impl Client) {
        while self.running.len() < self.parallel && !self.full {
            let Some(mut sequence) = self.queue.pop_front() else { return };
            self.speculator.rest();
            if self.restore(&mut sequence).is_none() {
                self.give_way(sequence, client);
                continue;
            }
            if !std::mem::replace(&mut sequence.announced, true) {
                client.send(sequence.id, JobEvent::Started { cached_tokens: sequence.context.len });
            }
            self.running.push(sequence);
        }
    }

    /// One forward pass over the running jobs.
    pub fn step(&mut self, client: &mut impl Client) -> Result<(), DeviceError> {
        let shares = loop {
            let shares = self.shares();
            if shares.iter().all(|&(index, tokens)| self.reserve(index, tokens).is_some()) {
                break shares;
            }
            if self.speculator.free_backup() {
                continue;
            }
            let newest = self.retire(self.running.len() - 1);
            self.give_way(newest, client);
        };
        if shares.is_empty() {
            return Ok(());
        }
        let attempt = self.draft(&shares)?;
        if self.forward(&shares, client)?.is_break() {
            for &(index, _) in shares.iter().rev() {
                if !self.memory.is_recurrent() {
                    self.remember(index);
                }
                self.retire(index);
            }
            return Ok(());
        }
        self.sample(&shares, attempt, client);
        Ok(())
    }

    /// Gives a job that runs alone its draft, if one would pay.
    fn draft(&mut self, shares: &[(usize, usize)]) -> Result<Option<Attempt>, DeviceError> {
        let ([sequence], &[(_, tokens)]) = (&mut self.running[..], shares) else { return Ok(None) };
        let attempt = (tokens == sequence.pending()).then(|| self.speculator.plan(sequence)).flatten();
        let Some(mut attempt) = attempt.filter(|attempt| self.reserve(0, tokens + attempt.len).is_some()) else {
            return Ok(None);
        };
        self.speculator.draft(&mut self.running[0], &mut attempt)?;
        Ok(Some(attempt))
    }

    /// The running jobs that take part in the next pass, in order, with their numbers of tokens. Every answer gets its
    /// one token, and the prompts share the rest, the shortest first.
    fn shares(&self) -> Vec<(usize, usize)> {
        let streaming = self.running.iter().filter(|sequence| sequence.tokens.len() > sequence.prompt_tokens).count();
        let chunk = self.memory.runner.chunk_tokens() / if streaming > 0 { SHARED_CHUNK_DIVISOR } else { 1 };
        let mut left = (chunk + streaming).min(self.memory.runner.chunk_tokens());
        let mut shares: Vec<_> = self.running.iter().map(Sequence::until_checkpoint).enumerate().collect();
        shares.sort_by_key(|&(index, _)| self.running[index].pending());
        shares.retain_mut(|(_, tokens)| {
            *tokens = left.min(*tokens);
            left -= *tokens;
            *tokens > 0
        });
        shares.sort_unstable();
        shares
    }

    fn forward(&mut self, shares: &[(usize, usize)], client: &mut impl Client) -> Result<ControlFlow<()>, DeviceError> {
        self.running.iter_mut().for_each(|sequence| sequence.tokens.extend(&sequence.drafts.tokens));
        let sequences = || {
            shares
                .iter()
                .map(|&(index, tokens)| (&self.running[index], tokens + self.running[index].drafts.tokens.len()))
        };
        let tables: Vec<_> = sequences().map(|(sequence, _)| sequence.context.table()).collect();
        let jobs: Vec<_> = sequences().map(|(sequence, _)| sequence.id).collect();
        let steps = sequences().zip(&tables).map(|((sequence, tokens), pages)| Step {
            tokens: &sequence.tokens[..sequence.context.len + tokens],
            computed: sequence.context.len,
            images: &sequence.images,
            pages,
            state: sequence.context.state.as_ref().map(|state| state.id),
            logit_rows: if tokens == sequence.pending() { 1 + sequence.drafts.tokens.len() } else { 0 },
            hidden_rows: if self.running.len() == 1 { self.speculator.hidden_rows(sequence, tokens) } else { 0 },
        });
        let ended = self
            .memory
            .runner
            .forward(&steps.collect::<Vec<_>>(), None, &mut self.outputs, &mut || client.proceed(&jobs));
        self.running
            .iter_mut()
            .for_each(|sequence| sequence.tokens.truncate(sequence.tokens.len() - sequence.drafts.tokens.len()));
        ended
    }

    fn sample(&mut self, shares: &[(usize, usize)], mut attempt: Option<Attempt>, client: &mut impl Client) {
        let (mut outputs, vocab_size) = (std::mem::take(&mut self.outputs), self.memory.runner.vocab_size());
        let mut logits = &mut outputs.logits[..];
        // Backwards, so that retiring a job moves none that is still to come.
        for &(index, tokens) in shares.iter().rev() {
            let sequence = &mut self.running[index];
            let (draft, start) = (std::mem::take(&mut sequence.drafts.tokens), sequence.context.len);
            let rows = if tokens == sequence.pending() { 1 + draft.len() } else { 0 };
            let rows = logits.split_off_mut(logits.len() - rows * vocab_size..).expect("it asked for them");
            sequence.context.len += tokens;
            let mut worth_keeping = sequence.checkpoints.contains(&sequence.context.len);
            let end = sequence.answer(rows.chunks_exact_mut(vocab_size), &draft, |id, event| client.send(id, event));
            self.speculator.settle(sequence, start..start + tokens + draft.len(), &outputs.hidden, attempt.take());
            if let Some(end) = &end {
                worth_keeping = matches!(end, JobEvent::Finished(_));
                client.send(sequence.id, end.clone());
            }
            if worth_keeping {
                self.remember(index);
            }
            if end.is_some() {
                self.retire(index);
            }
        }
        self.outputs = outputs;
    }

    /// Gives a sequence the longest cached start of its tokens, but for the last, whose logits it needs.
    fn restore(&mut self, sequence: &mut Sequence) -> Option<()> {
        let Match { mut context, shared } =
            self.cache.find(&sequence.cache_scope, &sequence.key(sequence.tokens.len() - 1));
        if self.make_writable(&mut context).is_none() {
            context = Context::default();
            self.make_writable(&mut context)?;
        }
        sequence.checkpoints = vec![sequence.prompt_tokens];
        if self.memory.is_recurrent() {
            let (turns, last) = (&sequence.turn_ends, sequence.prompt_tokens - 1);
            let fork = (shared >= context.len + WORTHWHILE_FORK_TOKENS).then_some(shared);
            let places = [turns.first().copied(), Some(turns.last().map_or(last, |&end| end.min(last))), fork];
            sequence.checkpoints =
                places.into_iter().flatten().chain((0..last).step_by(SNAPSHOT_INTERVAL_TOKENS)).collect();
            sequence.checkpoints.retain(|_| self.cache.can_hold(self.memory.runner.block_bytes(BlockKind::Snapshot)));
        }
        sequence.context = context;
        Some(())
    }

    fn make_writable(&mut self, context: &mut Context) -> Option<()> {
        if !context.len.is_multiple_of(PAGE_TOKENS) {
            let last = context.pages.last_mut()?;
            *last = self.allocate(BlockKind::Page, Some(last))?;
        }
        if self.memory.is_recurrent() {
            context.state = Some(self.allocate(BlockKind::State, context.state.as_deref())?);
        }
        Some(())
    }

    fn reserve(&mut self, index: usize, tokens: usize) -> Option<()> {
        let context = &self.running[index].context;
        for _ in context.pages.len()..(context.len + tokens).div_ceil(PAGE_TOKENS) {
            let page = self.allocate(BlockKind::Page, None)?;
            self.running[index].context.pages.push(page);
        }
        Some(())
    }

    /// Cached prefixes go first, then cached experts, but never for a snapshot.
    fn allocate(&mut self, kind: BlockKind, original: Option<&Block>) -> Option<Rc<Block>> {
        loop {
            if let Some(block) = self.memory.allocate(kind) {
                original.inspect(|original| self.memory.runner.copy(original.id, block.id));
                return Some(block);
            }
            if !self.cache.evict() && (kind == BlockKind::Snapshot || !self.memory.runner.make_room()) {
                return None;
            }
        }
    }

    /// Offers what a running job has computed to the prefix cache.
    fn remember(&mut self, index: usize) {
        let mut context = self.running[index].context.clone();
        if let Some(state) = context.state.take() {
            let worthwhile = context.len > 0
                && self.cache.can_hold(context.blocks().map(|page| page.bytes).sum::<usize>() + state.bytes);
            let Some(snapshot) = worthwhile.then(|| self.allocate(BlockKind::Snapshot, Some(&state))).flatten() else {
                return;
            };
            context.state = Some(snapshot);
        }
        let sequence = &self.running[index];
        self.cache.insert(&sequence.cache_scope, &sequence.key(context.len), &context);
    }

    fn retire(&mut self, index: usize) -> Sequence {
        self.full = false;
        let mut sequence = self.running.remove(index);
        (sequence.context, sequence.drafts) = Default::default();
        self.speculator.rest();
        sequence
    }

    /// A job without memory waits for the running ones to end, and is then computed again. Alone, it fails.
    fn give_way(&mut self, sequence: Sequence, client: &mut impl Client) {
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

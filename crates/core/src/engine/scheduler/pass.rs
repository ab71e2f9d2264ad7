//! Which tokens go into the next pass, and what becomes of its results.

use std::ops::ControlFlow;
use std::time::Instant;

use strata_kernels::{BlockKind, DeviceError, PAGE_TOKENS};

use super::{Client, Scheduler, WORTHWHILE_TOKENS};
use crate::backend::SequenceInput;
use crate::engine::speculation::Attempt;
use crate::protocol::engine::{JobError, JobEvent};

/// A running job's part in the next pass.
#[derive(Clone, Copy)]
struct Scheduled {
    /// Its place in [`Scheduler::running`].
    index: usize,
    /// Without its draft.
    tokens: usize,
}

/// The first of as few equal passes as take all the tokens. A short last pass would cost nearly as much as a full one.
pub fn even_share(tokens: usize, max_tokens: usize) -> usize {
    if max_tokens == 0 { 0 } else { tokens.div_ceil(tokens.div_ceil(max_tokens)) }
}

impl Scheduler {
    /// A turn of restoring, and then one forward pass over the running jobs.
    pub fn step(&mut self, client: &mut impl Client) -> Result<(), DeviceError> {
        self.restore(client);
        let batch = loop {
            let mut batch = self.schedule();
            if batch.iter().all(|job| self.reserve(job.index, job.tokens)) {
                for job in &mut batch {
                    self.reserve_saves(job);
                }
                break batch;
            }
            if !self.running.iter_mut().any(|sequence| sequence.drafts.free_memory()) {
                self.preempt(self.running.len() - 1, client);
            }
        };
        self.pool.runner.leave_ram(self.cache.ram_bytes());
        if batch.is_empty() {
            return Ok(());
        }
        let start = Instant::now();
        let attempt = self.draft(&batch)?;
        let hidden_rows = self.hidden_rows(&batch);
        if self.forward(&batch, &hidden_rows, client)?.is_break() {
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
        self.sample(&batch, &hidden_rows, client);
        if let Some(attempt) = attempt {
            self.speculator.learn(attempt);
        }
        self.cache.between_passes(self.last_pass);
        Ok(())
    }

    /// The running jobs that take part in the next pass, in order. Every answer gets its one token, and the prompts
    /// share the rest, the shortest first.
    fn schedule(&mut self) -> Vec<Scheduled> {
        let mut order = Vec::from_iter((0..self.running.len()).filter(|&index| !self.running[index].is_restoring));
        order.sort_by_key(|&index| self.running[index].pending());
        let pending: usize = order.iter().map(|&index| self.running[index].pending()).sum();
        let streaming = self.running.iter().filter(|sequence| sequence.tokens.len() > sequence.prompt_tokens).count();
        let mut left = pending;
        if pending > order.len() {
            let room = || self.pool.runner.pass_tokens(streaming > 0) + streaming;
            // Other conversations' idle pages should not cost a prompt further passes.
            if pending > room() {
                while self.cache.trim_vram() {}
            }
            left = room();
        }
        let mut batch = Vec::new();
        let mut spare_logit_rows = self.pool.runner.logit_rows().saturating_sub(order.len());
        for index in order {
            let sequence = &self.running[index];
            let mut tokens = even_share(sequence.pending(), left);
            if sequence.is_scoring() {
                let extra_rows = sequence.logit_rows(tokens).saturating_sub(1);
                tokens -= extra_rows.saturating_sub(spare_logit_rows);
                spare_logit_rows = spare_logit_rows.saturating_sub(extra_rows);
            }
            left -= tokens;
            if tokens > 0 {
                batch.push(Scheduled { index, tokens });
            }
        }
        batch.sort_unstable_by_key(|job| job.index);
        batch
    }

    /// Gives the jobs their drafts, if those would pay. Beside a prompt they would not.
    fn draft(&mut self, batch: &[Scheduled]) -> Result<Option<Attempt>, DeviceError> {
        if batch.len() < self.running.len() {
            return Ok(None);
        }
        let Some(mut attempt) = self.speculator.plan(&mut self.running) else { return Ok(None) };
        for (index, choice) in std::mem::take(&mut attempt.choices).into_iter().enumerate() {
            if let Some((source, len)) = choice
                && self.reserve(index, 1 + len)
            {
                attempt.draft(&mut self.running[index], source, len, &mut self.cache, &*self.pool.runner)?;
            }
        }
        Ok(Some(attempt))
    }

    /// For each job, how many of its last rows give their hidden states.
    fn hidden_rows(&self, batch: &[Scheduled]) -> Vec<usize> {
        let last = batch.last().expect("a pass has a job");
        let rows = batch.iter().map(|job| job.tokens + self.running[job.index].drafts.tokens.len()).collect();
        self.speculator.hidden_rows(rows, self.running[last.index].pending() - last.tokens)
    }

    fn forward(
        &mut self,
        batch: &[Scheduled],
        hidden_rows: &[usize],
        client: &mut impl Client,
    ) -> Result<ControlFlow<()>, DeviceError> {
        let logit_rows = Vec::from_iter(batch.iter().map(|job| self.running[job.index].logit_rows(job.tokens)));
        for sequence in &mut self.running {
            sequence.tokens.extend(&sequence.drafts.tokens);
        }
        let ids: Vec<_> = batch.iter().map(|job| self.running[job.index].id).collect();
        let tables: Vec<_> = batch.iter().map(|job| self.running[job.index].blocks.page_ids()).collect();
        let saves: Vec<_> = batch.iter().map(|job| self.running[job.index].save_ids()).collect();
        let mut inputs = Vec::new();
        for (place, job) in batch.iter().enumerate() {
            let sequence = &self.running[job.index];
            let drafted = sequence.drafts.tokens.len();
            let rows = job.tokens + drafted;
            inputs.push(SequenceInput {
                tokens: &sequence.tokens[..sequence.blocks.len + rows],
                computed: sequence.blocks.len,
                images: &sequence.images,
                pages: &tables[place],
                state: sequence.blocks.state_id(),
                saves: &saves[place],
                is_tentative: drafted > 0,
                logit_rows: logit_rows[place] + drafted,
                hidden_rows: hidden_rows[place],
                ..SequenceInput::default()
            });
        }
        let ended = self.pool.runner.forward(&inputs, None, &mut self.outputs, &mut || client.should_continue(&ids));
        for sequence in &mut self.running {
            sequence.tokens.truncate(sequence.tokens.len() - sequence.drafts.tokens.len());
        }
        ended
    }

    fn sample(&mut self, batch: &[Scheduled], hidden_rows: &[usize], client: &mut impl Client) {
        let mut outputs = std::mem::take(&mut self.outputs);
        let vocab_size = self.pool.runner.vocab_size();
        let mut logits = &mut outputs.logits[..];
        let mut hidden = &outputs.hidden[..];
        let hidden_width = self.pool.runner.mtp_width().unwrap_or(0);
        // Backwards, so that retiring a job moves none that is still to come.
        for (place, &Scheduled { index, tokens }) in batch.iter().enumerate().rev() {
            // A pass that went in chunks may have given fewer.
            let earlier = hidden.len().saturating_sub(hidden_rows[place] * hidden_width);
            let own_hidden = hidden.split_off(earlier..).expect("it is that long");
            let sequence = &mut self.running[index];
            let draft = std::mem::take(&mut sequence.drafts.tokens);
            let start = sequence.blocks.len;
            let known_tokens = sequence.tokens.len();
            let answer_rows = if tokens == sequence.pending() { 1 + draft.len() } else { 0 };
            let rows = sequence.logit_rows(tokens) + draft.len();
            let rows = logits.split_off_mut(logits.len() - rows * vocab_size..).expect("it asked for them");
            let (scored, rows) = rows.split_at_mut(rows.len() - answer_rows * vocab_size);
            sequence.blocks.len += tokens;
            if sequence.reports_progress && start < sequence.prompt_tokens {
                client.send(
                    sequence.id,
                    JobEvent::Read { prompt_tokens: sequence.blocks.len.min(sequence.prompt_tokens) },
                );
            }
            if !scored.is_empty() {
                match sequence.score(scored.chunks_exact(vocab_size)) {
                    Ok(scores) => client.send(sequence.id, scores),
                    Err(error) => {
                        self.end(index, JobEvent::Failed(error), client);
                        continue;
                    }
                }
            }
            let end = sequence.answer(rows.chunks_exact_mut(vocab_size), &draft, |id, event| client.send(id, event));
            if !draft.is_empty() {
                self.pool.runner.replay(place, sequence.blocks.len - start);
                let accepted = (sequence.tokens.len() - known_tokens).saturating_sub(1);
                client.send(sequence.id, JobEvent::Drafted { tokens: draft.len(), accepted });
            }
            self.speculator.verify(sequence, start + tokens + draft.len(), own_hidden);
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
        self.cache.keep_saved_states(sequence);
        let len = sequence.blocks.len;
        // A cancel breaks off the pass and spoils the state, so a long prompt leaves a snapshot after every full pass.
        let is_long = len < sequence.prompt_tokens
            && 2 * (len - sequence.path.last_snapshot()) > self.pool.runner.pass_tokens(false);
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

    /// A pass reads nearly all experts however short it is, so it runs across checkpoints and saves the state there. It
    /// only ends at one if there is no memory for that.
    fn reserve_saves(&mut self, job: &mut Scheduled) {
        let sequence = &mut self.running[job.index];
        let start = sequence.blocks.len;
        let mut len = sequence.checkpoint_after(start);
        while len < start + job.tokens {
            match self.cache.allocate(BlockKind::State) {
                Some(state) => sequence.saves.push((len, state)),
                None => job.tokens = len - start,
            }
            len = sequence.checkpoint_after(len);
        }
    }
}

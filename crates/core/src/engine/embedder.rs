//! The engine's work for a model that embeds or reranks: the texts of all jobs, packed into passes.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::error::Error;
use std::time::Duration;

use strata_kernels::{BlockId, BlockKind, DeviceError, PAGE_TOKENS};

use super::link::{Incoming, Link};
use super::scheduler::Client;
use crate::backend::{ModelRunner, Outputs, Runner, SequenceInput};
use crate::model::Pooling;
use crate::protocol::engine::{EngineStats, Finish, JobError, JobEvent, JobId, Text, ToEngine};

/// An encoder's buffers for this many tokens stay in the CPU's cache. A longer text goes alone.
const ENCODER_PASS_TOKENS: usize = 512;

pub struct Embedder<'a> {
    runner: &'a ModelRunner,
    pooling: Pooling,
    /// In one pass.
    max_texts: usize,
    /// They take turns, a text each, so that a query does not wait for a whole library.
    jobs: VecDeque<Pending>,
    outputs: Outputs,
}

struct Pending {
    id: JobId,
    texts: VecDeque<Text>,
    has_started: bool,
}

/// A text in a pass, with its blocks.
struct Placed {
    id: JobId,
    text: Text,
    ends_job: bool,
    pages: Vec<BlockId>,
    state: Option<BlockId>,
}

impl<'a> Embedder<'a> {
    pub fn new(runner: &'a ModelRunner, pooling: Pooling, max_texts: usize) -> Self {
        Self { runner, pooling, max_texts, jobs: VecDeque::new(), outputs: Outputs::default() }
    }

    pub fn serve(mut self, link: &mut Link) -> Result<Infallible, Box<dyn Error>> {
        // It keeps the first slab from going back to the system after every pass.
        let _kept = self.runner.blocks().allocate(BlockKind::Page);
        loop {
            let stats =
                EngineStats { running: self.jobs.len(), gpu: self.runner.gpu_stats(), ..EngineStats::default() };
            link.publish(stats, self.jobs.is_empty());
            while let Some(message) = link.receive(if self.jobs.is_empty() { Duration::MAX } else { Duration::ZERO }) {
                match message {
                    Incoming::Message(ToEngine::Embed(id, texts)) if texts.is_empty() => {
                        link.send(id, JobEvent::Finished(Finish::StopToken));
                    }
                    Incoming::Message(ToEngine::Embed(id, texts)) => {
                        self.jobs.push_back(Pending { id, texts: texts.into(), has_started: false });
                    }
                    Incoming::Message(ToEngine::Cancel(id)) => self.jobs.retain(|job| job.id != id),
                    Incoming::Message(ToEngine::ClearDiskCache) => {}
                    _ => return Err("this model generates no text".into()),
                }
            }
            let batch = self.schedule(link);
            if !batch.is_empty() {
                self.run(&batch, link)?;
            }
            for placed in batch {
                self.free(placed.pages.into_iter().chain(placed.state));
            }
        }
    }

    fn schedule(&mut self, client: &mut impl Client) -> Vec<Placed> {
        let is_encoder = self.runner.model.is_encoder();
        let mut room = if is_encoder { ENCODER_PASS_TOKENS } else { self.runner.pass_tokens(false) };
        let mut batch = Vec::new();
        while let Some(mut job) = self.jobs.pop_front() {
            let tokens = job.texts[0].tokens.len();
            let fits = batch.is_empty() || (tokens <= room && batch.len() < self.max_texts);
            let Some((pages, state)) = fits.then(|| self.allocate(tokens)).flatten() else {
                if batch.is_empty() {
                    let problem = format!("no memory for a text of {tokens} tokens; shorten it, or free some memory");
                    client.send(job.id, JobEvent::Failed(JobError::OutOfMemory(problem)));
                } else {
                    self.jobs.push_front(job);
                }
                break;
            };
            if !job.has_started {
                job.has_started = true;
                client.send(job.id, JobEvent::Started { cached_tokens: 0 });
            }
            room = room.saturating_sub(tokens);
            let text = job.texts.pop_front().expect("it has one");
            batch.push(Placed { id: job.id, text, ends_job: job.texts.is_empty(), pages, state });
            if !job.texts.is_empty() {
                self.jobs.push_back(job);
            }
        }
        batch
    }

    /// The pages for a text, and its state if the model has one.
    fn allocate(&self, tokens: usize) -> Option<(Vec<BlockId>, Option<BlockId>)> {
        let blocks = self.runner.blocks();
        let has_state = blocks.bytes(BlockKind::State) > 0;
        let mut kinds = vec![BlockKind::Page; tokens.div_ceil(PAGE_TOKENS)];
        kinds.extend(has_state.then_some(BlockKind::State));
        let mut taken = Vec::new();
        while let Some(&kind) = kinds.get(taken.len()) {
            match blocks.allocate(kind) {
                Some(block) => taken.push(block),
                None if self.runner.make_room() => {}
                None => {
                    self.free(taken);
                    return None;
                }
            }
        }
        let state = taken.pop_if(|_| has_state);
        Some((taken, state))
    }

    fn free(&self, blocks: impl IntoIterator<Item = BlockId>) {
        for block in blocks {
            self.runner.blocks().free(block);
        }
    }

    fn run(&mut self, batch: &[Placed], client: &mut impl Client) -> Result<(), DeviceError> {
        let mut inputs = Vec::new();
        for Placed { text, pages, state, .. } in batch {
            inputs.push(SequenceInput {
                tokens: &text.tokens,
                pages,
                state: *state,
                is_bidirectional: self.runner.model.is_encoder(),
                document_start: text.document_start,
                logit_rows: if self.pooling == Pooling::Last { 1 } else { text.tokens.len() },
                ..SequenceInput::default()
            });
        }
        let ids = Vec::from_iter(batch.iter().map(|placed| placed.id));
        if self.runner.forward(&inputs, None, &mut self.outputs, &mut || client.should_continue(&ids))?.is_break() {
            return Ok(());
        }
        let mut values = &self.outputs.logits[..];
        let width = values.len() / inputs.iter().map(|input| input.logit_rows).sum::<usize>();
        for (placed, input) in batch.iter().zip(&inputs) {
            let rows = values.split_off(..input.logit_rows * width).expect("it asked for them");
            let vector = if self.pooling == Pooling::Mean { mean(rows, width) } else { rows[..width].to_vec() };
            if vector.iter().any(|value| !value.is_finite()) {
                self.jobs.retain(|job| job.id != placed.id);
                client.send(placed.id, JobEvent::Failed(JobError::NotFinite));
                continue;
            }
            client.send(placed.id, JobEvent::Vector(vector));
            if placed.ends_job {
                client.send(placed.id, JobEvent::Finished(Finish::StopToken));
            }
        }
        Ok(())
    }
}

fn mean(rows: &[f32], width: usize) -> Vec<f32> {
    let share = width as f32 / rows.len() as f32;
    let mut mean = vec![0.0; width];
    for row in rows.chunks_exact(width) {
        for (sum, value) in mean.iter_mut().zip(row) {
            *sum += share * value;
        }
    }
    mean
}

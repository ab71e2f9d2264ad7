//! Speculative decoding: guesses at the next few tokens are checked in one pass.
//!
//! Every token is still drawn from the model's own logits, and a guess only stands if it is the token that was drawn.
//! So the answer is the same as without, and neither the sampler nor a grammar ever has to take anything back.

mod lookup;
mod mtp;
mod tuner;

use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use lookup::{Lookup, Match};
use mtp::{BACKLOG_TOKENS, Mtp};
use strata_kernels::{BlockKind, DeviceError};
use tuner::{Outcome, Source, Tuner};

use super::context::{Block, Memory};
use super::sequence::Sequence;
use crate::backend::{MOST_DRAFT_TOKENS, Step};
use crate::protocol::engine::{EngineConfig, Speculation, Token};

/// What a sequence keeps for its drafts.
#[derive(Default)]
pub struct Drafts {
    /// The guesses that follow the sequence's tokens in this pass.
    pub tokens: Vec<Token>,
    lookup: Lookup,
    found: Option<Match>,
    mtp: Mtp,
}

/// Serves a sequence that runs alone. Beside others, a pass already shares the reading of its weights.
pub struct Speculator {
    memory: Rc<Memory>,
    tuner: Tuner,
    lookup_tokens: usize,
    mtp_tokens: usize,
    /// The user has set the length of the MTP layer's drafts.
    mtp_is_fixed: bool,
    /// The recurrent state from before the pass.
    backup: Option<Rc<Block>>,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
}

/// A step of an answer.
pub struct Attempt {
    source: Option<Source>,
    pub len: usize,
    start: Instant,
    drafting_seconds: f64,
    known_tokens: usize,
    rows: usize,
}

impl Speculator {
    pub fn new(memory: Rc<Memory>, config: &EngineConfig) -> Self {
        let uses_lookup = matches!(config.speculation, Speculation::Auto | Speculation::Lookup);
        let mtp_tokens = config.mtp_tokens.unwrap_or(MOST_DRAFT_TOKENS).min(MOST_DRAFT_TOKENS);
        Self {
            tuner: Tuner::new(memory.is_recurrent()),
            lookup_tokens: if uses_lookup { MOST_DRAFT_TOKENS } else { 0 },
            mtp_tokens: memory.runner.mtp_width().map_or(0, |_| mtp_tokens),
            mtp_is_fixed: config.mtp_tokens.is_some(),
            memory,
            backup: None,
            drafted_tokens: 0,
            accepted_tokens: 0,
        }
    }

    /// Call between passes. False if it held no memory.
    pub fn free_backup(&mut self) -> bool {
        self.backup.take().is_some()
    }

    /// Call when no sequence runs alone.
    pub fn rest(&mut self) {
        self.backup = None;
        self.tuner.start_job();
    }

    /// How many of the last rows of a pass over `tokens` pending ones should give their hidden states.
    pub fn hidden_rows(&self, sequence: &Sequence, tokens: usize) -> usize {
        let near_the_end = (BACKLOG_TOKENS / 2).saturating_sub(sequence.pending() - tokens);
        if self.mtp_tokens > 0 { near_the_end.min(tokens) } else { 0 }
    }

    /// Chooses the length of a draft. `None` unless the sequence is in the middle of its answer.
    pub fn plan(&mut self, sequence: &mut Sequence) -> Option<Attempt> {
        let is_answering =
            sequence.context.len >= sequence.prompt_tokens && sequence.pending() <= 4 * MOST_DRAFT_TOKENS;
        (is_answering && self.lookup_tokens + self.mtp_tokens > 0).then_some(())?;
        let (start, room, rows) = (Instant::now(), sequence.tokens_left() - 1, sequence.pending());
        let (drafts, tokens) = (&mut sequence.drafts, &sequence.tokens);
        drafts.found = (self.lookup_tokens > 0).then(|| drafts.lookup.find(tokens)).flatten();
        let lookup = drafts.found.map(|found| (Source::Lookup(found.len), self.lookup_tokens.min(room)));
        let mtp = drafts.mtp.is_ready(tokens).then_some((Source::Mtp, self.mtp_tokens.min(room)));
        let fixed = mtp.filter(|&(_, len)| self.mtp_is_fixed && len > 0);
        let choice = self.tuner.choose(lookup.into_iter().chain(mtp.filter(|_| !self.mtp_is_fixed)), rows).or(fixed);
        // Accepted tokens that are pending again pile up until a pass has no wrong guess.
        let mut choice = choice.filter(|&(_, len)| rows <= 1 + 2 * len);
        if choice.is_some() && self.memory.is_recurrent() {
            self.backup = self.backup.take().or_else(|| self.memory.allocate(BlockKind::State));
            choice = choice.filter(|_| self.backup.is_some());
        }
        let (source, len) = choice.unzip();
        Some(Attempt { source, len: len.unwrap_or(0), start, drafting_seconds: 0.0, known_tokens: tokens.len(), rows })
    }

    /// The sequence's pages must have room for the draft.
    pub fn draft(&self, sequence: &mut Sequence, attempt: &mut Attempt) -> Result<(), DeviceError> {
        let (drafts, context, runner) = (&mut sequence.drafts, &sequence.context, &*self.memory.runner);
        drafts.tokens = match (attempt.source, drafts.found) {
            (Some(Source::Lookup(_)), Some(found)) => found.draft(&sequence.tokens, attempt.len),
            (Some(Source::Mtp), _) => {
                let (pages, state) = (&context.table(), context.state.as_ref().map(|state| state.id));
                let step = Step { tokens: &sequence.tokens, pages, state, ..Step::default() };
                drafts.mtp.draft(runner, step, &sequence.sampler, attempt.len)?
            }
            _ => return Ok(()),
        };
        attempt.drafting_seconds = attempt.start.elapsed().as_secs_f64();
        context.state.as_ref().zip(self.backup.as_ref()).inspect(|(state, backup)| runner.copy(state.id, backup.id));
        Ok(())
    }

    /// Call after the tokens were drawn from a pass over these positions, with the hidden states of its last ones.
    pub fn settle(&mut self, sequence: &mut Sequence, pass: Range<usize>, hidden: &[f32], attempt: Option<Attempt>) {
        if let Some(width) = self.memory.runner.mtp_width().filter(|_| !hidden.is_empty()) {
            let first = pass.end - hidden.len() / width;
            sequence.drafts.mtp.record(first, &hidden[..(sequence.context.len - first) * width], width);
        }
        // A state that has seen a wrong guess goes back to before the pass, so the accepted tokens are pending again.
        if sequence.context.len < pass.end && self.memory.is_recurrent() {
            std::mem::swap(&mut sequence.context.state, &mut self.backup);
            sequence.context.len = pass.start;
        }
        attempt.into_iter().for_each(|attempt| self.learn(sequence, attempt));
    }

    fn learn(&mut self, sequence: &Sequence, attempt: Attempt) {
        let (Attempt { source, len: drafted, drafting_seconds, known_tokens, .. }, tokens) =
            (&attempt, &sequence.tokens);
        let (drafted, accepted) = (*drafted, (tokens.len() - known_tokens).saturating_sub(1));
        if let Some(found) = sequence.drafts.found {
            for (index, token) in tokens[*known_tokens..].iter().enumerate() {
                let was_right = *token == tokens[found.next + index];
                self.tuner.score_lookup(found.len + index, was_right);
                if !was_right {
                    break;
                }
            }
        }
        let (rows, seconds) = (attempt.rows + drafted, attempt.start.elapsed().as_secs_f64());
        self.tuner.learn(&Outcome {
            rows,
            source: *source,
            drafted,
            accepted,
            drafting_seconds: *drafting_seconds,
            seconds,
        });
        self.drafted_tokens += drafted as u64;
        self.accepted_tokens += accepted as u64;
    }
}

#[cfg(test)]
mod tests;

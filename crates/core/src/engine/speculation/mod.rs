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

use super::blocks::{Block, BlockPool};
use super::sequence::Sequence;
use crate::backend::{MAX_DRAFT_TOKENS, SequenceInput};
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
    pool: Rc<BlockPool>,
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
    pub fn new(pool: Rc<BlockPool>, config: &EngineConfig) -> Self {
        let uses_lookup = matches!(config.speculation, Speculation::Auto | Speculation::Lookup);
        let mtp_tokens = config.mtp_tokens.unwrap_or(MAX_DRAFT_TOKENS).min(MAX_DRAFT_TOKENS);
        Self {
            tuner: Tuner::new(pool.is_recurrent()),
            lookup_tokens: if uses_lookup { MAX_DRAFT_TOKENS } else { 0 },
            mtp_tokens: if pool.runner.mtp_width().is_some() { mtp_tokens } else { 0 },
            mtp_is_fixed: config.mtp_tokens.is_some(),
            pool,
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
        let rows = sequence.pending();
        let is_answering = sequence.blocks.len >= sequence.prompt_tokens && rows <= 4 * MAX_DRAFT_TOKENS;
        if !is_answering || self.lookup_tokens + self.mtp_tokens == 0 {
            return None;
        }
        let start = Instant::now();
        let known_tokens = sequence.tokens.len();
        let mut attempt = Attempt { source: None, len: 0, start, drafting_seconds: 0.0, known_tokens, rows };
        // Accepted tokens that are pending again pile up until a pass has no wrong guess.
        if let Some((source, len)) = self.choose(sequence)
            && rows <= 1 + 2 * len
            && self.take_backup()
        {
            attempt.source = Some(source);
            attempt.len = len;
        }
        Some(attempt)
    }

    /// The source of the next draft, and its length.
    fn choose(&self, sequence: &mut Sequence) -> Option<(Source, usize)> {
        let room = sequence.room_for_draft();
        let rows = sequence.pending();
        let drafts = &mut sequence.drafts;
        let mut offers = Vec::new();
        if self.lookup_tokens > 0 {
            drafts.found = drafts.lookup.find(&sequence.tokens);
        }
        if let Some(found) = drafts.found {
            offers.push((Source::Lookup(found.len), self.lookup_tokens.min(room)));
        }
        let mut fixed = None;
        let mtp_tokens = self.mtp_tokens.min(room);
        if mtp_tokens > 0 && drafts.mtp.is_ready(&sequence.tokens) {
            if self.mtp_is_fixed {
                fixed = Some((Source::Mtp, mtp_tokens));
            } else {
                offers.push((Source::Mtp, mtp_tokens));
            }
        }
        self.tuner.choose(offers.into_iter(), rows).or(fixed)
    }

    /// False if the model is recurrent, and there is no memory for a second state.
    fn take_backup(&mut self) -> bool {
        if !self.pool.is_recurrent() {
            return true;
        }
        if self.backup.is_none() {
            self.backup = self.pool.allocate(BlockKind::State);
        }
        self.backup.is_some()
    }

    /// The sequence's pages must have room for the draft.
    pub fn draft(&self, sequence: &mut Sequence, attempt: &mut Attempt) -> Result<(), DeviceError> {
        let drafts = &mut sequence.drafts;
        let blocks = &sequence.blocks;
        drafts.tokens = match (attempt.source, drafts.found) {
            (Some(Source::Lookup(_)), Some(found)) => found.draft(&sequence.tokens, attempt.len),
            (Some(Source::Mtp), _) => {
                let pages = &blocks.page_ids();
                let state = blocks.state_id();
                let input = SequenceInput { tokens: &sequence.tokens, pages, state, ..SequenceInput::default() };
                drafts.mtp.draft(&*self.pool.runner, input, &sequence.sampler, attempt.len)?
            }
            _ => return Ok(()),
        };
        attempt.drafting_seconds = attempt.start.elapsed().as_secs_f64();
        if let (Some(state), Some(backup)) = (&blocks.state, &self.backup) {
            self.pool.copy(state, backup);
        }
        Ok(())
    }

    /// Call after the tokens were drawn from a pass over these positions, with the hidden states of its last ones.
    pub fn verify(&mut self, sequence: &mut Sequence, pass: Range<usize>, hidden: &[f32], attempt: Option<Attempt>) {
        if let Some(width) = self.pool.runner.mtp_width()
            && !hidden.is_empty()
        {
            let first = pass.end - hidden.len() / width;
            sequence.drafts.mtp.record(first, &hidden[..(sequence.blocks.len - first) * width], width);
        }
        // A state that has seen a wrong guess goes back to before the pass, so the accepted tokens are pending again.
        if sequence.blocks.len < pass.end && self.pool.is_recurrent() {
            std::mem::swap(&mut sequence.blocks.state, &mut self.backup);
            sequence.blocks.len = pass.start;
        }
        if let Some(attempt) = attempt {
            self.learn(sequence, attempt);
        }
    }

    fn learn(&mut self, sequence: &Sequence, attempt: Attempt) {
        let Attempt { source, len: drafted, drafting_seconds, known_tokens, .. } = attempt;
        let tokens = &sequence.tokens;
        let accepted = (tokens.len() - known_tokens).saturating_sub(1);
        if let Some(found) = sequence.drafts.found {
            for (index, token) in tokens[known_tokens..].iter().enumerate() {
                let was_right = *token == tokens[found.next + index];
                self.tuner.score_lookup(found.len + index, was_right);
                if !was_right {
                    break;
                }
            }
        }
        let rows = attempt.rows + drafted;
        let seconds = attempt.start.elapsed().as_secs_f64();
        self.tuner.learn(&Outcome { rows, source, drafted, accepted, drafting_seconds, seconds });
        self.drafted_tokens += drafted as u64;
        self.accepted_tokens += accepted as u64;
    }
}

#[cfg(test)]
mod tests;

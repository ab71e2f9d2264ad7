//! Speculative decoding: guesses at the next few tokens are checked in one pass.
//!
//! Every token is still drawn from the model's own logits, and a guess only stands if it is the token that was drawn.
//! So the answer is the same as without, and neither the sampler nor a grammar ever has to take anything back.

mod lookup;
mod mtp;
mod tuner;

use std::rc::Rc;
use std::time::Instant;

use lookup::{Lookup, Match};
use mtp::{FIRST_TOKENS, Mtp};
use strata_kernels::DeviceError;
use tuner::{Outcome, Source, Tuner};

use super::blocks::BlockPool;
use super::prefix_cache::PrefixCache;
use super::sequence::Sequence;
use crate::backend::MAX_DRAFT_TOKENS;
use crate::protocol::engine::{EngineConfig, Speculation, Token};

/// What a sequence keeps for its drafts.
#[derive(Default)]
pub struct Drafts {
    /// The guesses that follow the sequence's tokens in this pass.
    pub tokens: Vec<Token>,
    lookup: Lookup,
    found: Option<Match>,
}

/// Serves a sequence that runs alone. Beside others, a pass already shares the reading of its weights.
pub struct Speculator {
    pool: Rc<BlockPool>,
    tuner: Tuner,
    lookup_tokens: usize,
    mtp_tokens: usize,
    /// The user has set the length of the MTP layer's drafts.
    mtp_is_fixed: bool,
    mtp: Mtp,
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
}

impl Speculator {
    pub fn new(pool: Rc<BlockPool>, config: &EngineConfig) -> Self {
        let uses_lookup = matches!(config.speculation, Speculation::Auto | Speculation::Lookup);
        let mtp_tokens = config.mtp_tokens.unwrap_or(MAX_DRAFT_TOKENS).min(MAX_DRAFT_TOKENS);
        Self {
            tuner: Tuner::new(),
            lookup_tokens: if uses_lookup { MAX_DRAFT_TOKENS } else { 0 },
            mtp_tokens: if pool.runner.mtp_width().is_some() { mtp_tokens } else { 0 },
            mtp_is_fixed: config.mtp_tokens.is_some(),
            pool,
            mtp: Mtp::default(),
            drafted_tokens: 0,
            accepted_tokens: 0,
        }
    }

    /// Call between passes. False if it held no memory.
    pub fn free_memory(&mut self) -> bool {
        std::mem::take(&mut self.mtp).has_pages()
    }

    /// Call when no sequence runs alone.
    pub fn rest(&mut self) {
        self.mtp = Mtp::default();
        self.tuner.start_job();
    }

    /// How many of the last rows of a pass over `tokens` pending ones should give their hidden states.
    pub fn hidden_rows(&self, sequence: &Sequence, tokens: usize) -> usize {
        let near_the_end = FIRST_TOKENS.saturating_sub(sequence.pending() - tokens);
        if self.mtp_tokens > 0 { near_the_end.min(tokens) } else { 0 }
    }

    /// Chooses the length of a draft. `None` unless the sequence is in the middle of its answer.
    pub fn plan(&mut self, sequence: &mut Sequence) -> Option<Attempt> {
        let is_answering = sequence.blocks.len >= sequence.prompt_tokens && sequence.pending() == 1;
        if !is_answering || self.lookup_tokens + self.mtp_tokens == 0 {
            return None;
        }
        let start = Instant::now();
        let (source, len) = self.choose(sequence).unzip();
        Some(Attempt {
            source,
            len: len.unwrap_or(0),
            start,
            drafting_seconds: 0.0,
            known_tokens: sequence.tokens.len(),
        })
    }

    /// The source of the next draft, and its length.
    fn choose(&self, sequence: &mut Sequence) -> Option<(Source, usize)> {
        let room = sequence.room_for_draft();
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
        if mtp_tokens > 0 && self.mtp.is_ready(&sequence.tokens) {
            if self.mtp_is_fixed {
                fixed = Some((Source::Mtp, mtp_tokens));
            } else {
                offers.push((Source::Mtp, mtp_tokens));
            }
        }
        self.tuner.choose(offers.into_iter()).or(fixed)
    }

    /// The sequence's pages must have room for the draft.
    pub fn draft(
        &mut self,
        sequence: &mut Sequence,
        attempt: &mut Attempt,
        cache: &mut PrefixCache,
    ) -> Result<(), DeviceError> {
        sequence.drafts.tokens = match (attempt.source, sequence.drafts.found) {
            (Some(Source::Lookup(_)), Some(found)) => found.draft(&sequence.tokens, attempt.len),
            (Some(Source::Mtp), _) if self.mtp.reserve(attempt.len, cache) => {
                self.mtp.draft(&*self.pool.runner, sequence, attempt.len)?
            }
            _ => {
                attempt.source = None;
                attempt.len = 0;
                return Ok(());
            }
        };
        attempt.drafting_seconds = attempt.start.elapsed().as_secs_f64();
        Ok(())
    }

    /// Call after the tokens were drawn from a pass that ended at this length, with the hidden states of its last rows.
    pub fn verify(&mut self, sequence: &Sequence, pass_end: usize, hidden: &[f32], attempt: Option<Attempt>) {
        if let Some(width) = self.pool.runner.mtp_width()
            && !hidden.is_empty()
        {
            let first = pass_end - hidden.len() / width;
            self.mtp.record(first, &hidden[..(sequence.blocks.len - first) * width], width);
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
        let seconds = attempt.start.elapsed().as_secs_f64();
        self.tuner.learn(&Outcome { source, drafted, accepted, drafting_seconds, seconds });
        self.drafted_tokens += drafted as u64;
        self.accepted_tokens += accepted as u64;
    }
}

#[cfg(test)]
mod tests;

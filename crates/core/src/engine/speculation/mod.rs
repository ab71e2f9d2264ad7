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
use tuner::{Draft, Outcome, Source, Tuner};

use super::blocks::BlockPool;
use super::prefix_cache::PrefixCache;
use super::sequence::Sequence;
use crate::backend::{MAX_DRAFT_TOKENS, Runner};
use crate::protocol::engine::{EngineConfig, Speculation, Token};

/// What a sequence keeps for its drafts.
#[derive(Default)]
pub struct Drafts {
    /// The guesses that follow the sequence's tokens in this pass.
    pub tokens: Vec<Token>,
    lookup: Lookup,
    found: Option<Match>,
    mtp: Mtp,
    /// While a step is tried: the sequence's length before it, and its draft.
    known_tokens: Option<usize>,
    draft: Option<Draft>,
}

impl Drafts {
    /// Call between passes. False if it held no memory.
    pub fn free_memory(&mut self) -> bool {
        std::mem::take(&mut self.mtp).has_pages()
    }
}

/// Serves passes in which every sequence is in the middle of its answer. Their drafts share the rows that one could have.
pub struct Speculator {
    pool: Rc<BlockPool>,
    tuner: Tuner,
    lookup_tokens: usize,
    mtp_tokens: usize,
    /// The user has set the length of the MTP layer's drafts.
    mtp_is_fixed: bool,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
}

/// A step of all the answers.
pub struct Attempt {
    /// For each sequence.
    pub choices: Vec<Option<Draft>>,
    start: Instant,
    mtp_tokens: usize,
    mtp_seconds: f64,
    /// The speculator's counts before it.
    drafted_tokens: u64,
    accepted_tokens: u64,
}

impl Attempt {
    /// The sequence's pages must have room for the draft.
    pub fn draft(
        &mut self,
        sequence: &mut Sequence,
        source: Source,
        len: usize,
        cache: &mut PrefixCache,
        runner: &dyn Runner,
    ) -> Result<(), DeviceError> {
        if let (Source::Lookup(_), Some(found)) = (source, sequence.drafts.found) {
            sequence.drafts.tokens = found.draft(&sequence.tokens, len);
        } else if sequence.drafts.mtp.reserve(len, cache) {
            let start = Instant::now();
            let mut mtp = std::mem::take(&mut sequence.drafts.mtp);
            sequence.drafts.tokens = mtp.draft(runner, sequence, len)?;
            sequence.drafts.mtp = mtp;
            self.mtp_tokens += len;
            self.mtp_seconds += start.elapsed().as_secs_f64();
        } else {
            return Ok(());
        }
        sequence.drafts.draft = Some((source, len));
        Ok(())
    }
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
            drafted_tokens: 0,
            accepted_tokens: 0,
        }
    }

    /// Call when a sequence comes or goes.
    pub fn rest(&mut self) {
        self.tuner.forget_timing();
    }

    /// Given each sequence's rows in a pass, how many of them should give their hidden states. Those of a long pass can
    /// only be the last sequence's, which has `later_tokens` more to go.
    pub fn hidden_rows(&self, mut rows: Vec<usize>, later_tokens: usize) -> Vec<usize> {
        if self.mtp_tokens == 0 {
            rows.fill(0);
        } else if rows.iter().sum::<usize>() > FIRST_TOKENS
            && let [others @ .., last] = &mut rows[..]
        {
            others.fill(0);
            *last = FIRST_TOKENS.saturating_sub(later_tokens).min(*last);
        }
        rows
    }

    /// Chooses the drafts. `None` unless every sequence is in the middle of its answer, and they leave rows to spare.
    pub fn plan(&mut self, sequences: &mut [Sequence]) -> Option<Attempt> {
        let is_answering =
            |sequence: &Sequence| sequence.blocks.len >= sequence.prompt_tokens && sequence.pending() == 1;
        let mut rows = (1 + MAX_DRAFT_TOKENS).saturating_sub(sequences.len());
        if rows == 0 || self.lookup_tokens + self.mtp_tokens == 0 || !sequences.iter().all(is_answering) {
            return None;
        }
        let start = Instant::now();
        let mut offers = Vec::new();
        let mut fixed = Vec::new();
        for sequence in &mut *sequences {
            sequence.drafts.known_tokens = Some(sequence.tokens.len());
            let mtp = self.mtp_offer(sequence);
            offers.push(Vec::from_iter(
                self.lookup_offer(sequence).into_iter().chain(mtp.filter(|_| !self.mtp_is_fixed)),
            ));
            fixed.push(mtp.filter(|_| self.mtp_is_fixed));
        }
        let mut choices = self.tuner.choose(&offers, rows);
        rows -= choices.iter().flatten().map(|(_, len)| len).sum::<usize>();
        for (choice, fixed) in choices.iter_mut().zip(fixed) {
            if let (None, Some((source, len)), 1..) = (&choice, fixed, rows) {
                *choice = Some((source, len.min(rows)));
                rows -= len.min(rows);
            }
        }
        let Self { drafted_tokens, accepted_tokens, .. } = *self;
        Some(Attempt { choices, start, mtp_tokens: 0, mtp_seconds: 0.0, drafted_tokens, accepted_tokens })
    }

    fn lookup_offer(&self, sequence: &mut Sequence) -> Option<Draft> {
        if self.lookup_tokens > 0 {
            sequence.drafts.found = sequence.drafts.lookup.find(&sequence.tokens);
        }
        Some((Source::Lookup(sequence.drafts.found?.len), self.lookup_tokens.min(sequence.room_for_draft())))
    }

    fn mtp_offer(&self, sequence: &Sequence) -> Option<Draft> {
        let len = self.mtp_tokens.min(sequence.room_for_draft());
        (len > 0 && sequence.drafts.mtp.is_ready(&sequence.tokens)).then_some((Source::Mtp, len))
    }

    /// Call after the tokens were drawn from a pass that ended at this length, with the hidden states of its last rows.
    pub fn verify(&mut self, sequence: &mut Sequence, pass_end: usize, hidden: &[f32]) {
        let drafts = &mut sequence.drafts;
        if let Some(width) = self.pool.runner.mtp_width()
            && !hidden.is_empty()
        {
            let first = pass_end - hidden.len() / width;
            drafts.mtp.record(first, &hidden[..(sequence.blocks.len - first) * width], width);
        }
        let Some(known_tokens) = drafts.known_tokens.take() else { return };
        let tokens = &sequence.tokens;
        if let Some(found) = drafts.found {
            for (index, token) in tokens[known_tokens..].iter().enumerate() {
                let was_right = *token == tokens[found.next + index];
                self.tuner.score_lookup(found.len + index, was_right);
                if !was_right {
                    break;
                }
            }
        }
        let Some((source, drafted)) = drafts.draft.take() else { return };
        let accepted = (tokens.len() - known_tokens).saturating_sub(1);
        if source == Source::Mtp {
            self.tuner.score_mtp(drafted, accepted);
        }
        self.drafted_tokens += drafted as u64;
        self.accepted_tokens += accepted as u64;
    }

    /// Call once every sequence has been verified.
    pub fn learn(&mut self, attempt: Attempt) {
        self.tuner.learn(&Outcome {
            drafted: (self.drafted_tokens - attempt.drafted_tokens) as usize,
            accepted: (self.accepted_tokens - attempt.accepted_tokens) as usize,
            mtp_tokens: attempt.mtp_tokens,
            mtp_seconds: attempt.mtp_seconds,
            seconds: attempt.start.elapsed().as_secs_f64(),
        });
    }
}

#[cfg(test)]
mod tests;

//! Drafts from the model's MTP layer.
//!
//! The layer only sees the sequence from shortly before the end of its prompt, so it adds nothing to a long prefill and
//! needs nothing from the prefix cache. Its keys and values have a place of their own in the sequence's pages.

use std::ops::ControlFlow;

use strata_kernels::{DeviceError, INDEX_BLOCK, PAGE_TOKENS};

use crate::backend::{Outputs, Runner, SequenceInput};
use crate::engine::sampler::Sampler;
use crate::protocol::engine::Token;

/// The most hidden states that wait for the layer.
pub const BACKLOG_TOKENS: usize = strata_kernels::gpu::SHARED_ROWS;

#[derive(Default)]
pub struct Mtp {
    /// The position in the sequence of the layer's first.
    start: usize,
    /// The layer has seen this many positions, and `hidden` has the model's states for those that follow.
    seen: usize,
    hidden: Vec<f32>,
    end: usize,
    outputs: Outputs,
}

impl Mtp {
    /// Takes the model's states for the positions from `first` on.
    pub fn record(&mut self, first: usize, hidden: &[f32], width: usize) {
        if first > self.end {
            self.hidden.clear();
            self.start = first;
            self.seen = 0;
            self.end = first;
        }
        self.hidden.extend(hidden.iter().skip((self.end - first) * width));
        self.end = self.end.max(first + hidden.len() / width);
        if self.hidden.len() > BACKLOG_TOKENS * width {
            self.hidden.drain(..self.hidden.len() - BACKLOG_TOKENS / 2 * width);
            self.start = self.end - BACKLOG_TOKENS / 2;
            self.seen = 0;
        }
    }

    /// Whether it has the state of every token but the newest.
    pub fn is_ready(&self, tokens: &[Token]) -> bool {
        self.end + 1 == tokens.len() && self.start + self.seen < self.end
    }

    /// The pages must have room for the draft.
    pub fn draft(
        &mut self,
        runner: &dyn Runner,
        sequence: SequenceInput,
        sampler: &Sampler,
        len: usize,
    ) -> Result<Vec<Token>, DeviceError> {
        // Each position is given the token after its own.
        let mut tokens = sequence.tokens[self.start + 1..].to_vec();
        let pages = &sequence.pages[self.start / PAGE_TOKENS..];
        let known = tokens.len();
        let width = self.hidden.len() / (self.end - self.start - self.seen);
        let mut computed = self.seen;
        let mut hidden = self.hidden.clone();
        for _ in 0..len {
            let input = SequenceInput { tokens: &tokens, computed, pages, logit_rows: 1, hidden_rows: 1, ..sequence };
            _ = runner.forward(&[input], Some(&hidden), &mut self.outputs, &mut || ControlFlow::Continue(()))?;
            hidden.clone_from(&self.outputs.hidden);
            computed = tokens.len();
            tokens.push(sampler.guess(&mut self.outputs.logits));
        }
        // A sparse layer's unfinished block is computed again, because the draft has disturbed its running mean.
        let seen = known - known % INDEX_BLOCK;
        self.hidden.drain(..(seen - self.seen) * width);
        self.seen = seen;
        Ok(tokens.split_off(known))
    }
}

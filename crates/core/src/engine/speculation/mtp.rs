//! Drafts from the model's MTP layer.
//!
//! The layer only sees the sequence from shortly before the end of its prompt, so it adds nothing to a long prefill and
//! needs nothing from the prefix cache. Its keys and values have pages of their own, for a window of tokens.

use std::ops::ControlFlow;
use std::rc::Rc;

use strata_kernels::{BlockKind, DeviceError, INDEX_BLOCK, PAGE_TOKENS};

use crate::backend::{MTP_WINDOW_TOKENS, Outputs, Runner, SequenceInput};
use crate::engine::blocks::Block;
use crate::engine::prefix_cache::PrefixCache;
use crate::engine::sequence::Sequence;
use crate::protocol::engine::Token;

/// The most hidden states that wait for the layer, and how many it starts with.
const BACKLOG_TOKENS: usize = strata_kernels::gpu::SHARED_ROWS;
pub const FIRST_TOKENS: usize = BACKLOG_TOKENS - 32;

#[derive(Default)]
pub struct Mtp {
    /// The position in the sequence of the layer's first.
    start: usize,
    /// The layer has seen this many positions, and `hidden` has the model's states for those that follow.
    seen: usize,
    hidden: Vec<f32>,
    end: usize,
    pages: Vec<Rc<Block>>,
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
            self.hidden.drain(..self.hidden.len() - FIRST_TOKENS * width);
            self.start = self.end - FIRST_TOKENS;
            self.seen = 0;
        }
    }

    /// Whether it has the state of every token but the newest.
    pub fn is_ready(&self, tokens: &[Token]) -> bool {
        self.end + 1 == tokens.len() && self.start + self.seen < self.end
    }

    pub fn has_pages(&self) -> bool {
        !self.pages.is_empty()
    }

    /// Call before a draft of this length. False if there is no memory for it.
    pub fn reserve(&mut self, len: usize, cache: &mut PrefixCache) -> bool {
        if self.end - self.start + len > MTP_WINDOW_TOKENS {
            self.start += std::mem::take(&mut self.seen);
        }
        while self.pages.len() * PAGE_TOKENS < self.end - self.start + len {
            let Some(page) = cache.allocate(BlockKind::MtpPage) else { return false };
            self.pages.push(page);
        }
        true
    }

    pub fn draft(&mut self, runner: &dyn Runner, sequence: &Sequence, len: usize) -> Result<Vec<Token>, DeviceError> {
        // Each position is given the token after its own.
        let mut tokens = sequence.tokens[self.start + 1..].to_vec();
        let pages = &Vec::from_iter(self.pages.iter().map(|page| page.id));
        let state = sequence.blocks.state_id();
        let known = tokens.len();
        let width = self.hidden.len() / (self.end - self.start - self.seen);
        let mut computed = self.seen;
        let mut hidden = self.hidden.clone();
        for _ in 0..len {
            let input = SequenceInput {
                tokens: &tokens,
                computed,
                pages,
                state,
                logit_rows: 1,
                hidden_rows: 1,
                ..Default::default()
            };
            _ = runner.forward(&[input], Some(&hidden), &mut self.outputs, &mut || ControlFlow::Continue(()))?;
            hidden.clone_from(&self.outputs.hidden);
            computed = tokens.len();
            tokens.push(sequence.sampler.guess(&mut self.outputs.logits));
        }
        // A sparse layer's unfinished block is computed again, because the draft has disturbed its running mean.
        let seen = known - known % INDEX_BLOCK;
        self.hidden.drain(..(seen - self.seen) * width);
        self.seen = seen;
        Ok(tokens.split_off(known))
    }
}

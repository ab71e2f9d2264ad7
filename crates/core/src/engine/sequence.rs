//! One job, from the queue to its last token.

use std::borrow::Cow;

use super::blocks::BlockTable;
use super::grammar::Constraint;
use super::sampler::{self, Sampler};
use super::speculation::Drafts;
use crate::protocol::engine::{Finish, Image, Job, JobError, JobEvent, JobId, Token};

pub struct Sequence {
    pub id: JobId,
    /// The prompt, then the answer.
    pub tokens: Vec<Token>,
    pub prompt_tokens: usize,
    pub turn_ends: Vec<usize>,
    pub images: Vec<Image>,
    pub cache_scope: String,
    pub blocks: BlockTable,
    /// The lengths at which the blocks are offered to the prefix cache. A pass never runs across one.
    pub checkpoints: Vec<usize>,
    pub announced: bool,
    pub drafts: Drafts,
    pub sampler: Sampler,
    max_tokens: usize,
    stop_tokens: Vec<Token>,
    logprobs: Option<usize>,
    pub constraint: Option<Constraint>,
}

impl Sequence {
    pub fn new(id: JobId, job: Job, constraint: Option<Constraint>) -> Self {
        Self {
            id,
            prompt_tokens: job.prompt.len(),
            sampler: Sampler::new(job.sampling, job.prompt.len()),
            tokens: job.prompt,
            turn_ends: job.turn_ends,
            images: job.images,
            cache_scope: job.cache_scope,
            blocks: BlockTable::default(),
            checkpoints: Vec::new(),
            announced: false,
            drafts: Drafts::default(),
            max_tokens: job.max_tokens,
            stop_tokens: job.stop_tokens,
            logprobs: job.logprobs,
            constraint,
        }
    }

    /// The first `len` tokens as the prefix cache knows them: those of an image stand for that image alone.
    pub fn key(&self, len: usize) -> Cow<'_, [Token]> {
        let mut key = Cow::from(&self.tokens[..len]);
        for image in &self.images {
            for view in image.views() {
                key.to_mut()[view.start.min(len)..view.end.min(len)].fill(image.key);
            }
        }
        key
    }

    /// Tokens that the model has yet to see.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.blocks.len
    }

    pub fn tokens_left(&self) -> usize {
        self.max_tokens - (self.tokens.len() - self.prompt_tokens)
    }

    /// The most tokens that the next pass may take.
    pub fn until_checkpoint(&self) -> usize {
        let ahead = self.checkpoints.iter().filter_map(|&at| at.checked_sub(self.blocks.len));
        ahead.filter(|&tokens| tokens > 0).fold(self.pending(), usize::min)
    }

    /// Draws a token from each row of logits, for as long as the draft had guessed the one before. Returns the event
    /// that ends the job, if it is over.
    pub fn answer<'a>(
        &mut self,
        rows: impl Iterator<Item = &'a mut [f32]>,
        draft: &[Token],
        mut send: impl FnMut(JobId, JobEvent),
    ) -> Option<JobEvent> {
        for (row, logits) in rows.enumerate() {
            if self.max_tokens == 0 {
                return Some(JobEvent::Finished(Finish::MaxTokens));
            }
            let finish = match self.advance(logits) {
                Ok((token, finish)) => {
                    send(self.id, token);
                    finish
                }
                Err(error) => return Some(JobEvent::Failed(error)),
            };
            if finish.is_some() || draft.get(row) != self.tokens.last() {
                return finish.map(JobEvent::Finished);
            }
            self.blocks.len += 1;
        }
        None
    }

    /// Chooses the next token. Returns its event, and whether the job is over.
    fn advance(&mut self, logits: &mut [f32]) -> Result<(JobEvent, Option<Finish>), JobError> {
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return Err(JobError::NotFinite);
        }
        let raw = self.logprobs.map(|alternatives| (logits.to_vec(), alternatives));
        self.sampler.adjust(logits, &self.tokens);
        if let Some(constraint) = &mut self.constraint {
            constraint.mask(logits)?;
        }
        let token = self.sampler.sample(logits);
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token)?;
        }
        self.tokens.push(token);
        let finish = if self.stop_tokens.contains(&token) {
            Some(Finish::StopToken)
        } else {
            (self.tokens_left() == 0).then_some(Finish::MaxTokens)
        };
        let logprobs = raw.map(|(logits, alternatives)| sampler::logprobs(&logits, token, alternatives));
        Ok((JobEvent::Token { token, logprobs }, finish))
    }
}

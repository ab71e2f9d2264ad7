//! One job, from the queue to its last token.

use std::rc::Rc;

use strata_kernels::BlockId;

use super::blocks::{Block, BlockTable};
use super::grammar::Constraint;
use super::prefix_cache::{Hit, Path};
use super::sampler::{self, Sampler};
use super::speculation::Drafts;
use crate::protocol::engine::{Finish, Image, Job, JobError, JobEvent, JobId, Token};

pub struct Sequence {
    pub id: JobId,
    /// The prompt, then the answer.
    pub tokens: Vec<Token>,
    pub prompt_tokens: usize,
    turn_ends: Vec<usize>,
    user_turn_end: Option<usize>,
    reasoning_budget: Option<usize>,
    pub images: Vec<Image>,
    pub path: Path,
    /// What the prefix cache had for it, when it last looked.
    pub hit: Hit,
    /// It is queued for a prefix that another is computing.
    pub is_waiting: bool,
    /// It has a slot, but not yet the blocks of its hit.
    pub is_restoring: bool,
    pub blocks: BlockTable,
    /// The lengths at which a snapshot is taken.
    pub checkpoints: Vec<usize>,
    /// Those of them at which other prompts part from this one.
    pub forks: Vec<usize>,
    /// Those that the pass runs across, in order, with the blocks that get the state there.
    pub saves: Vec<(usize, Rc<Block>)>,
    pub announced: bool,
    pub drafts: Drafts,
    pub sampler: Sampler,
    max_tokens: usize,
    stop_tokens: Vec<Token>,
    logprobs: Option<usize>,
    /// If the prompt is scored, how many of its tokens have been, the first included.
    scored: Option<usize>,
    pub reports_progress: bool,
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
            user_turn_end: job.user_turn_end,
            reasoning_budget: job.reasoning_budget,
            images: job.images,
            path: Path::default(),
            hit: Hit::default(),
            is_waiting: false,
            is_restoring: false,
            blocks: BlockTable::default(),
            checkpoints: Vec::new(),
            forks: Vec::new(),
            saves: Vec::new(),
            announced: false,
            drafts: Drafts::default(),
            max_tokens: job.max_tokens,
            stop_tokens: job.stop_tokens,
            logprobs: job.logprobs,
            scored: job.scores_prompt.then_some(1),
            reports_progress: job.reports_progress,
            constraint,
        }
    }

    /// Where the next prompt is likely to part from this one: after the system prompt, after the user's last message,
    /// before the answer, and where the reasoning may be cut.
    pub fn anchors(&self) -> Vec<usize> {
        // The last token is always computed, for its logits.
        let last = self.prompt_tokens - 1;
        let mut anchors = vec![self.turn_ends.last().map_or(last, |&end| end.min(last))];
        anchors.extend(self.turn_ends.first());
        anchors.extend(self.user_turn_end);
        anchors.extend(self.reasoning_budget.map(|tokens| tokens.saturating_add(self.prompt_tokens)));
        anchors
    }

    pub fn add_fork(&mut self, len: usize) {
        if !self.forks.contains(&len) {
            self.forks.push(len);
            self.checkpoints.push(len);
        }
    }

    /// Tokens that the model has yet to see.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.blocks.len
    }

    /// Whether every row that is computed now must give its logits.
    pub fn is_scoring(&self) -> bool {
        self.scored.is_some_and(|scored| scored < self.prompt_tokens)
    }

    /// How much of it may come from the prefix cache. The last token is always computed, for its logits.
    pub fn reusable(&self) -> usize {
        self.scored.filter(|_| self.is_scoring()).unwrap_or(self.tokens.len()) - 1
    }

    /// How many of the last rows give their logits in a pass over this many pending tokens, and no draft.
    pub fn logit_rows(&self, tokens: usize) -> usize {
        let end = self.blocks.len + tokens;
        end.saturating_sub(self.reusable()).min(tokens)
    }

    /// Takes the logits before each of the prompt's next tokens.
    pub fn score<'a>(&mut self, rows: impl Iterator<Item = &'a [f32]>) -> Result<JobEvent, JobError> {
        let scored = self.scored.get_or_insert(1);
        let mut scores = Vec::new();
        for logits in rows {
            check_finite(logits)?;
            scores.push(sampler::logprobs(logits, self.tokens[*scored], self.logprobs.unwrap_or(0)));
            *scored += 1;
        }
        Ok(JobEvent::Scored(scores))
    }

    pub fn tokens_left(&self) -> usize {
        self.max_tokens - (self.tokens.len() - self.prompt_tokens)
    }

    /// The most guesses that the next pass may take. They never run across a checkpoint.
    pub fn room_for_draft(&self) -> usize {
        (self.tokens_left() - 1).min(self.checkpoint_after(self.blocks.len).saturating_sub(self.tokens.len()))
    }

    pub fn save_ids(&self) -> Vec<(usize, BlockId)> {
        self.saves.iter().map(|(len, state)| (*len, state.id)).collect()
    }

    pub fn checkpoint_after(&self, len: usize) -> usize {
        self.checkpoints.iter().copied().filter(|&checkpoint| checkpoint > len).min().unwrap_or(usize::MAX)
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
        check_finite(logits)?;
        let raw = self.logprobs.map(|alternatives| (logits.to_vec(), alternatives));
        self.sampler.adjust(logits, &self.tokens);
        let mut token = self.sampler.sample(logits);
        if let Some(constraint) = &mut self.constraint {
            // A mask costs a walk over the vocabulary, and a model mostly keeps to the grammar by itself.
            if !constraint.allows(token) {
                constraint.mask(logits)?;
                token = self.sampler.sample(logits);
            }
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

fn check_finite(logits: &[f32]) -> Result<(), JobError> {
    let is_finite = logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
    if is_finite { Ok(()) } else { Err(JobError::NotFinite) }
}

//! Holds a job's output to its grammar, with llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::protocol::engine::{JobError, Token};
use crate::store::vocab::{self, Vocab};
use crate::store::{self, Header};

/// What all grammars of one model share.
pub struct Grammars {
    factory: ParserFactory,
    /// llguidance's end of text: an id past the logits that stands for whichever tokens end the job.
    end: Token,
    model_stop_tokens: Vec<Token>,
}

pub struct Constraint {
    matcher: Matcher,
    end: Token,
    stop_tokens: Vec<Token>,
    ended: bool,
}

impl Grammars {
    pub fn load(header: &Header, logits_width: usize) -> Result<Self, store::Error> {
        Self::new(&Vocab::read(&*vocab::keys(header)?)?, logits_width)
    }

    pub(crate) fn new(vocab: &Vocab, logits_width: usize) -> Result<Self, store::Error> {
        let word = |token| match token < vocab.spellings.len().min(logits_width) && !vocab.is_silent(token) {
            true => vocab.bytes(token),
            false => Vec::new(),
        };
        let mut words: Vec<_> = (0..logits_width).map(word).collect();
        // llguidance takes a leading 0xFF for a special token, and no text holds that byte.
        words.iter_mut().filter(|word| word.first() == Some(&TokTrie::SPECIAL_TOKEN_MARKER)).for_each(Vec::clear);
        words.push([&[TokTrie::SPECIAL_TOKEN_MARKER], b"<end>".as_slice()].concat());
        let end = logits_width as Token;
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(end + 1, end), &words)));
        let mut factory = ParserFactory::new_simple(&tokens)
            .map_err(|error| store::Error::Unsupported(format!("grammars cannot use this vocabulary: {error}")))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, end, model_stop_tokens: vocab.stop_tokens.clone() })
    }

    /// With no `stop_tokens`, the model's own fill the rest of the job once the grammar has ended.
    pub fn start(&self, lark: &str, stop_tokens: &[Token]) -> Result<Constraint, JobError> {
        let matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark.into())));
        if let Some(error) = matcher.get_error() {
            return Err(failure(error));
        }
        let stop_tokens = if stop_tokens.is_empty() { &self.model_stop_tokens } else { stop_tokens };
        Ok(Constraint { matcher, end: self.end, stop_tokens: stop_tokens.into(), ended: false })
    }
}

impl Constraint {
    /// Sets the logit of every token that may not come next to minus infinity.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<(), JobError> {
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(failure)?;
        let may_end = self.ended || allowed.is_allowed(self.end);
        if self.ended {
            allowed.set_all(false);
        }
        allowed.disallow_token(self.end);
        for &token in self.stop_tokens.iter().filter(|&&token| token < self.end) {
            allowed.set(token as usize, may_end);
        }
        if allowed.is_zero() {
            return Err(failure("no token of this model can come next"));
        }
        allowed
            .iter_unset_entries(|token| logits.get_mut(token).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY));
        Ok(())
    }

    pub fn accept(&mut self, token: Token) -> Result<(), JobError> {
        self.ended |= self.stop_tokens.contains(&token);
        if self.ended { Ok(()) } else { self.matcher.consume_token(token).map_err(failure) }
    }
}

fn failure(error: impl ToString) -> JobError {
    JobError::Grammar(error.to_string().lines().next().unwrap_or_default().into())
}

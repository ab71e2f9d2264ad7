//! Holds a job's output to its grammar, with llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::protocol::engine::Token;
use crate::store::vocab::{self, Vocab};
use crate::store::{self, Header};

const HEADROOM: usize = 10;

/// What all grammars of one model share.
pub struct Grammars {
    factory: ParserFactory,
    /// llguidance's end of text: an id past the logits that stands for whichever tokens end the job.
    end: Token,
    model_stop_tokens: Vec<Token>,
}

/// A grammar that proves too much for llguidance is lifted, because a client would send a failed request again.
pub struct Constraint {
    matcher: Option<Matcher>,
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
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        // The defaults are used up by an object with 500 optional properties, or by a pattern in XML.
        limits.max_items_in_row *= HEADROOM;
        limits.step_max_items *= HEADROOM;
        limits.step_lexer_fuel *= HEADROOM as u64;
        Ok(Self { factory, end, model_stop_tokens: vocab.stop_tokens.clone() })
    }

    /// With no `stop_tokens`, the model's own fill the rest of the job once the grammar has ended.
    pub fn start(&self, lark: &str, stop_tokens: &[Token]) -> Constraint {
        let matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark.into())));
        let stop_tokens = if stop_tokens.is_empty() { &self.model_stop_tokens } else { stop_tokens };
        Constraint { matcher: Some(matcher), end: self.end, stop_tokens: stop_tokens.into(), ended: false }
    }
}

impl Constraint {
    /// Sets the logit of every token that may not come next to minus infinity.
    pub fn mask(&mut self, logits: &mut [f32]) {
        let Some(matcher) = &mut self.matcher else { return };
        let mut allowed = match matcher.compute_mask_or_eos() {
            Ok(allowed) => allowed,
            Err(error) => return self.lift(error),
        };
        let may_end = self.ended || allowed.is_allowed(self.end);
        if self.ended {
            allowed.set_all(false);
        }
        allowed.disallow_token(self.end);
        for &token in self.stop_tokens.iter().filter(|&&token| token < self.end) {
            allowed.set(token as usize, may_end);
        }
        if allowed.is_zero() {
            return self.lift("no token of this model can come next");
        }
        allowed
            .iter_unset_entries(|token| logits.get_mut(token).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY));
    }

    pub fn accept(&mut self, token: Token) {
        self.ended |= self.stop_tokens.contains(&token);
        if let Some(Err(error)) = self.matcher.as_mut().filter(|_| !self.ended).map(|it| it.consume_token(token)) {
            self.lift(error);
        }
    }

    fn lift(&mut self, cause: impl ToString) {
        let cause = cause.to_string();
        tracing::warn!("an answer goes on without its schema: {}", cause.lines().next().unwrap_or_default());
        self.matcher = None;
    }
}

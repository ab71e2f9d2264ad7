//! Holds a job's output to its grammar, with llguidance.

use std::collections::VecDeque;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::protocol::engine::{Grammar, JobError, Token};
use crate::store::vocab::Vocab;
use crate::system::with_deep_stack;

/// An agent's grammar changes only with its tools.
const KEPT_GRAMMARS: usize = 4;
/// llguidance limits each step, but its lexer and parser keep what they make, at up to 30 bytes for each unit of work.
const FIRST_WORK: u64 = 6_000_000;
const WORK_PER_TOKEN: u64 = 10_000;

/// What all grammars of one model share.
pub struct Grammars {
    /// Each token's bytes, until the first grammar needs them as a trie.
    words: Vec<Vec<u8>>,
    factory: Option<Result<ParserFactory, String>>,
    /// llguidance's end of text: an id past the logits that stands for whichever tokens end the job.
    end: Token,
    model_stop_tokens: Vec<Token>,
    /// Unused matchers by their grammar, the latest last.
    kept: VecDeque<(String, Matcher)>,
}

pub struct Constraint {
    /// `None` once it is lifted.
    matcher: Option<Matcher>,
    is_promised: bool,
    end: Token,
    stop_tokens: Vec<Token>,
    ended: bool,
    work_left: u64,
}

impl Grammars {
    /// Of the control tokens, only the `markers` count as text.
    pub fn new(vocab: &Vocab, markers: &[Token], logits_width: usize) -> Self {
        let mut words = vec![Vec::new(); logits_width];
        for (token, word) in words.iter_mut().enumerate().take(vocab.spellings.len()) {
            let bytes = vocab.bytes(token);
            let is_text = !vocab.is_silent(token) || markers.contains(&(token as Token));
            // llguidance takes a leading 0xFF for a special token, and no text holds that byte.
            if is_text && bytes.first() != Some(&TokTrie::SPECIAL_TOKEN_MARKER) {
                *word = bytes;
            }
        }
        words.push([&[TokTrie::SPECIAL_TOKEN_MARKER], b"<end>".as_slice()].concat());
        let model_stop_tokens = vocab.stop_tokens.clone();
        Self { words, factory: None, end: logits_width as Token, model_stop_tokens, kept: VecDeque::new() }
    }

    /// With no `stop_tokens`, the model's own fill the rest of the job once the grammar has ended.
    pub fn start(&mut self, grammar: Grammar, stop_tokens: &[Token]) -> Result<Constraint, JobError> {
        let stop_tokens = if stop_tokens.is_empty() { &self.model_stop_tokens } else { stop_tokens };
        let mut constraint = Constraint {
            matcher: None,
            is_promised: grammar.is_promised,
            end: self.end,
            stop_tokens: stop_tokens.into(),
            ended: false,
            work_left: FIRST_WORK,
        };
        match self.matcher(grammar.lark) {
            Ok(matcher) => constraint.matcher = Some(matcher),
            Err(cause) => constraint.give_up(cause)?,
        }
        Ok(constraint)
    }

    fn matcher(&mut self, lark: String) -> Result<Matcher, String> {
        let known = self.kept.iter().position(|(kept, _)| *kept == lark).and_then(|index| self.kept.remove(index));
        let unused = match known {
            Some((_, unused)) => unused,
            None => with_deep_stack(|| self.build(&lark))?,
        };
        let matcher = unused.deep_clone();
        self.kept.push_back((lark, unused));
        self.kept.drain(..self.kept.len().saturating_sub(KEPT_GRAMMARS));
        Ok(matcher)
    }

    fn build(&mut self, lark: &str) -> Result<Matcher, String> {
        let factory = self.factory.get_or_insert_with(|| {
            let trie = TokTrie::from(&TokRxInfo::new(self.end + 1, self.end), &std::mem::take(&mut self.words));
            let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
            let mut factory = ParserFactory::new_simple(&tokens).map_err(Grammar::summary)?;
            *factory.quiet().limits_mut() = Grammar::limits();
            Ok(factory)
        });
        let factory = factory.as_ref().map_err(String::clone)?;
        let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark.into())));
        // The first mask finishes the building.
        matcher.compute_mask_or_eos().map_err(Grammar::summary)?;
        Ok(matcher)
    }
}

impl Constraint {
    /// Whether this token is known to be allowed next, without a mask.
    pub fn allows(&mut self, token: Token) -> bool {
        let Some(matcher) = &mut self.matcher else { return true };
        if self.stop_tokens.contains(&token) {
            return self.ended || matcher.is_accepting().unwrap_or(false);
        }
        let has_text = matcher.tok_env().is_ok_and(|tokens| !tokens.tok_trie().token(token).is_empty());
        !self.ended && has_text && matches!(matcher.validate_tokens(&[token]), Ok(1))
    }

    /// Sets the logit of every token that may not come next to minus infinity.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<(), JobError> {
        match self.allowed() {
            Ok(Some(allowed)) => allowed.iter_unset_entries(|token| {
                if let Some(logit) = logits.get_mut(token) {
                    *logit = f32::NEG_INFINITY;
                }
            }),
            Ok(None) => {}
            Err(cause) => self.give_up(cause)?,
        }
        Ok(())
    }

    pub fn accept(&mut self, token: Token) -> Result<(), JobError> {
        self.ended |= self.stop_tokens.contains(&token);
        if !self.ended
            && let Some(matcher) = &mut self.matcher
            && let Err(error) = matcher.consume_token(token)
        {
            return self.give_up(Grammar::summary(error));
        }
        Ok(())
    }

    fn allowed(&mut self) -> Result<Option<SimpleVob>, String> {
        let Some(matcher) = &mut self.matcher else { return Ok(None) };
        let mut allowed = matcher.compute_mask_or_eos().map_err(Grammar::summary)?;
        if !matcher.is_stopped() {
            let work = matcher.last_step_stats().map_or(0, |step| step.lexer_cost + step.all_items as u64);
            self.work_left = (self.work_left + WORK_PER_TOKEN).checked_sub(work).ok_or("it takes too much work")?;
        }
        let may_end = self.ended || allowed.is_allowed(self.end);
        if self.ended {
            allowed.set_all(false);
        }
        allowed.disallow_token(self.end);
        for &token in self.stop_tokens.iter().filter(|&&token| token < self.end) {
            allowed.set(token as usize, may_end);
        }
        if allowed.is_zero() { Err("no token of this model can come next".into()) } else { Ok(Some(allowed)) }
    }

    /// An agent sends the same tools for ever, so a grammar that nobody was promised must not fail its requests.
    fn give_up(&mut self, cause: String) -> Result<(), JobError> {
        if self.is_promised {
            return Err(JobError::Grammar(cause));
        }
        tracing::warn!("a call goes on without its schema, which is too complex to follow");
        self.matcher = None;
        Ok(())
    }
}

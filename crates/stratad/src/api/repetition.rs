//! Tells a model that is stuck in a loop from one that writes something repetitive.

use strata_core::protocol::engine::Token;

const MAX_PERIOD: usize = 512;
/// A table or an array may honestly have a row very often, but reasoning has no need to. So in an answer a cycle of
/// several tokens must recur this many times as often as a single token.
const ANSWER_PATIENCE: usize = 8;
/// A long cycle counts as if it had this many tokens.
const COUNTED_PERIOD: usize = 8;

pub struct Repetition {
    /// How often one token may come in a row. 0 is no limit.
    limit: usize,
    tokens: Vec<Token>,
    /// For each period from 1 on, how many of the latest tokens equal the one that far back.
    matches: Vec<usize>,
}

impl Repetition {
    pub fn new(limit: usize) -> Self {
        Self { limit, tokens: Vec::new(), matches: vec![0; if limit > 0 { MAX_PERIOD } else { 0 }] }
    }

    /// Whether the answer is a loop, with this token.
    pub fn push(&mut self, token: Token, is_reasoning: bool) -> bool {
        let mut is_loop = false;
        for (back, (matches, &earlier)) in self.matches.iter_mut().zip(self.tokens.iter().rev()).enumerate() {
            *matches = if earlier == token { *matches + 1 } else { 0 };
            let period = back + 1;
            let patience = if period == 1 || is_reasoning { 1 } else { ANSWER_PATIENCE };
            is_loop |= *matches + 1 >= self.limit * patience * period.min(COUNTED_PERIOD) && *matches >= 3 * back;
        }
        self.tokens.push(token);
        is_loop
    }
}

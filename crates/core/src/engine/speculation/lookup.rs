//! Drafts that repeat what followed the same tokens earlier in the sequence.

use std::collections::HashMap;

use crate::protocol::engine::Token;

/// Matches are compared up to this length, among this many of the latest places.
pub const LONGEST_MATCH: usize = 16;
const CANDIDATES: usize = 32;

/// An index of the sequence's pairs of tokens.
#[derive(Default)]
pub struct Lookup {
    /// For each pair, the place after its latest occurrence.
    latest: HashMap<[Token; 2], u32>,
    /// For each place, the one before it that follows the same pair, or 0.
    earlier: Vec<u32>,
    found: Option<Match>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Match {
    /// The place of the token that followed.
    pub next: usize,
    pub len: usize,
}

impl Lookup {
    /// The longest earlier match of the sequence's end. The sequence may only grow from call to call.
    pub fn find(&mut self, tokens: &[Token]) -> Option<Match> {
        let grown = (tokens.len() + 1).saturating_sub(self.earlier.len());
        for place in self.earlier.len()..=tokens.len() {
            let earlier = tokens[..place].last_chunk().and_then(|pair| self.latest.insert(*pair, place as u32));
            self.earlier.push(earlier.unwrap_or(0));
        }
        let step = |&place: &usize| Some(self.earlier[place] as usize).filter(|&place| place > 0);
        let chain = std::iter::successors(step(&tokens.len()), step).take(CANDIDATES);
        // The text that is being copied wins a tie, even if it is further back than the others.
        let continued = self.found.map(|found| found.next + grown);
        let candidates = continued.into_iter().chain(chain).map(|next| {
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            Match { next, len: pairs.take_while(|(a, b)| a == b).count() }
        });
        self.found = candidates.filter(|found| found.len >= 2).min_by_key(|found| LONGEST_MATCH - found.len);
        self.found
    }
}

impl Match {
    /// What followed. A match that runs into the end of the sequence repeats.
    pub fn draft(self, tokens: &[Token], len: usize) -> Vec<Token> {
        tokens[self.next..].iter().copied().cycle().take(len).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_is_found_as_the_sequence_grows() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut lookup = Lookup::default();
        let mut tokens = Vec::new();
        while tokens.len() < 150 {
            tokens.extend((0..rng.usize(..4)).map(|_| rng.u32(..3)));
            let len =
                |next: usize| tokens[..next].iter().rev().zip(tokens.iter().rev()).take_while(|(a, b)| a == b).count();
            let longest = (0..tokens.len()).map(len).max().filter(|&len| len >= 2);
            let found = lookup.find(&tokens);
            assert_eq!(found.map(|found| (found.len, len(found.next))), longest.zip(longest));
        }
        assert_eq!(Lookup::default().find(&[7, 1, 2, 3, 1, 2]).unwrap().draft(&[7, 1, 2, 3, 1, 2], 4), [3, 1, 2, 3]);
    }
}

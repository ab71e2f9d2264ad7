//! Computed prompts, kept so that the next turn only pays for what is new.

use std::collections::HashMap;

use strata_kernels::PAGE_TOKENS;

use super::blocks::BlockTable;
use crate::protocol::engine::Token;

/// Bounds the search, and the bookkeeping of many tiny prompts.
const MAX_ENTRIES: usize = 256;

struct Entry {
    scope: String,
    tokens: Vec<Token>,
    blocks: BlockTable,
}

pub struct PrefixCache {
    /// The least recently used first.
    entries: Vec<Entry>,
    /// How many entries hold each block, so that shared pages count once.
    holders: HashMap<u32, usize>,
    bytes: usize,
    budget_bytes: usize,
}

pub struct Match {
    /// What can be reused. Its state and its last page, if that is not full, must be copied before they are written.
    pub blocks: BlockTable,
    /// How far the tokens agree with some entry. A recurrent model may have no snapshot that far.
    pub shared: usize,
}

fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl PrefixCache {
    pub fn new(budget_bytes: usize) -> Self {
        Self { entries: Vec::new(), holders: HashMap::new(), bytes: 0, budget_bytes }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether an entry of this size could be kept at all.
    pub fn can_hold(&self, bytes: usize) -> bool {
        bytes <= self.budget_bytes
    }

    pub fn find(&mut self, scope: &str, tokens: &[Token]) -> Match {
        let mut best = None;
        let mut len = 0;
        let mut shared = 0;
        for (index, entry) in self.entries.iter().enumerate().filter(|(_, entry)| entry.scope == scope) {
            let common = common_prefix(&entry.tokens, tokens);
            let usable = if entry.blocks.state.is_some() && common < entry.tokens.len() { 0 } else { common };
            shared = shared.max(common);
            if usable > len {
                best = Some(index);
                len = usable;
            }
        }
        let Some(index) = best else { return Match { blocks: BlockTable::default(), shared } };
        let BlockTable { pages, state, .. } = &self.entries[index].blocks;
        let blocks = BlockTable { len, pages: pages[..len.div_ceil(PAGE_TOKENS)].into(), state: state.clone() };
        // Borrowing a few opening tokens does not make a conversation recent.
        if 2 * len >= self.entries[index].tokens.len() {
            self.entries[index..].rotate_left(1);
        }
        Match { blocks, shared }
    }

    /// `blocks` must have computed these tokens or, without a state, more.
    pub fn insert(&mut self, scope: &str, mut tokens: &[Token], blocks: &BlockTable) {
        if blocks.state.is_none() {
            // The start of a conversation that is too long to keep is still worth having.
            let pages = blocks.pages.first().map_or(0, |page| self.budget_bytes / page.bytes);
            tokens = &tokens[..tokens.len().min(pages.saturating_mul(PAGE_TOKENS))];
        }
        if tokens.is_empty() {
            return;
        }
        let pages = blocks.pages[..tokens.len().div_ceil(PAGE_TOKENS)].into();
        let entry = Entry {
            scope: scope.into(),
            tokens: tokens.into(),
            blocks: BlockTable { len: tokens.len(), pages, state: blocks.state.clone() },
        };
        for block in entry.blocks.iter() {
            let holders = self.holders.entry(block.id).or_default();
            if *holders == 0 {
                self.bytes += block.bytes;
            }
            *holders += 1;
        }
        let covers =
            |old: &Entry| if blocks.state.is_some() { old.tokens == tokens } else { tokens.starts_with(&old.tokens) };
        while let Some(index) = self.entries.iter().position(|old| old.scope == scope && covers(old)) {
            self.remove(index);
        }
        self.entries.push(entry);
        while self.bytes > self.budget_bytes || self.entries.len() > MAX_ENTRIES {
            self.remove(0);
        }
    }

    /// Drops the least recently used entry. False if there is none.
    pub fn evict(&mut self) -> bool {
        if self.entries.is_empty() {
            return false;
        }
        self.remove(0);
        true
    }

    fn remove(&mut self, index: usize) {
        for block in self.entries.remove(index).blocks.iter() {
            let holders = self.holders.get_mut(&block.id).expect("every entry's blocks are counted");
            *holders -= 1;
            if *holders == 0 {
                self.holders.remove(&block.id);
                self.bytes -= block.bytes;
            }
        }
    }
}

//! A sequence's way through the tree.

use sha2::{Digest, Sha256};
use strata_kernels::PAGE_TOKENS;

use super::tree::Rank;
use crate::protocol::engine::{Image, Token};
use crate::store::prompts::Key;

/// A token or, where the token only holds an image's place, a part of that image's digest.
pub type Symbol = u64;

/// Each key is a digest of the one before it, so it stands for all tokens up to its own.
#[derive(Default)]
pub struct Path {
    pub(super) symbols: Vec<Symbol>,
    /// The root's, then each full page's.
    keys: Vec<Key>,
    /// So many of its first pages are held in the tree.
    pub(super) pinned: usize,
    /// The rank of its first page.
    pub(super) used: Rank,
    /// The snapshots that it has passed, in order.
    pub(super) snapshots: Vec<Mark>,
    /// It was restored from before an answer, so what it shares beyond that is only the answer's start.
    pub continues_answer: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mark {
    pub len: usize,
    pub key: Key,
}

impl Path {
    /// Only paths with the same fingerprint and scope have keys in common.
    pub fn new(fingerprint: &Key, scope: &str) -> Self {
        let root = Sha256::new().chain_update(fingerprint).chain_update(scope).finalize();
        Self { keys: vec![root.into()], ..Self::default() }
    }

    /// Catches up with the sequence's tokens.
    pub fn extend(&mut self, tokens: &[Token], images: &[Image]) {
        let known = self.symbols.len();
        self.symbols.extend(tokens[known..].iter().map(|&token| Symbol::from(token)));
        if known == 0 {
            for image in images {
                let words: [Symbol; 4] = bytemuck::cast(image.digest);
                for (number, position) in image.views().flatten().enumerate() {
                    self.symbols[position] = words[number % words.len()] | 1 << 63;
                }
            }
        }
        while self.keys.len() <= self.symbols.len() / PAGE_TOKENS {
            self.keys.push(self.digest(b"page", self.keys.len() - 1, self.keys.len() * PAGE_TOKENS));
        }
    }

    /// How many first tokens are the same in both.
    pub fn shared_with(&self, other: &Self) -> usize {
        let same_keys = common_prefix(&self.keys, &other.keys);
        let Some(pages) = same_keys.checked_sub(1) else { return 0 };
        let start = pages * PAGE_TOKENS;
        start + common_prefix(&self.symbols[start..], &other.symbols[start..])
    }

    /// 0 if it has passed none.
    pub fn last_snapshot(&self) -> usize {
        self.snapshots.last().map_or(0, |mark| mark.len)
    }

    /// The key of the full page before this one, or the root's.
    pub(super) fn parent(&self, page: usize) -> Key {
        self.keys[page]
    }

    pub(super) fn full_page(&self, page: usize) -> Key {
        self.keys[page + 1]
    }

    /// Of the page that ends after `len` tokens, full or not.
    pub(super) fn page(&self, len: usize) -> Key {
        if len.is_multiple_of(PAGE_TOKENS) {
            return self.keys[len / PAGE_TOKENS];
        }
        self.digest(b"page", len / PAGE_TOKENS, len)
    }

    pub(super) fn snapshot(&self, len: usize) -> Key {
        self.digest(b"snapshot", len / PAGE_TOKENS, len)
    }

    /// Falls along the path, so that a conversation loses its tail first. Some file systems count in microseconds.
    pub(super) fn rank(&self, page: usize) -> Rank {
        self.used - 1000 * page as Rank
    }

    fn digest(&self, kind: &[u8], page: usize, len: usize) -> Key {
        let symbols: &[u8] = bytemuck::cast_slice(&self.symbols[page * PAGE_TOKENS..len]);
        Sha256::new().chain_update(kind).chain_update(self.keys[page]).chain_update(symbols).finalize().into()
    }
}

pub(super) fn common_prefix<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

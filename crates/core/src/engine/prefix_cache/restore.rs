//! Finds how much of a prompt is cached, and brings that onto the device from whichever tier has it.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use strata_kernels::{Arena, BlockKind, PAGE_TOKENS};

use super::tree::{Contents, Kind, Node, Rank, Snapshot};
use super::{Path, PrefixCache};
use crate::engine::blocks::{Block, BlockTable};
use crate::engine::sequence::Sequence;
use crate::store::prompts::Key;

#[derive(Clone, Copy, Default)]
pub struct Hit {
    /// The tokens that need not be computed.
    pub len: usize,
    /// How far the prompt agrees with a cached one. A recurrent model may have no snapshot that far.
    pub shared: usize,
    /// What follows the full pages: a snapshot, or a page that starts with the remaining tokens.
    tail: Option<Key>,
}

pub enum Restored {
    Done,
    Unfinished,
    NoMemory,
}

enum Miss {
    NoMemory,
    /// What was found has been evicted since, or is damaged. So many tokens may still be had.
    Gone {
        max_len: usize,
    },
}

impl PrefixCache {
    /// The longest cached start of the path, up to `max_len` tokens.
    pub fn find(&self, path: &Path, max_len: usize) -> Hit {
        let reads_pages = self.tokens_worth(self.page_bytes()) < PAGE_TOKENS;
        let has_page = |key| self.tree.get(key).is_some() || (reads_pages && self.is_on_disk(key));
        let pages = (0..max_len / PAGE_TOKENS).take_while(|&page| has_page(path.full_page(page))).count();
        let start = pages * PAGE_TOKENS;
        let end = max_len.min(start + PAGE_TOKENS - 1);
        let nearest = self.tree.nearest(path.parent(pages), &path.symbols[start..end]);
        let nearest = nearest.filter(|&(_, common)| common > 0);
        let shared = start + nearest.map_or(0, |(_, common)| common);
        if self.pool.is_recurrent() {
            let len = self.find_snapshot(path, end);
            return Hit { len, shared, tail: (len > 0).then(|| path.snapshot(len)) };
        }
        match (shared + 1..=end).rev().find(|&len| has_page(path.page(len))) {
            Some(len) => Hit { len, shared: len, tail: Some(path.page(len)) },
            None => Hit { len: shared, shared, tail: nearest.map(|(key, _)| key) },
        }
    }

    /// Tries each length, which costs a microsecond or two for a token that then has to be computed.
    fn find_snapshot(&self, path: &Path, max_len: usize) -> usize {
        let in_memory = (1..=max_len).rev().find(|&len| self.tree.get(path.snapshot(len)).is_some()).unwrap_or(0);
        if self.disk.is_none() {
            return in_memory;
        }
        let worth_reading = in_memory + self.tokens_worth(self.pool.block_bytes(BlockKind::State)) + 1;
        (worth_reading..=max_len).rev().find(|&len| self.is_on_disk(path.snapshot(len))).unwrap_or(in_memory)
    }

    /// How many tokens are computed in the time that these bytes take to read.
    fn tokens_worth(&self, bytes: usize) -> usize {
        match (&self.disk, self.token_seconds) {
            (Some(disk), Some(token_seconds)) => (disk.read_seconds(bytes) / token_seconds) as usize,
            _ => 0,
        }
    }

    fn is_on_disk(&self, key: Key) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.contains(key))
    }

    /// Call before the first `restore`. Room for the first pages is then not made by evicting the later ones.
    pub fn claim(&mut self, path: &mut Path, hit: Hit) {
        self.mark_used(path);
        let pages = hit.len / PAGE_TOKENS;
        for (page, key) in (0..pages).map(|page| path.full_page(page)).chain(hit.tail).enumerate() {
            self.tree.update(key, |node| node.rank = path.rank(page));
        }
    }

    /// Gives a sequence the blocks of its hit, or as many as the time allows. A hit that proves false is shortened.
    pub fn restore(&mut self, sequence: &mut Sequence, deadline: Instant) -> Restored {
        let mut buffer = Vec::new();
        loop {
            let has_pages = sequence.path.pinned == sequence.hit.len / PAGE_TOKENS;
            let step = if has_pages {
                self.restore_tail(sequence, &mut buffer)
            } else {
                self.restore_page(sequence, &mut buffer)
            };
            match step {
                Ok(()) if has_pages => return Restored::Done,
                Ok(()) if Instant::now() >= deadline => return Restored::Unfinished,
                Ok(()) => {}
                Err(Miss::NoMemory) => return Restored::NoMemory,
                Err(Miss::Gone { max_len }) => {
                    sequence.blocks = BlockTable::default();
                    self.unpin(&mut sequence.path);
                    sequence.hit = self.find(&sequence.path, max_len);
                }
            }
        }
    }

    fn restore_page(&mut self, sequence: &mut Sequence, buffer: &mut Vec<u8>) -> Result<(), Miss> {
        let page = sequence.path.pinned;
        let key = sequence.path.full_page(page);
        let mut was_read = false;
        let block = match self.contents(key) {
            Some(Contents::Device(block)) => block,
            _ => {
                let block = self.allocate(BlockKind::Page).ok_or(Miss::NoMemory)?;
                was_read = self.tree.get(key).is_none();
                if !self.fill(&block, key, buffer) {
                    return Err(Miss::Gone { max_len: page * PAGE_TOKENS });
                }
                block
            }
        };
        sequence.blocks.pages.push(block.clone());
        self.pin(&mut sequence.path, block);
        if was_read {
            self.tree.update(key, |node| node.is_saved = true);
        }
        Ok(())
    }

    /// The blocks that the next pass writes to, which are therefore copies.
    fn restore_tail(&mut self, sequence: &mut Sequence, buffer: &mut Vec<u8>) -> Result<(), Miss> {
        let Hit { len, tail, .. } = sequence.hit;
        let mut page = None;
        if !len.is_multiple_of(PAGE_TOKENS) {
            page = Some(self.allocate(BlockKind::Page).ok_or(Miss::NoMemory)?);
        }
        if self.pool.is_recurrent() {
            let state = self.allocate(BlockKind::State).ok_or(Miss::NoMemory)?;
            if let Some(key) = tail {
                let rank = sequence.path.rank(len / PAGE_TOKENS + 1);
                let Some(bytes) = self.snapshot_bytes(key, len, rank) else {
                    return Err(Miss::Gone { max_len: len - 1 });
                };
                self.load_snapshot(&bytes, &state, page.as_ref());
                self.continue_from(&mut sequence.path, key, len);
            }
            sequence.blocks.state = Some(state);
        } else if let (Some(page), Some(key)) = (&page, tail)
            && !self.fill(page, key, buffer)
        {
            return Err(Miss::Gone { max_len: len - len % PAGE_TOKENS });
        }
        sequence.blocks.pages.extend(page);
        sequence.blocks.len = len;
        Ok(())
    }

    fn load_snapshot(&self, bytes: &[u8], state: &Block, page: Option<&Rc<Block>>) {
        let (state_bytes, page_bytes) = bytes.split_at(state.bytes);
        self.pool.load(state, state_bytes);
        if let Some(page) = page {
            self.pool.load(page, page_bytes);
        }
    }

    /// One that is read from disk stays in memory too.
    fn snapshot_bytes(&mut self, key: Key, len: usize, rank: Rank) -> Option<Arc<Arena>> {
        if let Some(Contents::Host(bytes)) = self.contents(key) {
            return Some(bytes);
        }
        let mut bytes = self.allocate_host(self.snapshot_size(len))?;
        if !self.disk.as_mut()?.read(key, &mut bytes) {
            return None;
        }
        let bytes = Arc::new(bytes);
        let kind = Kind::Snapshot(Snapshot::default());
        self.tree.insert(key, Node { contents: Contents::Host(bytes.clone()), kind, rank, users: 0, is_saved: true });
        Some(bytes)
    }

    /// Copies a page into a block. False if no tier has it whole.
    fn fill(&mut self, block: &Block, key: Key, buffer: &mut Vec<u8>) -> bool {
        match self.contents(key) {
            Some(Contents::Device(original)) => self.pool.copy(&original, block),
            Some(Contents::Host(bytes)) => self.pool.load(block, &bytes),
            None => {
                buffer.resize(block.bytes, 0);
                if !self.disk.as_mut().is_some_and(|disk| disk.read(key, buffer)) {
                    return false;
                }
                self.pool.load(block, buffer);
            }
        }
        true
    }

    fn contents(&self, key: Key) -> Option<Contents> {
        self.tree.get(key).map(|node| node.contents.clone())
    }
}

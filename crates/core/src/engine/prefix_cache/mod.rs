//! Computed tokens, kept so that a conversation only ever pays for its new ones.
//!
//! All conversations share one tree of pages, on which a recurrent model also hangs snapshots of its state. What no
//! running sequence holds moves down from VRAM to RAM to disk, the longest unused first and from its tail.

mod disk;
mod path;
mod restore;
mod snapshots;
mod tiers;
mod tree;
mod writer;

use std::rc::Rc;
use std::time::{Instant, SystemTime};

pub use disk::Disk;
pub use path::Path;
pub use restore::{Hit, Restored};
use strata_kernels::{BlockKind, PAGE_TOKENS};
use tree::{Contents, Kind, Node, Rank, Tree};

use super::blocks::{Block, BlockPool, BlockTable};
use super::sequence::Sequence;
use crate::backend::CacheBudget;
use crate::protocol::engine::{CacheTiers, TierUse};
use crate::store::prompts::Key;

pub struct PrefixCache {
    pool: Rc<BlockPool>,
    budget: CacheBudget,
    fingerprint: Key,
    tree: Tree,
    disk: Option<Disk>,
    latest_use: Rank,
    /// Since when something has waited to be saved.
    behind_since: Option<Instant>,
    /// What computing a prompt's token has lately taken.
    token_seconds: Option<f64>,
}

impl PrefixCache {
    /// The fingerprint stands for all that decides a page's bytes, beside its tokens and its scope.
    pub fn new(pool: Rc<BlockPool>, budget: CacheBudget, fingerprint: Key, disk: Option<Disk>) -> Self {
        let tree = Tree::default();
        Self { pool, budget, fingerprint, tree, disk, latest_use: 0, behind_since: None, token_seconds: None }
    }

    pub fn tiers(&self) -> CacheTiers {
        let tier = |bytes: usize, max_bytes: usize| TierUse { bytes: bytes as u64, max_bytes: max_bytes as u64 };
        CacheTiers {
            vram: self.budget.vram_bytes.map(|max_bytes| tier(self.tree.on_device.bytes, max_bytes)),
            ram: tier(self.idle_ram_bytes(), self.budget.ram_bytes),
            disk: self.disk.as_ref().map(Disk::usage),
            disk_written_bytes: self.disk.as_ref().map_or(0, Disk::written_bytes),
        }
    }

    /// The memory that it holds beside the pool's blocks.
    pub fn host_bytes(&self) -> usize {
        self.tree.on_host.bytes
    }

    /// The RAM that it and the running jobs take together.
    pub fn ram_bytes(&self) -> usize {
        self.host_bytes() + if self.budget.vram_bytes.is_some() { 0 } else { self.pool.used_bytes.get() }
    }

    pub fn start_path(&self, sequence: &mut Sequence, scope: &str) {
        sequence.path = Path::new(&self.fingerprint, scope);
        sequence.path.extend(&sequence.tokens, &sequence.images);
    }

    pub fn time_prefill(&mut self, tokens: usize, seconds: f64) {
        let latest = seconds / tokens as f64;
        self.token_seconds = Some(self.token_seconds.map_or(latest, |before| before.midpoint(latest)));
    }

    /// Shares the pages that a running sequence has filled.
    pub fn insert_pages(&mut self, sequence: &mut Sequence) {
        sequence.path.extend(&sequence.tokens, &sequence.images);
        for page in sequence.path.pinned..sequence.blocks.len / PAGE_TOKENS {
            let block = &mut sequence.blocks.pages[page];
            // Another running sequence has computed it too. A second copy would be held until both had ended.
            if let Some(Node { contents: Contents::Device(theirs), users: 1.., .. }) =
                self.tree.get(sequence.path.full_page(page))
            {
                *block = theirs.clone();
            }
            self.pin(&mut sequence.path, block.clone());
        }
    }

    /// Takes a sequence's blocks, and keeps what it has computed. Its state is only kept by a snapshot.
    pub fn release(&mut self, sequence: &mut Sequence) {
        self.insert_pages(sequence);
        sequence.saves.clear();
        let BlockTable { len, pages, .. } = std::mem::take(&mut sequence.blocks);
        self.mark_used(&mut sequence.path);
        let mut used = self.unpin(&mut sequence.path);
        if let Some(disk) = &self.disk {
            // The rest would be found missing and offered again, after every turn.
            used.truncate(disk.usage().max_bytes as usize / self.page_bytes().max(1));
        }
        if self.pool.is_recurrent() {
            used.extend(self.rank_snapshots(sequence));
            sequence.path.snapshots.clear();
        } else if !len.is_multiple_of(PAGE_TOKENS) {
            self.insert_page(&sequence.path, len, pages[len / PAGE_TOKENS].clone());
            used.push((sequence.path.page(len), sequence.path.rank(len / PAGE_TOKENS)));
        }
        drop(pages);
        if let Some(disk) = &self.disk {
            used.retain(|&(key, _)| self.tree.get(key).is_none_or(|node| node.is_saved));
            disk.touch(used);
        }
        self.trim();
    }

    /// Takes a sequence's blocks, and keeps nothing on its path, because that has led to values that are not numbers.
    pub fn discard(&mut self, sequence: &mut Sequence) {
        sequence.blocks = BlockTable::default();
        sequence.saves.clear();
        let mut keys: Vec<_> = self.unpin(&mut sequence.path).into_iter().map(|(key, _)| key).collect();
        keys.extend(sequence.path.snapshots.drain(..).map(|mark| mark.key));
        for key in keys {
            if self.tree.get(key).is_some_and(|node| node.users == 0) {
                self.tree.remove(key);
            }
            if let Some(disk) = &self.disk {
                disk.remove(key);
            }
        }
    }

    fn mark_used(&mut self, path: &mut Path) {
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as Rank);
        // Every page of this path then ranks above every page of the one before.
        let span = 1000 * (path.symbols.len() / PAGE_TOKENS + 2) as Rank;
        self.latest_use = now.max(self.latest_use.max(tree::SPARE) + span);
        path.used = self.latest_use;
    }

    /// Holds the path's next page, with this block as its contents.
    fn pin(&mut self, path: &mut Path, block: Rc<Block>) {
        path.pinned += 1;
        self.insert_page(path, path.pinned * PAGE_TOKENS, block);
        self.tree.update(path.full_page(path.pinned - 1), |node| node.users += 1);
    }

    /// Returns the pages with their new ranks.
    fn unpin(&mut self, path: &mut Path) -> Vec<(Key, Rank)> {
        let mut pages = Vec::new();
        for page in 0..std::mem::take(&mut path.pinned) {
            self.tree.update(path.full_page(page), |node| {
                node.users -= 1;
                node.rank = path.rank(page);
            });
            pages.push((path.full_page(page), path.rank(page)));
        }
        pages
    }

    /// The page that ends after `len` tokens. Only its first owner writes to a block, and only past that.
    fn insert_page(&mut self, path: &Path, len: usize, block: Rc<Block>) {
        let page = (len - 1) / PAGE_TOKENS;
        let key = path.page(len);
        let rank = path.rank(page);
        let contents = Contents::Device(block);
        if self.tree.get(key).is_some() {
            self.tree.update(key, |node| {
                node.contents = contents;
                node.rank = rank;
            });
            return;
        }
        let kind = Kind::Page((path.parent(page), path.symbols[page * PAGE_TOKENS..len].into()));
        self.tree.insert(key, Node { contents, kind, rank, users: 0, is_saved: self.disk.is_none() });
    }

    fn page_bytes(&self) -> usize {
        self.pool.block_bytes(BlockKind::Page)
    }
}

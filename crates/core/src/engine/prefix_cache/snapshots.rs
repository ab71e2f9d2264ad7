//! Recurrent layers cannot rewind, so a prompt is only cached as far as a snapshot of their state.
//!
//! One costs as much as thousands of tokens' pages. A conversation keeps those that its next request is likely to
//! start from; the others are spare, and go before anything else, so that the widest gap stays small.

use std::sync::Arc;

use strata_kernels::{BlockKind, PAGE_TOKENS};

use super::path::Mark;
use super::tree::{Contents, Kind, Node, Rank, SPARE, Snapshot};
use super::{Path, PrefixCache};
use crate::engine::blocks::Block;
use crate::engine::sequence::Sequence;
use crate::store::prompts::Key;

const MAX_SPARE: usize = 8;
/// A snapshot is spare anyway if it has this many times the bytes of the pages before it, and those are few.
const OUTWEIGHS: usize = 8;
const FEW_TOKENS: usize = 1024;

impl PrefixCache {
    /// False for a model without a state too.
    pub fn keeps_snapshots(&self) -> bool {
        let disk_bytes = self.disk.as_ref().map_or(0, |disk| disk.usage().max_bytes as usize);
        self.pool.is_recurrent() && self.snapshot_size(1) <= self.budget.ram_bytes.max(disk_bytes)
    }

    pub(super) fn snapshot_size(&self, len: usize) -> usize {
        let page_bytes = if len.is_multiple_of(PAGE_TOKENS) { 0 } else { self.page_bytes() };
        self.pool.block_bytes(BlockKind::State) + page_bytes
    }

    /// Keeps a running sequence's state as it is now.
    pub fn take_snapshot(&mut self, sequence: &mut Sequence) {
        if let Some(state) = sequence.blocks.state.clone() {
            self.keep_state(sequence, sequence.blocks.len, &state);
        }
    }

    /// Keeps the states that its latest pass has saved on its way.
    pub fn keep_saved_states(&mut self, sequence: &mut Sequence) {
        for (len, state) in std::mem::take(&mut sequence.saves) {
            self.keep_state(sequence, len, &state);
        }
    }

    fn keep_state(&mut self, sequence: &mut Sequence, len: usize, state: &Block) {
        if !self.keeps_snapshots() || len <= sequence.path.last_snapshot() {
            return;
        }
        self.insert_pages(sequence);
        let key = sequence.path.snapshot(len);
        if self.tree.get(key).is_none() {
            let Some(contents) = self.copy_state(sequence, len, state) else { return };
            let kind = Kind::Snapshot(Snapshot { earlier: sequence.path.snapshots.clone(), ..Snapshot::default() });
            self.tree.insert(key, Node { contents, kind, rank: 0, users: 0, is_saved: self.disk.is_none() });
        }
        if let Some(snapshot) = self.tree.snapshot(key) {
            snapshot.is_fork |= sequence.forks.contains(&len);
        }
        if len >= sequence.prompt_tokens
            && let Some(before) = sequence.path.snapshots.last()
            && let Some(before) = self.tree.snapshot(before.key)
        {
            before.answer = Some(key);
        }
        sequence.path.snapshots.push(Mark { len, key });
        self.rank_snapshots(sequence);
        self.trim();
    }

    fn copy_state(&mut self, sequence: &Sequence, len: usize, state: &Block) -> Option<Contents> {
        let mut bytes = self.allocate_host(self.snapshot_size(len))?;
        let (state_bytes, page_bytes) = bytes.split_at_mut(state.bytes);
        self.pool.save(state, state_bytes).ok()?;
        if !page_bytes.is_empty() {
            self.pool.save(&sequence.blocks.pages[len / PAGE_TOKENS], page_bytes).ok()?;
        }
        Some(Contents::Host(Arc::new(bytes)))
    }

    /// The path has been restored from this snapshot.
    pub(super) fn continue_from(&mut self, path: &mut Path, key: Key, len: usize) {
        path.continues_answer = false;
        if let Some(snapshot) = self.tree.snapshot(key) {
            path.snapshots.clone_from(&snapshot.earlier);
            // Had the client sent that answer back as it was, the path would have gone on from its end.
            if let Some(answer) = snapshot.answer.take() {
                path.continues_answer = true;
                self.make_spare(answer, 0);
            }
        }
        path.snapshots.push(Mark { len, key });
    }

    /// Returns those that the conversation keeps, with their ranks. Some may be on disk alone.
    pub(super) fn rank_snapshots(&mut self, sequence: &mut Sequence) -> Vec<(Key, Rank)> {
        let mut kept = sequence.anchors();
        let path = &mut sequence.path;
        kept.push(path.last_snapshot());
        let mut ranks = Vec::new();
        for &len in kept.iter().filter(|&&len| 0 < len && len <= path.last_snapshot()) {
            let key = path.snapshot(len);
            let rank = if self.saves_little(len) { len as Rank } else { path.rank(len / PAGE_TOKENS + 1) };
            self.tree.update(key, |node| node.rank = rank);
            ranks.push((key, rank));
        }

        let latest = path.last_snapshot();
        path.snapshots.retain(|mark| mark.len == latest || self.tree.get(mark.key).is_some());
        for mark in &path.snapshots {
            if self.tree.snapshot(mark.key).is_some_and(|snapshot| snapshot.is_fork) {
                kept.push(mark.len);
            }
        }
        let spare = thinning_order(&path.snapshots, &kept);
        for (number, &(mark, gap)) in spare.iter().enumerate() {
            self.make_spare(mark.key, gap as Rank);
            if number + MAX_SPARE < spare.len() {
                self.tree.remove(mark.key);
            }
        }
        ranks
    }

    fn saves_little(&self, len: usize) -> bool {
        let state_bytes = self.pool.block_bytes(BlockKind::State);
        len < FEW_TOKENS && OUTWEIGHS * len * self.page_bytes() < PAGE_TOKENS * state_bytes
    }

    fn make_spare(&mut self, key: Key, rank: Rank) {
        if let Some(disk) = &mut self.disk
            && self.tree.get(key).is_some_and(|node| node.is_saved && node.rank >= SPARE)
        {
            disk.supersede(key, rank);
        }
        self.tree.update(key, |node| node.rank = rank);
    }
}

/// The marks that are not kept, the most dispensable first, each with the gap that its loss would then leave.
fn thinning_order(marks: &[Mark], kept: &[usize]) -> Vec<(Mark, usize)> {
    let mut left = marks.to_vec();
    let mut order = Vec::new();
    loop {
        let gap = |index: usize| left[index + 1].len - index.checked_sub(1).map_or(0, |before| left[before].len);
        let spare = (0..left.len().saturating_sub(1)).filter(|&index| !kept.contains(&left[index].len));
        let Some(index) = spare.min_by_key(|&index| gap(index)) else { return order };
        order.push((left[index], gap(index)));
        left.remove(index);
    }
}

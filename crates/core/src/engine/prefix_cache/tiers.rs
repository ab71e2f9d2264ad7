//! Moves what is idle down the tiers: when memory runs out, to keep the budgets, and so that it outlives the engine.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_kernels::{Arena, BlockKind};

use super::PrefixCache;
use super::tree::{Contents, Kind, Node};
use crate::engine::blocks::Block;
use crate::store::prompts::Key;

/// Saving waits for the engine to be idle, but no longer than this.
const PATIENCE: Duration = Duration::from_secs(10);
/// After this long the disk counts as stuck, and what is over the budget is dropped unsaved.
const STUCK: Duration = Duration::from_secs(60);
/// Between passes, moving pages takes this fraction of the time.
const BUSY_DIVISOR: u32 = 20;
const WRITER_POLL: Duration = Duration::from_millis(5);
const IDLE_POLL: Duration = Duration::from_secs(1);

impl PrefixCache {
    /// Idle pages make room first, and then cached experts.
    pub fn allocate(&mut self, kind: BlockKind) -> Option<Rc<Block>> {
        if !self.has_vram() && !self.make_host_room(self.pool.block_bytes(kind)) {
            return None;
        }
        loop {
            if let Some(block) = self.pool.allocate(kind) {
                return Some(block);
            }
            if !self.evict_from_device() && !self.pool.runner.make_room() {
                return None;
            }
        }
    }

    pub(super) fn allocate_host(&mut self, bytes: usize) -> Option<Arena> {
        if self.make_host_room(bytes) { Arena::new(bytes).ok() } else { None }
    }

    /// Call after each pass, with the time that it took.
    pub fn between_passes(&mut self, pass: Duration) {
        let deadline = Instant::now() + pass / BUSY_DIVISOR;
        // A short request should not wait for a long move.
        while self.trim_vram() && Instant::now() < deadline {}
        if self.time_behind() > PATIENCE {
            while self.save_next() && Instant::now() < deadline {}
        }
        self.trim();
    }

    /// Moves a page out of VRAM that experts or a pass could use. False if there is none.
    pub fn trim_vram(&mut self) -> bool {
        self.budget.vram_bytes.is_some_and(|max_bytes| self.tree.on_device.bytes > max_bytes)
            && self.evict_from_device()
    }

    /// Does a moment's work. Returns how soon there may be more.
    pub fn while_idle(&mut self) -> Duration {
        self.time_behind();
        let has_saved = self.save_next();
        self.trim();
        match &self.disk {
            None => Duration::MAX,
            Some(_) if has_saved => Duration::ZERO,
            Some(disk) if disk.is_writing() => WRITER_POLL,
            Some(_) => IDLE_POLL,
        }
    }

    /// Returns once the disk has everything, the latest conversation first.
    pub fn save_all(&mut self) {
        let Some(disk) = &mut self.disk else { return };
        disk.lift_ration();
        loop {
            // Asked first, because the writer may yet report files that are missing.
            let was_writing = self.disk.as_ref().is_some_and(|disk| disk.is_writing());
            self.time_behind();
            if !self.save_next() {
                if !was_writing {
                    return;
                }
                std::thread::sleep(WRITER_POLL);
            }
        }
    }

    /// Empties the folder. What is in memory goes there again only once it is used again.
    pub fn clear_disk(&mut self) {
        let Some(disk) = &self.disk else { return };
        disk.clear();
        for (_, key) in std::mem::take(&mut self.tree.unsaved) {
            self.tree.update(key, |node| node.is_saved = true);
        }
    }

    /// Brings RAM within its budget, but lets what is unsaved wait for the disk.
    pub(super) fn trim(&mut self) {
        while self.idle_ram_bytes() > self.budget.ram_bytes {
            let key = self.next_to_leave_ram().expect("some bytes are idle");
            let node = self.tree.get(key).expect("it is in the order");
            let has_room = self.disk.as_ref().is_some_and(|disk| disk.has_room());
            let must_wait = node.needs_saving() && (matches!(node.contents, Contents::Device(_)) || !has_room);
            if must_wait && self.behind_since.is_none_or(|since| since.elapsed() < STUCK) {
                return;
            }
            self.evict(key);
        }
    }

    pub(super) fn idle_ram_bytes(&self) -> usize {
        self.tree.on_host.bytes + if self.has_vram() { 0 } else { self.tree.on_device.bytes }
    }

    /// Without, the device's memory is the host's.
    fn has_vram(&self) -> bool {
        self.budget.vram_bytes.is_some()
    }

    fn make_host_room(&mut self, bytes: usize) -> bool {
        loop {
            let blocks = if self.has_vram() { 0 } else { self.pool.used_bytes.get() };
            if blocks + self.tree.on_host.bytes + bytes <= self.budget.max_host_bytes {
                return true;
            }
            let Some(key) = self.next_to_leave_ram() else { return false };
            self.evict(key);
        }
    }

    fn next_to_leave_ram(&self) -> Option<Key> {
        let on_device = if self.has_vram() { None } else { self.tree.on_device.order.first() };
        let (_, key) = self.tree.on_host.order.first().into_iter().chain(on_device).min()?;
        Some(*key)
    }

    /// False if nothing there is idle.
    fn evict_from_device(&mut self) -> bool {
        let Some(&(_, key)) = self.tree.on_device.order.first() else { return false };
        if self.has_vram()
            && self.make_host_room(self.page_bytes())
            && let Some(bytes) = self.tree.get(key).and_then(|node| self.host_copy(node))
        {
            self.tree.update(key, |node| node.contents = Contents::Host(bytes));
        } else {
            self.evict(key);
        }
        true
    }

    /// Out of memory altogether: to the disk, unless that has it or is far behind.
    fn evict(&mut self, key: Key) {
        let takes_more = self.disk.as_ref().is_some_and(|disk| !disk.is_overrun());
        if takes_more && self.tree.get(key).is_some_and(Node::needs_saving) {
            self.save(key);
        }
        self.tree.remove(key);
    }

    /// For how long there has always been something to save.
    fn time_behind(&mut self) -> Duration {
        for key in self.disk.as_ref().map_or_else(Vec::new, |disk| disk.take_missing()) {
            self.tree.update(key, |node| node.is_saved = false);
        }
        if self.next_to_save().is_none() && self.idle_ram_bytes() <= self.budget.ram_bytes {
            self.behind_since = None;
            return Duration::ZERO;
        }
        self.behind_since.get_or_insert_with(Instant::now).elapsed()
    }

    fn next_to_save(&self) -> Option<Key> {
        let takes_snapshots = self.disk.as_ref()?.takes_snapshots();
        let is_due =
            |key: &Key| takes_snapshots || self.tree.get(*key).is_some_and(|node| matches!(node.kind, Kind::Page(_)));
        self.tree.unsaved.iter().rev().map(|&(_, key)| key).find(is_due)
    }

    /// False if nothing is due, or the disk has enough to do.
    fn save_next(&mut self) -> bool {
        let Some(key) = self.next_to_save() else { return false };
        if !self.disk.as_ref().is_some_and(|disk| disk.has_room()) {
            return false;
        }
        self.save(key);
        true
    }

    fn save(&mut self, key: Key) {
        if let Some(node) = self.tree.get(key)
            && let Some(bytes) = self.host_copy(node)
            && let Some(disk) = &mut self.disk
        {
            match node.kind {
                Kind::Page(_) => disk.write(key, bytes, node.rank),
                Kind::Snapshot(_) => disk.write_snapshot(key, bytes, node.rank),
            }
        }
        self.tree.update(key, |node| node.is_saved = true);
    }

    /// `None` after a fault of the device, which the next pass reports.
    fn host_copy(&self, node: &Node) -> Option<Arc<Arena>> {
        match &node.contents {
            Contents::Host(bytes) => Some(bytes.clone()),
            Contents::Device(block) => {
                let mut bytes = Arena::new(block.bytes).ok()?;
                self.pool.save(block, &mut bytes).ok()?;
                Some(Arc::new(bytes))
            }
        }
    }
}

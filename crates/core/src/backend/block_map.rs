//! The scheduler's blocks, each of which is one block in every stage that has its kind.

use std::cell::{Cell, RefCell};

use strata_kernels::{BlockId, BlockKind, DeviceError};

use super::stage::{Blocks, Stage};

pub struct BlockMap {
    pub stages: Vec<Box<dyn Stage>>,
    /// By the scheduler's number, then by stage.
    parts: RefCell<Vec<Vec<Option<BlockId>>>>,
    vacant: RefCell<Vec<BlockId>>,
    /// The stage that last had no room.
    crowded: Cell<usize>,
}

impl BlockMap {
    pub fn new(stages: Vec<Box<dyn Stage>>) -> Self {
        Self { stages, parts: RefCell::default(), vacant: RefCell::default(), crowded: Cell::new(0) }
    }

    pub fn in_stage(&self, block: BlockId, stage: usize) -> Option<BlockId> {
        self.parts.borrow()[block as usize][stage]
    }

    /// Where the latest allocation failed. False if nothing can yield there.
    pub fn make_room(&self) -> bool {
        self.stages[self.crowded.get()].make_room()
    }

    fn parts_of(&self, block: BlockId) -> impl Iterator<Item = (usize, &dyn Blocks, BlockId)> {
        let stages = self.stages.iter().enumerate();
        stages.filter_map(move |(index, stage)| Some((index, stage.blocks(), self.in_stage(block, index)?)))
    }

    fn free_parts(&self, parts: Vec<Option<BlockId>>) {
        for (stage, part) in self.stages.iter().zip(parts) {
            if let Some(part) = part {
                stage.blocks().free(part);
            }
        }
    }
}

impl Blocks for BlockMap {
    fn bytes(&self, kind: BlockKind) -> usize {
        self.stages.iter().map(|stage| stage.blocks().bytes(kind)).sum()
    }

    fn allocate(&self, kind: BlockKind) -> Option<BlockId> {
        let mut new = Vec::new();
        for stage in &self.stages {
            let is_wanted = stage.blocks().bytes(kind) > 0;
            let part = if is_wanted { stage.blocks().allocate(kind) } else { None };
            if is_wanted && part.is_none() {
                self.crowded.set(new.len());
                self.free_parts(new);
                return None;
            }
            new.push(part);
        }
        let mut parts = self.parts.borrow_mut();
        if let Some(block) = self.vacant.borrow_mut().pop() {
            parts[block as usize] = new;
            return Some(block);
        }
        parts.push(new);
        Some(parts.len() as BlockId - 1)
    }

    fn free(&self, block: BlockId) {
        self.free_parts(std::mem::take(&mut self.parts.borrow_mut()[block as usize]));
        self.vacant.borrow_mut().push(block);
    }

    fn copy(&self, from: BlockId, to: BlockId) {
        for (stage, blocks, part) in self.parts_of(from) {
            blocks.copy(part, self.in_stage(to, stage).expect("both are of one kind"));
        }
    }

    fn save(&self, block: BlockId, kind: BlockKind, bytes: &mut [u8]) -> Result<(), DeviceError> {
        let mut start = 0;
        for (_, blocks, part) in self.parts_of(block) {
            blocks.save(part, kind, &mut bytes[start..][..blocks.bytes(kind)])?;
            start += blocks.bytes(kind);
        }
        Ok(())
    }

    fn load(&self, block: BlockId, kind: BlockKind, bytes: &[u8]) {
        let mut start = 0;
        for (_, blocks, part) in self.parts_of(block) {
            blocks.load(part, kind, &bytes[start..][..blocks.bytes(kind)]);
            start += blocks.bytes(kind);
        }
    }
}

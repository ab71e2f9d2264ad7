//! The scheduler's blocks, each of which is one block in every stage.

use std::cell::RefCell;

use strata_kernels::{BlockId, BlockKind, DeviceError};

use super::stage::{Blocks, Stage};

pub struct BlockMap {
    pub stages: Vec<Box<dyn Stage>>,
    /// By the scheduler's number, then by stage. A vacant number has none.
    parts: RefCell<Vec<Vec<BlockId>>>,
    vacant: RefCell<Vec<BlockId>>,
}

impl BlockMap {
    pub fn new(stages: Vec<Box<dyn Stage>>) -> Self {
        Self { stages, parts: RefCell::default(), vacant: RefCell::default() }
    }

    pub fn in_stage(&self, block: BlockId, stage: usize) -> BlockId {
        self.parts.borrow()[block as usize][stage]
    }

    fn free_parts(&self, parts: Vec<BlockId>) {
        for (stage, part) in self.stages.iter().zip(parts) {
            stage.blocks().free(part);
        }
    }
}

impl Blocks for BlockMap {
    fn bytes(&self, kind: BlockKind) -> usize {
        self.stages.iter().map(|stage| stage.blocks().bytes(kind)).sum()
    }

    fn allocate(&self, kind: BlockKind) -> Option<BlockId> {
        let new: Vec<_> = self.stages.iter().map_while(|stage| stage.blocks().allocate(kind)).collect();
        if new.len() < self.stages.len() {
            self.free_parts(new);
            return None;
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
        for (index, stage) in self.stages.iter().enumerate() {
            stage.blocks().copy(self.in_stage(from, index), self.in_stage(to, index));
        }
    }

    fn save(&self, block: BlockId, kind: BlockKind, bytes: &mut [u8]) -> Result<(), DeviceError> {
        let mut start = 0;
        for (index, stage) in self.stages.iter().enumerate() {
            let end = start + stage.blocks().bytes(kind);
            stage.blocks().save(self.in_stage(block, index), kind, &mut bytes[start..end])?;
            start = end;
        }
        Ok(())
    }

    fn load(&self, block: BlockId, kind: BlockKind, bytes: &[u8]) {
        let mut start = 0;
        for (index, stage) in self.stages.iter().enumerate() {
            let end = start + stage.blocks().bytes(kind);
            stage.blocks().load(self.in_stage(block, index), kind, &bytes[start..end]);
            start = end;
        }
    }
}

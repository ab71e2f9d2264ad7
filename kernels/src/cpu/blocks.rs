//! Pages and recurrent states in host memory.

use crate::{Arena, BlockId};

pub(crate) struct Blocks {
    arenas: Vec<Option<Arena>>,
    vacant: Vec<BlockId>,
    free_bytes: usize,
}

impl Blocks {
    pub fn new(budget_bytes: usize) -> Self {
        Self { arenas: Vec::new(), vacant: Vec::new(), free_bytes: budget_bytes }
    }

    pub fn allocate(&mut self, bytes: usize) -> Option<BlockId> {
        let (left, arena) = (self.free_bytes.checked_sub(bytes)?, Arena::new(bytes).ok()?);
        let block = self.vacant.pop().unwrap_or_else(|| {
            self.arenas.push(None);
            self.arenas.len() as BlockId - 1
        });
        (self.free_bytes, self.arenas[block as usize]) = (left, Some(arena));
        Some(block)
    }

    pub fn free(&mut self, block: BlockId) {
        self.free_bytes += self.get(block).len();
        self.arenas[block as usize] = None;
        self.vacant.push(block);
    }

    pub fn copy(&mut self, from: BlockId, to: BlockId) {
        let Ok([Some(from), Some(to)]) = self.arenas.get_disjoint_mut([from as usize, to as usize]) else {
            panic!("a copy needs two allocated blocks");
        };
        to.copy_from_slice(from);
    }

    #[inline]
    pub fn get(&self, block: BlockId) -> &[u8] {
        self.arenas[block as usize].as_ref().expect("the block is allocated")
    }

    pub fn get_mut(&mut self, block: BlockId) -> &mut [u8] {
        self.arenas[block as usize].as_mut().expect("the block is allocated")
    }

    pub fn state(&mut self, state: Option<BlockId>, offset: usize, floats: usize) -> &mut [f32] {
        let state = self.get_mut(state.expect("a recurrent model's sequences have states"));
        &mut bytemuck::cast_slice_mut(state)[offset..][..floats]
    }
}

//! Pages and recurrent states in host memory.

use std::ops::Range;

use super::Pool;
use crate::memory::HUGE_PAGE_BYTES;
use crate::slabs::Slabs;
use crate::{Arena, BlockId};

pub(crate) struct Blocks {
    slabs: Slabs<Arena>,
    free_bytes: usize,
}

impl Blocks {
    pub fn new(budget_bytes: usize) -> Self {
        Self { slabs: Slabs::default(), free_bytes: budget_bytes }
    }

    pub fn allocate(&mut self, bytes: usize, pool: &Pool) -> Option<BlockId> {
        let left = self.free_bytes.checked_sub(bytes)?;
        let block = self.slabs.allocate(bytes, |bytes| {
            // The system clears a page when it is first touched, which is slow enough to share out.
            let mut slab = Arena::new(bytes).ok()?;
            pool.pieces(&mut slab, HUGE_PAGE_BYTES, |_, page| page[0] = 1);
            Some(slab)
        })?;
        self.free_bytes = left;
        self.get_mut(block).fill(0);
        Some(block)
    }

    pub fn free(&mut self, block: BlockId) {
        self.free_bytes += self.get(block).len();
        self.slabs.free(block);
    }

    pub fn copy(&mut self, from: BlockId, to: BlockId, bytes: Range<usize>) {
        // In pieces that stay in the cache, because the two blocks may be in one slab.
        let mut piece = [0; 16 << 10];
        for start in bytes.clone().step_by(piece.len()) {
            let len = piece.len().min(bytes.end - start);
            piece[..len].copy_from_slice(&self.get(from)[start..][..len]);
            self.get_mut(to)[start..][..len].copy_from_slice(&piece[..len]);
        }
    }

    #[inline]
    pub fn get(&self, block: BlockId) -> &[u8] {
        let (slab, place) = self.slabs.get(block);
        &slab[place]
    }

    pub fn get_mut(&mut self, block: BlockId) -> &mut [u8] {
        let (slab, place) = self.slabs.get_mut(block);
        &mut slab[place]
    }

    pub fn state(&mut self, state: BlockId, floats: Range<usize>) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(self.get_mut(state))[floats]
    }
}

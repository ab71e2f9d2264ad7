//! Blocks of a few sizes, cut from larger pieces of memory that are given back once they are empty.

use std::ops::Range;

/// Names memory that a [`Device`](crate::Device) has allocated.
pub type BlockId = u32;

const SLAB_BYTES: usize = 16 << 20;

/// The size of a slab for blocks of this size.
pub(crate) fn slab_bytes(block_bytes: usize) -> usize {
    (SLAB_BYTES / block_bytes.max(1)).max(1) * block_bytes
}

struct Slab<M> {
    memory: M,
    block_bytes: usize,
    vacant: Vec<usize>,
}

pub(crate) struct Slabs<M> {
    slabs: Vec<Option<Slab<M>>>,
    /// Each block's slab, and its place there.
    places: Vec<(usize, Range<usize>)>,
    vacant: Vec<BlockId>,
}

impl<M> Default for Slabs<M> {
    fn default() -> Self {
        Self { slabs: Vec::new(), places: Vec::new(), vacant: Vec::new() }
    }
}

impl<M> Slabs<M> {
    /// `obtain` is asked for a new slab of some size, if one is needed. The block holds whatever was there.
    pub fn allocate(&mut self, block_bytes: usize, obtain: impl FnOnce(usize) -> Option<M>) -> Option<BlockId> {
        let fits = |slab: &Slab<M>| slab.block_bytes == block_bytes && !slab.vacant.is_empty();
        let index = match self.slabs.iter().position(|slab| slab.as_ref().is_some_and(fits)) {
            Some(index) => index,
            None => {
                let bytes = slab_bytes(block_bytes);
                let slab = Slab {
                    memory: obtain(bytes)?,
                    block_bytes,
                    vacant: (0..bytes).step_by(block_bytes).rev().collect(),
                };
                let index = self.slabs.iter().position(Option::is_none).unwrap_or(self.slabs.len());
                self.slabs.resize_with(self.slabs.len().max(index + 1), || None);
                self.slabs[index] = Some(slab);
                index
            }
        };
        let start = self.slabs[index].as_mut()?.vacant.pop()?;
        let block = self.vacant.pop().unwrap_or(self.places.len() as BlockId);
        self.places.resize(self.places.len().max(block as usize + 1), (0, 0..0));
        self.places[block as usize] = (index, start..start + block_bytes);
        Some(block)
    }

    /// Returns the slab if this was its last block.
    pub fn free(&mut self, block: BlockId) -> Option<M> {
        let (index, place) = &self.places[block as usize];
        self.vacant.push(block);
        let emptied = self.slabs[*index].take_if(|slab| {
            slab.vacant.push(place.start);
            slab.vacant.len() * slab.block_bytes == slab_bytes(slab.block_bytes)
        });
        emptied.map(|slab| slab.memory)
    }

    #[inline]
    pub fn get(&self, block: BlockId) -> (&M, Range<usize>) {
        let (index, place) = self.places[block as usize].clone();
        (&self.slabs[index].as_ref().expect("the block is allocated").memory, place)
    }

    pub fn get_mut(&mut self, block: BlockId) -> (&mut M, Range<usize>) {
        let (index, place) = self.places[block as usize].clone();
        (&mut self.slabs[index].as_mut().expect("the block is allocated").memory, place)
    }
}

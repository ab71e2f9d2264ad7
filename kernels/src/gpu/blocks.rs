//! Pages and states in VRAM.

use super::Gpu;
use super::driver::Address;
use super::memory::{Vram, footprint};
use crate::slabs::slab_bytes;
use crate::{BlockId, BlockKind, DeviceError};

impl Gpu {
    /// The VRAM that this many blocks of this size take.
    pub fn slab_bytes(blocks: usize, block_bytes: usize) -> usize {
        (blocks * block_bytes).div_ceil(slab_bytes(block_bytes).max(1)) * footprint(slab_bytes(block_bytes))
    }

    /// How many blocks of this size fit in this much VRAM.
    pub fn blocks_in(bytes: usize, block_bytes: usize) -> usize {
        if block_bytes == 0 {
            return usize::MAX;
        }
        bytes / footprint(slab_bytes(block_bytes)) * (slab_bytes(block_bytes) / block_bytes)
    }

    pub(super) fn address(&self, block: BlockId) -> Address {
        let blocks = self.blocks.borrow();
        let (slab, place) = blocks.get(block);
        slab.address() + place.start as Address
    }

    pub(super) fn allocate_block(&self, kind: BlockKind) -> Option<BlockId> {
        let bytes = self.cpu.layout.bytes(kind);
        let block = self.blocks.borrow_mut().allocate(bytes, |slab_bytes| Vram::new(&self.card, slab_bytes))?;
        self.queue.copy(self.address(block), 0, bytes);
        Some(block)
    }

    pub(super) fn free_block(&self, block: BlockId) {
        if let Some(_slab) = self.blocks.borrow_mut().free(block) {
            self.queue.synchronize();
        }
    }

    pub(super) fn copy_block(&self, from: BlockId, to: BlockId) {
        self.queue.copy(self.address(to), self.address(from), self.block_len(to));
    }

    pub(super) fn save_block(&self, block: BlockId, bytes: &mut [u8]) -> Result<(), DeviceError> {
        assert_eq!(bytes.len(), self.block_len(block));
        self.queue.flush().download(bytes, self.address(block));
        self.card.fault()
    }

    pub(super) fn load_block(&self, block: BlockId, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.block_len(block));
        self.queue.flush().upload(self.address(block), bytes);
    }

    fn block_len(&self, block: BlockId) -> usize {
        let (_, place) = self.blocks.borrow().get(block);
        place.len()
    }
}

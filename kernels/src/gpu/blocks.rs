//! Pages and states in VRAM. Snapshots stay in host memory.

use super::Gpu;
use super::driver::Address;
use super::memory::{Vram, footprint};
use crate::slabs::slab_bytes;
use crate::{BlockId, BlockKind, Device};

/// Marks the number of one of the CPU's blocks.
const ON_HOST: BlockId = 1 << 31;

fn on_host(block: BlockId) -> Option<BlockId> {
    block.checked_sub(ON_HOST)
}

impl Gpu {
    /// The VRAM that pages and states hold.
    pub fn block_bytes(&self) -> usize {
        self.blocks.borrow().memories().map(|slab| footprint(slab.bytes)).sum()
    }

    /// The VRAM that this many blocks of this size take.
    pub fn slab_bytes(blocks: usize, block_bytes: usize) -> usize {
        (blocks * block_bytes).div_ceil(slab_bytes(block_bytes).max(1)) * footprint(slab_bytes(block_bytes))
    }

    pub(super) fn address(&self, block: BlockId) -> Address {
        let blocks = self.blocks.borrow();
        let (slab, place) = blocks.get(block);
        slab.address() + place.start as Address
    }

    pub(super) fn allocate_block(&self, kind: BlockKind) -> Option<BlockId> {
        if kind == BlockKind::Snapshot {
            return self.cpu.allocate(kind).map(|block| block + ON_HOST);
        }
        let bytes = self.cpu.layout.bytes(kind);
        let room = self.max_block_bytes.saturating_sub(self.block_bytes());
        let obtain = |slab_bytes| if footprint(slab_bytes) <= room { Vram::new(&self.card, slab_bytes) } else { None };
        let block = self.blocks.borrow_mut().allocate(bytes, obtain)?;
        self.queue.copy(self.address(block), 0, bytes);
        Some(block)
    }

    pub(super) fn free_block(&self, block: BlockId) {
        if let Some(block) = on_host(block) {
            self.cpu.free(block);
        } else if let Some(_slab) = self.blocks.borrow_mut().free(block) {
            self.queue.synchronize();
        }
    }

    pub(super) fn copy_block(&self, from: BlockId, to: BlockId) {
        let mut host = self.cpu.blocks.borrow_mut();
        match (on_host(from), on_host(to)) {
            (None, None) => self.queue.copy(self.address(to), self.address(from), self.blocks.borrow().get(to).1.len()),
            (None, Some(to)) => self.queue.flush().download(host.get_mut(to), self.address(from)),
            (Some(from), None) => self.queue.flush().upload(self.address(to), host.get(from)),
            (Some(from), Some(to)) => host.copy(from, to),
        }
    }
}

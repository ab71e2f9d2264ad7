//! Pages and states in VRAM, taken from the card a slab at a time. Snapshots stay in host memory.

use super::Cuda;
use super::driver::{Address, Gpu, Memory};
use crate::{BlockId, BlockKind, Device};

const SLAB_BYTES: usize = 16 << 20;

struct Slab {
    memory: Memory,
    block_bytes: usize,
    vacant: Vec<Address>,
}

#[derive(Clone, Copy)]
enum Place {
    Vram { address: Address, bytes: usize },
    Host(BlockId),
}

#[derive(Default)]
pub(super) struct Blocks {
    slabs: Vec<Slab>,
    places: Vec<Place>,
    vacant: Vec<BlockId>,
}

impl Blocks {
    pub fn address(&self, block: BlockId) -> Address {
        match self.places[block as usize] {
            Place::Vram { address, .. } => address,
            Place::Host(_) => panic!("a snapshot is not computed with"),
        }
    }
}

impl Cuda {
    /// The VRAM that pages and states hold.
    pub fn block_bytes(&self) -> usize {
        self.blocks.borrow().slabs.iter().map(|slab| Gpu::footprint(slab.memory.bytes)).sum()
    }

    /// The VRAM that this many blocks of this size take.
    pub fn slab_bytes(blocks: usize, block_bytes: usize) -> usize {
        let per_slab = (SLAB_BYTES / block_bytes.max(1)).max(1);
        blocks.div_ceil(per_slab) * Gpu::footprint(per_slab * block_bytes)
    }

    pub(super) fn allocate_block(&self, kind: BlockKind) -> Option<BlockId> {
        let place = match kind {
            BlockKind::Snapshot => Place::Host(self.cpu.allocate(kind)?),
            BlockKind::Page | BlockKind::State => self.place_in_vram(self.layout.bytes(kind))?,
        };
        let mut blocks = self.blocks.borrow_mut();
        let block = blocks.vacant.pop().unwrap_or_else(|| {
            blocks.places.push(place);
            blocks.places.len() as BlockId - 1
        });
        blocks.places[block as usize] = place;
        Some(block)
    }

    fn place_in_vram(&self, bytes: usize) -> Option<Place> {
        let fits = |slab: &Slab| slab.block_bytes == bytes && !slab.vacant.is_empty();
        if !self.blocks.borrow().slabs.iter().any(fits) {
            (self.block_bytes() + Self::slab_bytes(1, bytes) <= self.most_block_bytes).then_some(())?;
            let memory = Memory::new(&self.gpu, (SLAB_BYTES / bytes).max(1) * bytes)?;
            let vacant = (0..memory.bytes).step_by(bytes).rev().map(|at| memory.address + at as Address).collect();
            self.blocks.borrow_mut().slabs.push(Slab { memory, block_bytes: bytes, vacant });
        }
        let address = self.blocks.borrow_mut().slabs.iter_mut().find(|slab| fits(slab))?.vacant.pop()?;
        self.queue.copy(address, 0, bytes);
        Some(Place::Vram { address, bytes })
    }

    pub(super) fn free_block(&self, block: BlockId) {
        let mut blocks = self.blocks.borrow_mut();
        blocks.vacant.push(block);
        let address = match blocks.places[block as usize] {
            Place::Host(block) => return self.cpu.free(block),
            Place::Vram { address, .. } => address,
        };
        let holds = |slab: &Slab| address.wrapping_sub(slab.memory.address) < slab.memory.bytes as Address;
        let index = blocks.slabs.iter().position(holds).expect("a block lies in a slab");
        let slab = &mut blocks.slabs[index];
        slab.vacant.push(address);
        if slab.vacant.len() * slab.block_bytes == slab.memory.bytes {
            self.queue.synchronize(None);
            blocks.slabs.remove(index);
        }
    }

    pub(super) fn copy_block(&self, from: BlockId, to: BlockId) {
        let (places, mut host) = (&self.blocks.borrow().places, self.cpu.blocks.borrow_mut());
        match (places[from as usize], places[to as usize]) {
            (Place::Vram { address: from, bytes }, Place::Vram { address, .. }) => {
                self.queue.copy(address, from, bytes)
            }
            (Place::Vram { address, .. }, Place::Host(to)) => self.queue.flush().download(address, host.get_mut(to)),
            (Place::Host(from), Place::Vram { address, .. }) => self.queue.flush().upload(address, host.get(from)),
            (Place::Host(from), Place::Host(to)) => host.copy(from, to),
        }
    }
}

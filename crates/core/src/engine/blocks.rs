//! What the model keeps of a sequence, in blocks that sequences and the prefix cache share.

use std::cell::Cell;
use std::rc::Rc;

use strata_kernels::{BlockId, BlockKind, DeviceError};

use crate::backend::Runner;

/// Hands out a runner's blocks, and counts them.
pub struct BlockPool {
    pub runner: Rc<dyn Runner>,
    pub used_bytes: Cell<usize>,
}

/// A block that is freed when its last holder lets go.
pub struct Block {
    pub id: BlockId,
    pub bytes: usize,
    kind: BlockKind,
    pool: Rc<BlockPool>,
}

impl BlockPool {
    pub fn allocate(self: &Rc<Self>, kind: BlockKind) -> Option<Rc<Block>> {
        let id = self.runner.blocks().allocate(kind)?;
        let bytes = self.block_bytes(kind);
        self.used_bytes.update(|used| used + bytes);
        Some(Rc::new(Block { id, bytes, kind, pool: self.clone() }))
    }

    pub fn copy(&self, from: &Block, to: &Block) {
        self.runner.blocks().copy(from.id, to.id);
    }

    pub fn save(&self, block: &Block, bytes: &mut [u8]) -> Result<(), DeviceError> {
        self.runner.blocks().save(block.id, block.kind, bytes)
    }

    pub fn load(&self, block: &Block, bytes: &[u8]) {
        self.runner.blocks().load(block.id, block.kind, bytes);
    }

    pub fn block_bytes(&self, kind: BlockKind) -> usize {
        self.runner.blocks().bytes(kind)
    }

    pub fn is_recurrent(&self) -> bool {
        self.block_bytes(BlockKind::State) > 0
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.pool.used_bytes.update(|used| used - self.bytes);
        self.pool.runner.blocks().free(self.id);
    }
}

/// The first `len` tokens of a sequence, computed. Only the sequence that allocated a page writes to it, and only past
/// `len`, so sharing is safe.
#[derive(Default)]
pub struct BlockTable {
    pub len: usize,
    pub pages: Vec<Rc<Block>>,
    /// A recurrent model's state after exactly `len` tokens.
    pub state: Option<Rc<Block>>,
}

impl BlockTable {
    pub fn page_ids(&self) -> Vec<BlockId> {
        self.pages.iter().map(|page| page.id).collect()
    }

    pub fn state_id(&self) -> Option<BlockId> {
        self.state.as_ref().map(|state| state.id)
    }
}

//! What the model remembers of a sequence, in blocks that sequences and the prefix cache share.

use std::cell::Cell;
use std::rc::Rc;

use strata_kernels::{BlockId, BlockKind};

use crate::backend::Runner;

/// Hands out a runner's blocks, and counts them.
pub struct Memory {
    pub runner: Rc<dyn Runner>,
    pub used_bytes: Cell<usize>,
}

/// A block that is freed when its last holder lets go.
pub struct Block {
    pub id: BlockId,
    pub bytes: usize,
    memory: Rc<Memory>,
}

impl Memory {
    pub fn allocate(self: &Rc<Self>, kind: BlockKind) -> Option<Rc<Block>> {
        let (id, bytes) = (self.runner.allocate(kind)?, self.runner.block_bytes(kind));
        self.used_bytes.update(|used| used + bytes);
        Some(Rc::new(Block { id, bytes, memory: self.clone() }))
    }

    pub fn is_recurrent(&self) -> bool {
        self.runner.block_bytes(BlockKind::State) > 0
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.memory.used_bytes.update(|used| used - self.bytes);
        self.memory.runner.free(self.id);
    }
}

/// The first `len` tokens of a sequence, computed. Only the sequence that allocated a page writes to it, and only past
/// `len`, so sharing is safe.
#[derive(Clone, Default)]
pub struct Context {
    pub len: usize,
    pub pages: Vec<Rc<Block>>,
    /// A recurrent model's state after exactly `len` tokens.
    pub state: Option<Rc<Block>>,
}

impl Context {
    pub fn table(&self) -> Vec<BlockId> {
        self.pages.iter().map(|page| page.id).collect()
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Rc<Block>> {
        self.pages.iter().chain(&self.state)
    }
}

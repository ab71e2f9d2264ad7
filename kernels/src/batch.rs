//! The tokens of one forward pass, and the memory in which their sequences keep what came before.

use std::ops::Range;

pub const PAGE_TOKENS: usize = 32;
/// The keys that a sparse layer selects or drops together.
pub const INDEX_BLOCK: usize = 4;

/// Names memory that a [`Device`](crate::Device) has allocated.
pub type BlockId = u32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BlockKind {
    /// Keys and values of [`PAGE_TOKENS`] tokens, for all layers.
    Page,
    /// What all recurrent layers remember of a running sequence.
    State,
    /// A copy of a state that is not computed with, and so need not be in VRAM.
    Snapshot,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KvType {
    F32,
    F16,
    /// With an f32 scale for each token's key and value in each head.
    Int8,
}

/// The sizes of a model's pages and states. The order inside a head is each device's own.
#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub kv: KvType,
    pub attention_layers: usize,
    pub kv_heads: usize,
    /// A multiple of 32.
    pub head_dim: usize,
    /// The length of a sparse layer's index key, or 0.
    pub index_dim: usize,
    pub state_floats: usize,
}

impl Layout {
    /// Keys, values, then any scales.
    pub(crate) fn head_bytes(&self) -> usize {
        let token_bytes = match self.kv {
            KvType::F32 => 4 * self.head_dim,
            KvType::F16 => 2 * self.head_dim,
            KvType::Int8 => self.head_dim + 4,
        };
        2 * PAGE_TOKENS * token_bytes
    }

    fn layer_bytes(&self) -> usize {
        self.kv_heads * self.head_bytes() + PAGE_TOKENS / INDEX_BLOCK * self.index_dim * 4
    }

    pub(crate) fn head_offset(&self, layer: usize, head: usize) -> usize {
        layer * self.layer_bytes() + head * self.head_bytes()
    }

    pub(crate) fn index_offset(&self, layer: usize) -> usize {
        self.head_offset(layer, self.kv_heads)
    }

    pub fn bytes(&self, kind: BlockKind) -> usize {
        match kind {
            BlockKind::Page => self.attention_layers * self.layer_bytes(),
            BlockKind::State | BlockKind::Snapshot => 4 * self.state_floats,
        }
    }
}

/// Consecutive tokens of one sequence.
#[derive(Debug, Clone)]
pub(crate) struct Run {
    pub rows: Range<usize>,
    /// The first row's place in its sequence.
    pub position: usize,
    /// Where the sequence's page table is in [`Batch::pages`].
    pub pages: Range<usize>,
    pub state: Option<BlockId>,
    /// A token also sees those after it.
    pub bidirectional: bool,
}

impl Run {
    pub fn position_of(&self, row: usize) -> usize {
        self.position + row - self.rows.start
    }

    /// The position of the latest token that the row attends to.
    pub fn last_seen(&self, row: usize) -> usize {
        self.position_of(if self.bidirectional { self.rows.end - 1 } else { row })
    }
}

/// Every buffer of a pass has a row for each token of the batch.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    pub(crate) runs: Vec<Run>,
    pub(crate) pages: Vec<BlockId>,
    /// The rows whose logits are wanted.
    pub(crate) outputs: Vec<u32>,
}

impl Batch {
    /// The patches of one image, which all see each other.
    pub fn image(patches: usize, pages: &[BlockId]) -> Self {
        let mut batch = Self::default();
        batch.push(0..patches, pages.iter().copied(), None, 0);
        batch.runs[0].bidirectional = true;
        batch
    }

    pub fn clear(&mut self) {
        self.runs.clear();
        self.pages.clear();
        self.outputs.clear();
    }

    /// Adds a sequence's tokens at these positions. The last `outputs` of them get logits.
    pub fn push(
        &mut self,
        positions: Range<usize>,
        pages: impl IntoIterator<Item = BlockId>,
        state: Option<BlockId>,
        outputs: usize,
    ) {
        let rows = self.rows()..self.rows() + positions.len();
        let table = self.pages.len()..self.pages.len() + positions.end.div_ceil(PAGE_TOKENS);
        self.pages.extend(pages.into_iter().take(table.len()));
        assert!(self.pages.len() == table.end && !rows.is_empty() && outputs <= rows.len());
        self.outputs.extend((rows.end - outputs..rows.end).map(|row| row as u32));
        self.runs.push(Run { rows, position: positions.start, pages: table, state, bidirectional: false });
    }

    pub fn rows(&self) -> usize {
        self.runs.last().map_or(0, |run| run.rows.end)
    }

    pub fn has_outputs(&self) -> bool {
        !self.outputs.is_empty()
    }

    /// The length of the longest sequence, this batch included.
    pub(crate) fn longest(&self) -> usize {
        self.runs.iter().map(|run| run.position + run.rows.len()).max().unwrap_or(0)
    }

    pub(crate) fn run_of(&self, row: usize) -> &Run {
        &self.runs[self.runs.partition_point(|run| run.rows.end <= row)]
    }

    pub(crate) fn table(&self, run: &Run) -> &[BlockId] {
        &self.pages[run.pages.clone()]
    }
}

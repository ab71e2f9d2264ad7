//! What layers keep of a sequence, and where that lies in its pages and its recurrent state.

use std::ops::Range;

use crate::PAGE_TOKENS;

/// The keys that a sparse layer selects or drops together.
pub const INDEX_BLOCK: usize = 4;
pub(crate) const PAGE_BLOCKS: usize = PAGE_TOKENS / INDEX_BLOCK;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BlockKind {
    /// Keys and values of [`PAGE_TOKENS`] tokens, for all layers.
    Page,
    /// What all recurrent layers keep of a running sequence.
    State,
    /// A page for the layer that drafts tokens, which sees only a sequence's end.
    MtpPage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KvType {
    F32,
    F16,
    /// With an f32 scale for each token's key and value in each head.
    Int8,
}

/// What one layer asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheSpec {
    /// Keys and values, in pages. `dim` is a multiple of 32.
    Kv { heads: usize, dim: usize },
    /// An f32 key for each [`INDEX_BLOCK`] of tokens, in pages.
    IndexKeys { dim: usize },
    /// A part of the recurrent state.
    State { floats: usize },
}

/// A layer's part of every page, or of the state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheId {
    spec: CacheSpec,
    kv_type: KvType,
    block: BlockKind,
    /// In bytes.
    offset: usize,
}

/// The sizes of the blocks of a model, or of some of its layers.
#[derive(Debug, Clone, Copy)]
pub struct CacheLayout {
    kv_type: KvType,
    /// By [`BlockKind`]: where its part of the model's block starts and ends.
    starts: [usize; 3],
    ends: [usize; 3],
}

impl CacheLayout {
    pub fn new(kv_type: KvType) -> Self {
        Self { kv_type, starts: [0; 3], ends: [0; 3] }
    }

    pub fn kv_type(&self) -> KvType {
        self.kv_type
    }

    /// Makes room after all that was added before.
    pub fn add(&mut self, spec: CacheSpec) -> CacheId {
        self.add_to(BlockKind::Page, spec)
    }

    /// With pages of this kind.
    pub fn add_to(&mut self, pages: BlockKind, spec: CacheSpec) -> CacheId {
        let block = if let CacheSpec::State { .. } = spec { BlockKind::State } else { pages };
        let id = CacheId { spec, kv_type: self.kv_type, block, offset: self.ends[block as usize] };
        let bytes = match spec {
            CacheSpec::Kv { .. } => id.kv().bytes().len(),
            CacheSpec::IndexKeys { dim } => PAGE_BLOCKS * dim * 4,
            CacheSpec::State { floats } => floats.next_multiple_of(16).saturating_mul(4),
        };
        self.ends[block as usize] = id.offset.saturating_add(bytes);
        id
    }

    /// Of what was added after `earlier` was copied from it.
    pub fn since(self, earlier: Self) -> Self {
        Self { starts: earlier.ends, ..self }
    }

    pub fn bytes(&self, kind: BlockKind) -> usize {
        self.ends[kind as usize] - self.starts[kind as usize]
    }

    /// From a place in the whole model's block to the place in one of this layout.
    pub(crate) fn own(&self, id: CacheId) -> CacheId {
        CacheId { offset: id.offset - self.starts[id.block as usize], ..id }
    }
}

/// An operation that is given another kind of cache than its own panics here.
impl CacheId {
    pub(crate) fn kv(self) -> KvCache {
        let CacheSpec::Kv { heads, dim } = self.spec else { panic!("{self:?} holds no keys and values") };
        KvCache { kv_type: self.kv_type, heads, dim, offset: self.offset }
    }

    pub(crate) fn index_keys(self) -> IndexCache {
        let CacheSpec::IndexKeys { dim } = self.spec else { panic!("{self:?} holds no index keys") };
        IndexCache { dim, offset: self.offset }
    }

    /// The place of a state that has this many floats.
    pub(crate) fn state(self, floats: usize) -> Range<usize> {
        assert_eq!(self.spec, CacheSpec::State { floats });
        self.offset / 4..self.offset / 4 + floats
    }
}

/// One head after the other. The order inside a head is each device's own.
#[derive(Clone, Copy)]
pub(crate) struct KvCache {
    pub kv_type: KvType,
    pub heads: usize,
    pub dim: usize,
    pub offset: usize,
}

impl KvCache {
    /// Keys, values, then any scales.
    pub fn head_bytes(&self) -> usize {
        let token_bytes = match self.kv_type {
            KvType::F32 => 4 * self.dim,
            KvType::F16 => 2 * self.dim,
            KvType::Int8 => self.dim + 4,
        };
        2 * PAGE_TOKENS * token_bytes
    }

    pub fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.heads * self.head_bytes()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct IndexCache {
    pub dim: usize,
    pub offset: usize,
}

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
    /// In bytes in a page, and in floats in a state.
    offset: usize,
}

/// The sizes of a model's pages and states.
#[derive(Debug, Clone, Copy)]
pub struct CacheLayout {
    kv_type: KvType,
    page_bytes: usize,
    state_floats: usize,
}

impl CacheLayout {
    pub fn new(kv_type: KvType) -> Self {
        Self { kv_type, page_bytes: 0, state_floats: 0 }
    }

    pub fn kv_type(&self) -> KvType {
        self.kv_type
    }

    /// Makes room after all that was added before.
    pub fn add(&mut self, spec: CacheSpec) -> CacheId {
        let offset = match spec {
            CacheSpec::Kv { .. } | CacheSpec::IndexKeys { .. } => self.page_bytes,
            CacheSpec::State { .. } => self.state_floats,
        };
        let id = CacheId { spec, kv_type: self.kv_type, offset };
        match spec {
            CacheSpec::Kv { .. } => self.page_bytes = id.kv().bytes().end,
            CacheSpec::IndexKeys { dim } => self.page_bytes += PAGE_BLOCKS * dim * 4,
            CacheSpec::State { floats } => self.state_floats = offset.saturating_add(floats.next_multiple_of(16)),
        }
        id
    }

    pub fn bytes(&self, kind: BlockKind) -> usize {
        match kind {
            BlockKind::Page => self.page_bytes,
            BlockKind::State => 4 * self.state_floats,
        }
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
        self.offset..self.offset + floats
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

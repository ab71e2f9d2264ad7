//! What layers keep of a sequence, and where that lies in its pages and its recurrent state.

use std::ops::Range;

use crate::batch::{Run, WINDOW_SLACK};
use crate::{Batch, BlockId, PAGE_TOKENS};

/// The keys that a sparse layer selects or drops together.
pub const INDEX_BLOCK: usize = 4;
pub(crate) const PAGE_BLOCKS: usize = PAGE_TOKENS / INDEX_BLOCK;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BlockKind {
    /// Keys and values of [`PAGE_TOKENS`] tokens, for all layers.
    Page,
    /// What all recurrent and sliding layers keep of a running sequence.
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
    /// The same for only the latest `tokens`, in the state.
    Window { heads: usize, dim: usize, tokens: usize },
    /// A latent for each `ratio` tokens, a power of two, in pages. `dim` is a multiple of 32.
    Latents { dim: usize, ratio: usize },
    /// A latent for each of the latest `tokens`, in the state.
    LatentWindow { dim: usize, tokens: usize },
    /// An f32 key for each [`INDEX_BLOCK`] of tokens, in pages.
    IndexKeys { dim: usize },
    /// A part of the recurrent state.
    State { floats: usize },
}

impl CacheSpec {
    /// For people. `None` for the states of recurrences, of which a layer has several.
    pub fn describe(self) -> Option<String> {
        Some(match self {
            Self::Kv { .. } => "keys and values of every token".into(),
            Self::Window { tokens, .. } | Self::LatentWindow { tokens, .. } => format!("a window of {tokens} tokens"),
            Self::Latents { dim, ratio: 1 } => format!("latents of {dim} values"),
            Self::Latents { dim, ratio } => format!("latents of {dim} values for each {ratio} tokens"),
            Self::IndexKeys { .. } => "index keys".into(),
            Self::State { .. } => return None,
        })
    }

    /// It has one size, however long the sequence is.
    pub fn is_in_state(self) -> bool {
        matches!(self, Self::Window { .. } | Self::LatentWindow { .. } | Self::State { .. })
    }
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
        let block = if spec.is_in_state() { BlockKind::State } else { pages };
        let id = CacheId { spec, kv_type: self.kv_type, block, offset: self.ends[block as usize] };
        let bytes = match spec {
            CacheSpec::Kv { .. } | CacheSpec::Window { .. } => id.kv().bytes().len(),
            CacheSpec::Latents { .. } | CacheSpec::LatentWindow { .. } => id.latents().bytes().len(),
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
        let (heads, dim, window) = match self.spec {
            CacheSpec::Kv { heads, dim } => (heads, dim, None),
            CacheSpec::Window { heads, dim, tokens } => (heads, dim, Some(tokens)),
            _ => panic!("{self:?} holds no keys and values"),
        };
        KvCache { kv_type: self.kv_type, heads, dim, window, offset: self.offset }
    }

    pub(crate) fn latents(self) -> LatentCache {
        let (dim, ratio, window) = match self.spec {
            CacheSpec::Latents { dim, ratio } => (dim, ratio, None),
            CacheSpec::LatentWindow { dim, tokens } => (dim, 1, Some(tokens)),
            _ => panic!("{self:?} holds no latents"),
        };
        LatentCache { kv_type: self.kv_type, dim, ratio, window, offset: self.offset }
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

/// One head after the other. The order inside a head is each device's own. A window is a ring of such pages.
#[derive(Clone, Copy)]
pub(crate) struct KvCache {
    pub kv_type: KvType,
    pub heads: usize,
    pub dim: usize,
    pub window: Option<usize>,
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

    pub fn ring_pages(&self) -> Option<usize> {
        self.window.map(|tokens| (tokens - 1 + WINDOW_SLACK).div_ceil(PAGE_TOKENS))
    }

    /// In its block.
    pub fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.ring_pages().unwrap_or(1) * self.heads * self.head_bytes()
    }

    /// Where a head of one of the run's pages is.
    #[inline(always)]
    pub fn place(&self, batch: &Batch, run: &Run, page: usize, head: usize) -> (BlockId, Range<usize>) {
        let (block, earlier) = match self.ring_pages() {
            Some(pages) => (run.state(), page % pages * self.heads + head),
            None => (batch.table(run)[page], head),
        };
        let start = self.offset + earlier * self.head_bytes();
        (block, start..start + self.head_bytes())
    }
}

/// One latent after the other. It lies in the page of its last token, or in a ring.
#[derive(Clone, Copy)]
pub(crate) struct LatentCache {
    pub kv_type: KvType,
    pub dim: usize,
    pub ratio: usize,
    pub window: Option<usize>,
    pub offset: usize,
}

impl LatentCache {
    /// Int8 is followed by its scale, and by what aligns the next.
    pub fn entry_bytes(&self) -> usize {
        match self.kv_type {
            KvType::F32 => 4 * self.dim,
            KvType::F16 => 2 * self.dim,
            KvType::Int8 => self.dim + 16,
        }
    }

    /// The latents in one block.
    pub fn slots(&self) -> usize {
        self.window.map_or(PAGE_TOKENS.div_ceil(self.ratio), |tokens| tokens - 1 + WINDOW_SLACK)
    }

    pub fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.slots() * self.entry_bytes()
    }

    /// Where the latent of the run's token at this position is.
    pub fn place(&self, batch: &Batch, run: &Run, position: usize) -> (BlockId, Range<usize>) {
        let last = position | (self.ratio - 1);
        let block = if self.window.is_some() { run.state() } else { batch.table(run)[last / PAGE_TOKENS] };
        let start = self.offset + position / self.ratio % self.slots() * self.entry_bytes();
        (block, start..start + self.entry_bytes())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct IndexCache {
    pub dim: usize,
    pub offset: usize,
}

//! The bytes of a few rows, read so that each vector lane holds one row.
//!
//! Rows as GGUF stores them are transposed while they are read. Where nothing else needs that layout, a *band* of rows
//! is packed once instead: the same bytes, with every word of a block beside that word of the panel's other rows. The
//! words are dealt out to a few long streams, because a core reads several places in memory faster than one.

use std::marker::PhantomData;
use std::ops::Range;

use super::Visitor;
use super::block::{Block, GROUP, Group, NIBBLES, Sink, eight};
use crate::simd::{Element, Simd, TO_L1, Words, prefetch};

const STREAMS: usize = 4;
/// How far ahead each stream is asked for.
const AHEAD_BYTES: usize = 1536;

/// Rows in the layout of [`Panel`], or as stored.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Stored(&'a [u8]),
    Packed { band: &'a [u8], row_bytes: usize, panel: usize },
}

/// One block in each of `S::LANES` rows. Offsets count bytes from the block's start.
pub(crate) struct Panel<S, B> {
    pub simd: S,
    /// Known when compiling, as everything here is inlined.
    packed: bool,
    /// As stored, only the first is used, for the block in the first row. Packed, the last is for the bytes that do not
    /// fill a word.
    starts: [*const u8; STREAMS + 1],
    row_bytes: usize,
    block: PhantomData<B>,
}

/// A block's bytes in each stream, and then those that are left over.
const fn shares<B: Block>() -> [usize; STREAMS + 1] {
    let mut shares = [0; STREAMS + 1];
    let mut word = 0;
    while word < B::BYTES / 4 {
        shares[word % STREAMS] += 4;
        word += 1;
    }
    shares[STREAMS] = B::BYTES % 4;
    shares
}

/// Where a block's whole words start, and where its other bytes do.
const fn parts<B: Block>() -> (usize, usize) {
    if B::SCALE_AT == 0 { (B::BYTES % 4, 0) } else { (0, B::BYTES / 4 * 4) }
}

/// For each stream of a band, where the `index`th block of `lanes` rows starts.
#[inline(always)]
fn places<B: Block>(band_bytes: usize, lanes: usize, index: usize) -> [usize; STREAMS + 1] {
    let mut places = const { shares::<B>() };
    let mut start = 0;
    for place in &mut places {
        let share = *place;
        *place = start + index * lanes * share;
        start += band_bytes / B::BYTES * share;
    }
    places
}

/// Calls `visit` for each piece of a panel's rows, with where the pieces are in the band, where one is in its stored
/// row, and its length.
#[inline(always)]
fn each_piece<B: Block>(
    band_bytes: usize,
    row_bytes: usize,
    lanes: usize,
    panel: usize,
    mut visit: impl FnMut(usize, usize, usize),
) {
    let (words, rest) = parts::<B>();
    let blocks = row_bytes / B::BYTES;
    for block in 0..blocks {
        let places = places::<B>(band_bytes, lanes, panel * blocks + block);
        for word in 0..B::BYTES / 4 {
            visit(places[word % STREAMS] + word / STREAMS * 4 * lanes, block * B::BYTES + words + 4 * word, 4);
        }
        if !B::BYTES.is_multiple_of(4) {
            visit(places[STREAMS], block * B::BYTES + rest, B::BYTES % 4);
        }
    }
}

/// Reorders a band of whole panels.
pub(crate) struct Pack<'a> {
    pub band: &'a mut [u8],
    pub row_bytes: usize,
    pub lanes: usize,
}

impl Visitor for Pack<'_> {
    type Output = ();

    fn float<E: Element>(self) {}

    fn block<B: Block>(self) {
        let Self { band, row_bytes, lanes } = self;
        for (panel, rows) in band.to_vec().chunks_exact(lanes * row_bytes).enumerate() {
            each_piece::<B>(
                band.len(),
                row_bytes,
                lanes,
                panel,
                #[inline(always)]
                |to, from, len| {
                    assert!(from + len <= row_bytes);
                    for (lane, piece) in band[to..][..lanes * len].chunks_exact_mut(len).enumerate() {
                        // SAFETY: `rows` has a row for each lane, and the piece lies inside it.
                        piece.copy_from_slice(unsafe {
                            rows.get_unchecked(lane * row_bytes + from..lane * row_bytes + from + len)
                        });
                    }
                },
            );
        }
    }
}

/// Takes one row out of a packed band, as it was stored.
pub(crate) struct Restore<'a> {
    pub band: &'a [u8],
    pub lanes: usize,
    pub row: usize,
    pub stored: &'a mut [u8],
}

impl Visitor for Restore<'_> {
    type Output = ();

    fn float<E: Element>(self) {}

    fn block<B: Block>(self) {
        let Self { band, lanes, row, stored } = self;
        each_piece::<B>(band.len(), stored.len(), lanes, row / lanes, |from, to, len| {
            stored[to..][..len].copy_from_slice(&band[from + row % lanes * len..][..len]);
        });
    }
}

impl<S: Simd, B: Block> Panel<S, B> {
    /// Unpacks some groups, which must be whole blocks, of `S::LANES` rows.
    #[inline(always)]
    pub fn unpack(simd: S, source: Source, groups: Range<usize>, sink: &mut impl Sink<S>) {
        let blocks = groups.start * GROUP / B::WEIGHTS..groups.end * GROUP / B::WEIGHTS;
        let (mut starts, steps, row_bytes) = match source {
            Source::Stored(rows) => {
                ([rows[blocks.start * B::BYTES..].as_ptr(); _], [B::BYTES; _], rows.len() / S::LANES)
            }
            Source::Packed { band, row_bytes, panel } => {
                assert!(row_bytes.is_multiple_of(B::BYTES) && (panel + 1) * S::LANES * row_bytes <= band.len());
                let places = places::<B>(band.len(), S::LANES, panel * (row_bytes / B::BYTES) + blocks.start);
                let mut starts = [band.as_ptr(); _];
                let mut steps = const { shares::<B>() };
                for stream in 0..=STREAMS {
                    starts[stream] = starts[stream].wrapping_add(places[stream]);
                    steps[stream] *= S::LANES;
                }
                (starts, steps, row_bytes)
            }
        };
        assert!(blocks.end <= row_bytes / B::BYTES);
        for _ in blocks {
            let block =
                Self { simd, packed: matches!(source, Source::Packed { .. }), starts, row_bytes, block: PhantomData };
            if block.packed {
                B::unpack(block, &mut Paced { sink, ahead: starts, block: PhantomData::<B> })
            } else {
                B::unpack(block, sink)
            }
            for stream in 0..=STREAMS {
                starts[stream] = starts[stream].wrapping_add(steps[stream]);
            }
        }
    }

    #[inline(always)]
    fn packed_place(&self, offset: usize) -> *const u8 {
        let word = (offset - parts::<B>().0) / 4;
        assert!(offset % 4 == parts::<B>().0);
        self.starts[word % STREAMS].wrapping_add(word / STREAMS * 4 * S::LANES)
    }

    #[inline(always)]
    fn packed_word(&self, offset: usize) -> S::U {
        // SAFETY: the word is one of the block's, and `unpack` made sure that the band has the block.
        unsafe { self.simd.widen::<4>(self.packed_place(offset)) }
    }

    /// The words of `table` that four bytes name.
    #[inline(always)]
    pub fn gather(&self, offset: usize, table: &[u32; 256]) -> [S::U; 4] {
        assert!(offset + 4 <= B::BYTES);
        // SAFETY: as in `packed_word` and `quad`.
        unsafe {
            if self.packed {
                self.simd.gather(self.packed_place(offset), 4, table)
            } else {
                self.simd.gather(self.starts[0].add(offset), self.row_bytes, table)
            }
        }
    }

    #[inline(always)]
    pub fn quad(&self, offset: usize) -> [S::U; 4] {
        assert!(offset + 16 <= B::BYTES);
        if self.packed {
            return [
                self.packed_word(offset),
                self.packed_word(offset + 4),
                self.packed_word(offset + 8),
                self.packed_word(offset + 12),
            ];
        }
        // SAFETY: the bytes are inside the block, and `unpack` made sure that each row has it.
        unsafe { self.simd.quad(self.starts[0].add(offset), self.row_bytes) }
    }

    #[inline(always)]
    pub fn octet(&self, offset: usize) -> [S::U; 8] {
        let [a, b, c, d] = self.quad(offset);
        let [e, f, g, h] = self.quad(offset + 16);
        [a, b, c, d, e, f, g, h]
    }

    /// 16 bytes that hold weights 0 to 15 in their low nibbles, and 16 to 31 in their high ones.
    #[inline(always)]
    pub fn nibbles(&self, offset: usize) -> [S::U; 8] {
        let bytes = self.quad(offset);
        eight!(|j| (bytes[j % 4] >> (j / 4 * 4)) & NIBBLES)
    }

    /// The one or two bytes that are not part of a word, in each lane's lowest. They are the block's scale.
    #[inline(always)]
    pub fn scale_bits(&self) -> S::U {
        assert!(B::BYTES % 4 > 0);
        if !self.packed {
            return if B::SCALE_AT == 0 { self.quad(0)[0] } else { self.quad(B::BYTES - 16)[3] >> 16 };
        }
        let from = self.starts[STREAMS];
        prefetch::<TO_L1>(from.wrapping_add(AHEAD_BYTES / 4), 1);
        // SAFETY: as in `packed_word`.
        unsafe { if B::BYTES % 4 == 1 { self.simd.widen::<1>(from) } else { self.simd.widen::<2>(from) } }
    }

    #[inline(always)]
    pub fn scale(&self) -> S::F {
        self.scale_bits().half()
    }
}

/// Prefetches each stream in order, a step for each group. A format's own reads come in bursts, and out of order.
struct Paced<'a, K, B> {
    sink: &'a mut K,
    ahead: [*const u8; STREAMS + 1],
    block: PhantomData<B>,
}

impl<S: Simd, K: Sink<S>, B: Block> Sink<S> for Paced<'_, K, B> {
    #[inline(always)]
    fn take(&mut self, group: Group<S>) {
        for stream in 0..STREAMS {
            let step = S::LANES * const { shares::<B>() }[stream] * GROUP / B::WEIGHTS;
            prefetch::<TO_L1>(self.ahead[stream].wrapping_add(AHEAD_BYTES), step);
            self.ahead[stream] = self.ahead[stream].wrapping_add(step);
        }
        self.sink.take(group);
    }
}

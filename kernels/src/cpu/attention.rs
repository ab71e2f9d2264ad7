//! Attention over keys and values in pages or in a window. A token of a sparse layer has a context of its own: the
//! blocks that it selects, gathered into pages.

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

use half::f16;

use super::blocks::Blocks;
use super::kv::{Head, KvElement};
use super::math::tiles;
use super::pool::Disjoint;
use super::rows::View;
use super::select::Selection;
use super::spans::{Reading, merge_spans, normalize};
use super::{Cpu, Rows};
use crate::batch::Run;
use crate::cache::{KvCache, PAGE_BLOCKS};
use crate::simd::{Floats, Isa, MAX_LANES, Simd, TO_L1, prefetch, with_simd};
use crate::{Batch, INDEX_BLOCK, KvType, PAGE_TOKENS, Softmax};

const SPAN_PAGES: usize = 8;
const SPAN_TOKENS: usize = SPAN_PAGES * PAGE_TOKENS;
/// About as many queries as share one reading of a span.
const UNIT_QUERIES: usize = 32;

/// The queries of a few tokens that read one KV head.
struct Unit<'a> {
    run: &'a Run,
    rows: Range<usize>,
    head: usize,
    window: Option<usize>,
    /// For a single token that leaves some out.
    selection: Option<&'a Selection>,
}

impl Unit<'_> {
    /// The tokens in the row's context.
    #[inline(always)]
    fn seen(&self, row: usize) -> usize {
        match self.selection {
            Some(selection) => selection.tokens(self.run.position_of(row)),
            None => self.run.last_seen(row) + 1,
        }
    }

    fn pages(&self) -> usize {
        self.seen(self.rows.end - 1).div_ceil(PAGE_TOKENS)
    }

    /// Of those, the ones that have left its window.
    #[inline(always)]
    fn forgotten(&self, row: usize) -> usize {
        self.window.map_or(0, |window| self.seen(row).saturating_sub(window))
    }

    fn spans(&self) -> Range<usize> {
        self.forgotten(self.rows.start) / SPAN_TOKENS..self.pages().div_ceil(SPAN_PAGES)
    }

    /// A bit for each token of the page that the row may see.
    #[inline(always)]
    fn visible(&self, row: usize, page: usize) -> u32 {
        let before = |end: usize| ((1u64 << end.saturating_sub(page * PAGE_TOKENS).min(PAGE_TOKENS)) - 1) as u32;
        before(self.seen(row)) & !before(self.forgotten(row))
    }
}

struct Attention<'a> {
    isa: Isa,
    cache: KvCache,
    batch: &'a Batch,
    blocks: &'a Blocks,
    queries: View<'a>,
    /// Query heads for each KV head.
    group: usize,
    scale: f32,
    selection: Option<&'a Selection>,
}

impl Cpu {
    pub(super) fn attention(&self, cache: KvCache, [q, k, v]: [&Rows; 3], softmax: Softmax<Self>) -> Rows {
        let Softmax { scale, sinks, selection } = softmax;
        let batch = &*self.batch.borrow();
        let group = q.width() / (cache.heads * cache.dim);
        let mut out = Rows::new(q.rows(), q.width());
        let heads = Disjoint::new(out.values_mut());
        for slice in batch.slices(cache.window.is_some()) {
            self.store_kv(cache, k, v, slice.clone());
            if cache.window.is_some() {
                self.save_window(cache.bytes(), &slice);
            }
            let blocks = &*self.blocks.borrow();
            let work = Attention { isa: self.isa, cache, batch, blocks, queries: q.view(), group, scale, selection };
            let units = work.units(&slice);
            let reading = |unit: &Unit| Reading { queries: unit.rows.len() * group, spans: unit.spans() };
            merge_spans(
                self,
                &Vec::from_iter(units.iter().map(reading)),
                cache.dim,
                &|unit, span, partial| work.span(&units[unit], span, partial),
                &|unit, merged| work.finish(&units[unit], merged, sinks, &heads),
            );
        }
        out
    }

    /// Copies these bytes of each state that is to be saved within the slice. They hold its later tokens too, which a
    /// sequence that goes on from there overwrites.
    pub(super) fn save_window(&self, bytes: Range<usize>, slice: &Range<usize>) {
        for [state, saved] in self.batch.borrow().saves_in(slice) {
            self.blocks.borrow_mut().copy(state, saved, bytes.clone());
        }
    }
}

impl<'a> Attention<'a> {
    fn units(&self, slice: &Range<usize>) -> Vec<Unit<'a>> {
        let step = UNIT_QUERIES.div_ceil(self.group);
        let window = self.cache.window;
        let first_sparse = self.selection.map_or(usize::MAX, Selection::first_sparse_position);
        let mut units = Vec::new();
        for run in &self.batch.runs {
            let rows = run.rows_in(slice);
            if rows.is_empty() {
                continue;
            }
            let dense_end = rows.start + first_sparse.saturating_sub(run.position_of(rows.start)).min(rows.len());
            for head in 0..self.cache.heads {
                for row in dense_end..rows.end {
                    units.push(Unit { run, rows: row..row + 1, head, window, selection: self.selection });
                }
                // The latest tokens have the most to do, so they go first.
                for start in (rows.start..dense_end).step_by(step).rev() {
                    units.push(Unit { run, rows: start..dense_end.min(start + step), head, window, selection: None });
                }
            }
        }
        units
    }

    fn finish(&self, unit: &Unit, merged: &[f32], sinks: Option<&Vec<f32>>, out: &Disjoint<f32>) {
        let dim = self.cache.dim;
        for (query, merged) in merged.chunks_exact(dim + 2).enumerate() {
            let (row, column) = self.place(unit, query);
            // SAFETY: each query belongs to one unit.
            let out = unsafe { out.part(row * self.queries.width + column, dim) };
            normalize(merged, sinks.map(|sinks| sinks[column / dim]), out);
        }
    }

    /// The row and first column of a unit's query.
    fn place(&self, unit: &Unit, query: usize) -> (usize, usize) {
        (unit.rows.start + query / self.group, (unit.head * self.group + query % self.group) * self.cache.dim)
    }

    fn span(&self, unit: &Unit, span: usize, partial: &mut [f32]) {
        with_simd!(self.isa, |simd| match self.cache.kv_type {
            KvType::F32 => self.span_as::<_, f32>(simd, unit, span, partial),
            KvType::F16 => self.span_as::<_, f16>(simd, unit, span, partial),
            KvType::Int8 => self.span_as::<_, i8>(simd, unit, span, partial),
        });
    }

    /// The unit's head in a page of its sequence.
    #[inline(always)]
    fn head<E: KvElement>(&self, unit: &Unit, page: usize) -> Head<'a, E> {
        let (block, place) = self.cache.place(self.batch, unit.run, page, unit.head);
        Head::new(&self.blocks.get(block)[place], self.cache.dim)
    }

    /// These pages of a sparse token's context, a head to a row.
    fn gather<E: KvElement>(&self, unit: &Unit, selection: &Selection, pages: Range<usize>) -> Rows {
        let row = unit.rows.start;
        let selected = &selection.blocks(row)[..unit.seen(row).div_ceil(INDEX_BLOCK)];
        let mut gathered = Rows::new(pages.len(), self.cache.head_bytes() / 4);
        let heads = bytemuck::cast_slice_mut(gathered.values_mut()).chunks_exact_mut(self.cache.head_bytes());
        for (head, blocks) in heads.zip(selected.chunks(PAGE_BLOCKS).skip(pages.start)) {
            // A stale value could be a NaN, which a weight of zero does not hide.
            if blocks.len() < PAGE_BLOCKS {
                head.fill(0);
            }
            for (place, &block) in blocks.iter().enumerate() {
                let block = block as usize;
                self.head::<E>(unit, block / PAGE_BLOCKS).copy_block(block % PAGE_BLOCKS, head, place);
            }
        }
        gathered
    }

    fn span_as<S: Simd, E: KvElement>(&self, simd: S, unit: &Unit, span: usize, partial: &mut [f32]) {
        let dim = self.cache.dim;
        let pages_of = |span: usize| span * SPAN_PAGES..unit.pages().min((span + 1) * SPAN_PAGES);
        let mut heads = [None; SPAN_PAGES];
        let mut next_keys = [std::ptr::null(); SPAN_PAGES];
        let gathered = unit.selection.map(|selection| self.gather::<E>(unit, selection, pages_of(span)));
        if let Some(gathered) = &gathered {
            for (head, values) in heads.iter_mut().zip(gathered.values().chunks_exact(gathered.width())) {
                *head = Some(Head::<E>::new(bytemuck::cast_slice(values), dim));
            }
        } else {
            for (head, number) in heads.iter_mut().zip(pages_of(span)) {
                *head = Some(self.head(unit, number));
            }
            for (keys, number) in next_keys.iter_mut().zip(pages_of(span + 1)) {
                *keys = self.head::<E>(unit, number).keys.as_ptr();
            }
        }
        let mut queries = Rows::new(S::TILE, dim);
        let mut weights = Rows::new(S::TILE, SPAN_TOKENS);
        tiles!(unit.rows.len() * self.group, S::TILE, |first, R| {
            let places: [_; R] = std::array::from_fn(|query| self.place(unit, first + query));
            let queries: &mut [Factors<R>] = bytemuck::cast_slice_mut(&mut queries.values_mut()[..R * dim]);
            for (query, (row, column)) in places.into_iter().enumerate() {
                let parts = self.queries.row(row)[column..][..dim].as_chunks().0;
                for (queries, part) in queries.iter_mut().zip(parts) {
                    queries[query] = *part;
                }
            }
            let mut pages = [None; SPAN_PAGES];
            let mut count = 0;
            for (number, &head) in pages_of(span).zip(heads.iter().flatten()) {
                let mut visible = [u32::MAX; R];
                if unit.visible(places[0].0, number) & unit.visible(places[R - 1].0, number) != u32::MAX {
                    visible = places.map(|(row, _)| unit.visible(row, number));
                }
                if visible != [0; R] {
                    pages[count] = Some((head, visible));
                    count += 1;
                }
            }
            let weights = bytemuck::cast_slice_mut(&mut weights.values_mut()[..R * SPAN_TOKENS]);
            let partial = &mut partial[first * (dim + 2)..][..R * (dim + 2)];
            simd.run(
                #[inline(always)]
                || {
                    attend_span(
                        simd,
                        queries,
                        &pages,
                        self.scale * LOG2_E,
                        (first == 0).then_some(&next_keys),
                        weights,
                        partial,
                    )
                },
            );
        });
    }
}

/// For each of `R` queries, 32 of its elements or a page's scores.
type Factors<const R: usize> = [[f32; PAGE_TOKENS]; R];
type SpanPages<'a, E, const R: usize> = [Option<(Head<'a, E>, [u32; R])>; SPAN_PAGES];

/// `scale` gives scores as powers of two. The first queries to read a span get `next_keys`, and prefetch: this span's
/// values while they read its keys, and the next span's keys while they read the values.
#[inline(always)]
fn attend_span<S: Simd, E: KvElement, const R: usize>(
    simd: S,
    queries: &[Factors<R>],
    pages: &SpanPages<E, R>,
    scale: f32,
    next_keys: Option<&[*const E; SPAN_PAGES]>,
    weights: &mut [Factors<R>],
    partial: &mut [f32],
) {
    let dim = PAGE_TOKENS * queries.len();
    let zero = [[simd.floats(0.0); 2]; R];
    for (page, ((head, _), scores)) in pages.iter().flatten().zip(&mut *weights).enumerate() {
        let next = pages.get(page + 1).and_then(Option::as_ref).map_or(head.values, |(next, _)| next.keys);
        for token in (0..PAGE_TOKENS).step_by(2 * S::LANES) {
            let mut sums = zero;
            for (start, queries) in (0..).step_by(PAGE_TOKENS * PAGE_TOKENS).zip(queries) {
                let done = start + token * PAGE_TOKENS;
                let ahead = next_keys.map(|_| [head.values[done..].as_ptr(), next[done..].as_ptr()]);
                sums = accumulate(simd, sums, queries, &head.keys[start + token..], PAGE_TOKENS, ahead);
            }
            for (scores, sums) in scores.iter_mut().zip(sums) {
                sums[0].store(&mut scores[token..]);
                sums[1].store(&mut scores[token + S::LANES..]);
            }
        }
    }
    for query in 0..R {
        partial[query * (dim + 2) + dim..][..2].copy_from_slice(&softmax(simd, pages, weights, query, scale));
    }
    for column in (0..dim).step_by(2 * S::LANES) {
        let mut sums = zero;
        for (page, ((head, _), weights)) in pages.iter().flatten().zip(&*weights).enumerate() {
            let ahead = next_keys.map(|keys| keys[page]).filter(|keys| !keys.is_null());
            let ahead = ahead.map(|keys| [keys.wrapping_add(column * PAGE_TOKENS)]);
            sums = accumulate(simd, sums, weights, &head.values[column..], dim, ahead);
        }
        for (query, sums) in sums.into_iter().enumerate() {
            sums[0].store(&mut partial[query * (dim + 2) + column..]);
            sums[1].store(&mut partial[query * (dim + 2) + column + S::LANES..]);
        }
    }
}

/// Turns one query's scores into weights for the stored values. Returns the highest score and the sum of the weights.
#[inline(always)]
fn softmax<S: Simd, E: KvElement, const R: usize>(
    simd: S,
    pages: &SpanPages<E, R>,
    scores: &mut [Factors<R>],
    query: usize,
    scale: f32,
) -> [f32; 2] {
    let mut highest = simd.floats(f32::MIN);
    let mut lanes = [f32::MIN; MAX_LANES];
    for ((head, visible), scores) in pages.iter().flatten().zip(&mut *scores) {
        let scores = &mut scores[query];
        for (token, score) in scores.iter_mut().enumerate() {
            *score *= if E::SCALED { scale * head.scales[0][token] } else { scale };
        }
        if visible[query] != u32::MAX {
            for (token, score) in scores.iter_mut().enumerate() {
                *score = if visible[query] & (1 << token) != 0 { *score } else { f32::NEG_INFINITY };
            }
        }
        for scores in scores.chunks_exact(S::LANES) {
            highest = highest.max(simd.load_some::<1>(scores)[0]);
        }
    }
    highest.store(&mut lanes);
    let highest = super::math::highest(lanes);
    let mut sums = simd.floats(0.0);
    for ((head, _), scores) in pages.iter().flatten().zip(scores) {
        for (part, scores) in scores[query].chunks_exact_mut(S::LANES).enumerate() {
            let mut weights = simd.exp2(simd.load_some::<1>(scores)[0] - simd.floats(highest));
            sums = sums + weights;
            if E::SCALED {
                weights = weights * simd.load_some::<1>(&head.scales[1][part * S::LANES..])[0];
            }
            weights.store(scores);
        }
    }
    [highest * LN_2, sums.sum()]
}

/// `sums[r] += Σ factors[r][i] * rows[i * stride..]`, two vectors wide. Prefetches as much from each of `ahead`.
#[inline(always)]
fn accumulate<S: Simd, E: KvElement, const R: usize, const N: usize>(
    simd: S,
    mut sums: [[S::F; 2]; R],
    factors: &Factors<R>,
    rows: &[E],
    stride: usize,
    ahead: Option<[*const E; N]>,
) -> [[S::F; 2]; R] {
    assert!((PAGE_TOKENS - 1) * stride + 2 * S::LANES <= rows.len());
    #[allow(clippy::needless_range_loop)] // It indexes every row of `factors`.
    for i in 0..PAGE_TOKENS {
        if let Some(ahead) = ahead {
            for start in ahead {
                prefetch::<TO_L1>(start.wrapping_add(i * 2 * S::LANES).cast(), 2 * S::LANES * size_of::<E>());
            }
        }
        // SAFETY: the last row was checked above.
        let row =
            unsafe { [simd.load(rows.as_ptr().add(i * stride)), simd.load(rows.as_ptr().add(i * stride + S::LANES))] };
        for r in 0..R {
            let factor = simd.floats(factors[r][i]);
            sums[r] = [row[0].mul_add(factor, sums[r][0]), row[1].mul_add(factor, sums[r][1])];
        }
    }
    sums
}

//! Attention of all query heads to the same latents. Each token has a context of its own: its window, then what it sees
//! or selects of the pages.

use std::ops::Range;

use half::f16;

use super::blocks::Blocks;
use super::kv::KvElement;
use super::math::{exp, sum, tiles};
use super::matmul_float::{ROWS, tile};
use super::pool::Disjoint;
use super::rows::View;
use super::select::Selection;
use super::spans::{Reading, merge_spans, normalize};
use super::{Cpu, Rows};
use crate::cache::LatentCache;
use crate::simd::{Floats, Isa, Simd, with_simd};
use crate::{Batch, INDEX_BLOCK, KvType, Latents, Softmax};

const SPAN: usize = 128;

struct Attention<'a> {
    isa: Isa,
    batch: &'a Batch,
    blocks: &'a Blocks,
    window: Option<LatentCache>,
    paged: Option<LatentCache>,
    selection: Option<&'a Selection>,
    queries: View<'a>,
    dim: usize,
    value_dim: usize,
    scale: f32,
}

#[derive(Clone, Copy)]
struct Latent<'a> {
    bytes: &'a [u8],
    scale: f32,
}

impl Cpu {
    pub(super) fn latent_attention(
        &self,
        given: [Option<Latents<Self>>; 2],
        queries: &Rows,
        value_dim: usize,
        Softmax { scale, sinks, selection }: Softmax<Self>,
    ) -> Rows {
        let batch = &*self.batch.borrow();
        let given = given.map(|given| given.map(|given| (self.layout.own(given.cache).latents(), given.rows)));
        let [window, paged] = given.map(|given| given.map(|(cache, _)| cache));
        let dim = window.or(paged).expect("there is something to attend to").dim;
        let heads = queries.width() / dim;
        let mut out = Rows::new(queries.rows(), heads * value_dim);
        let outputs = Disjoint::new(out.values_mut());
        let queries = queries.view();
        for slice in batch.slices(window.is_some()) {
            for (cache, latents) in given.into_iter().flatten() {
                match cache.kv_type {
                    KvType::F32 => self.store_latents::<f32>(cache, latents.view(), slice.clone()),
                    KvType::F16 => self.store_latents::<f16>(cache, latents.view(), slice.clone()),
                    KvType::Int8 => self.store_latents::<i8>(cache, latents.view(), slice.clone()),
                }
            }
            if let Some(window) = window {
                self.save_window(window.bytes(), &slice);
            }
            let blocks = &*self.blocks.borrow();
            let work =
                Attention { isa: self.isa, batch, blocks, window, paged, selection, queries, dim, value_dim, scale };
            // The latest tokens have the most to do, so they go first.
            let rows = Vec::from_iter(slice.rev());
            let reading = |&row: &usize| Reading { queries: heads, spans: 0..work.len(row).div_ceil(SPAN) };
            let finish = |number: usize, merged: &[f32]| {
                for (head, merged) in merged.chunks_exact(value_dim + 2).enumerate() {
                    // SAFETY: each reading has its own row.
                    let out = unsafe { outputs.part((rows[number] * heads + head) * value_dim, value_dim) };
                    normalize(merged, sinks.map(|sinks| sinks[head]), out);
                }
            };
            let compute = |number: usize, span, partial: &mut [f32]| work.span(rows[number], span, partial);
            merge_spans(self, &Vec::from_iter(rows.iter().map(reading)), value_dim, &compute, &finish);
        }
        out
    }

    fn store_latents<E: KvElement>(&self, cache: LatentCache, latents: View, rows: Range<usize>) {
        let batch = self.batch.borrow();
        let mut blocks = self.blocks.borrow_mut();
        assert_eq!(latents.width, cache.dim);
        for row in rows {
            let run = batch.run_of(row);
            let position = run.position_of(row);
            if !(position + 1).is_multiple_of(cache.ratio) {
                continue;
            }
            let (block, place) = cache.place(&batch, run, position);
            let (elements, rest) = blocks.get_mut(block)[place].split_at_mut(cache.dim * size_of::<E>());
            let scale = E::encode(latents.row(row), bytemuck::cast_slice_mut(elements));
            if E::SCALED {
                rest[..4].copy_from_slice(&scale.to_ne_bytes());
            }
        }
    }
}

impl<'a> Attention<'a> {
    /// The tokens in the row's sequence up to its own, and how many of them are in its window.
    fn seen_and_recent(&self, row: usize) -> (usize, usize) {
        let seen = self.batch.run_of(row).position_of(row) + 1;
        (seen, self.window.and_then(|cache| cache.window).map_or(0, |tokens| tokens.min(seen)))
    }

    /// The latents in the row's context.
    fn len(&self, row: usize) -> usize {
        let (seen, recent) = self.seen_and_recent(row);
        let selected = self.selection.map_or(seen, |selection| seen.min(selection.tokens(seen - 1)));
        recent + self.paged.map_or(0, |cache| selected / cache.ratio)
    }

    fn latents<E: KvElement>(&self, row: usize, numbers: Range<usize>) -> Vec<Latent<'a>> {
        let run = self.batch.run_of(row);
        let (seen, recent) = self.seen_and_recent(row);
        let mut latents = Vec::with_capacity(SPAN);
        for number in numbers {
            let (block, place) = match (self.window, self.paged) {
                (Some(window), _) if number < recent => window.place(self.batch, run, seen - recent + number),
                (_, Some(paged)) => {
                    let mut token = (number - recent) * paged.ratio;
                    if let Some(selection) = self.selection {
                        token = selection.blocks(row)[token / INDEX_BLOCK] as usize * INDEX_BLOCK + token % INDEX_BLOCK;
                    }
                    paged.place(self.batch, run, token)
                }
                _ => unreachable!("the context ends before this"),
            };
            let (bytes, rest) = self.blocks.get(block)[place].split_at(self.dim * size_of::<E>());
            latents.push(Latent { bytes, scale: rest.first_chunk().map_or(1.0, |&scale| f32::from_ne_bytes(scale)) });
        }
        latents
    }

    fn span(&self, row: usize, span: usize, partial: &mut [f32]) {
        let kv_type = self.window.or(self.paged).expect("there is something to attend to").kv_type;
        with_simd!(self.isa, |simd| match kv_type {
            KvType::F32 => self.span_as::<_, f32>(simd, row, span, partial),
            KvType::F16 => self.span_as::<_, f16>(simd, row, span, partial),
            KvType::Int8 => self.span_as::<_, i8>(simd, row, span, partial),
        });
    }

    fn span_as<S: Simd, E: KvElement>(&self, simd: S, row: usize, span: usize, partial: &mut [f32]) {
        let latents = self.latents::<E>(row, span * SPAN..self.len(row).min((span + 1) * SPAN));
        let queries = self.queries.row(row);
        let heads = queries.len() / self.dim;
        let stride = self.value_dim + 2;
        let mut weights = Rows::new(heads, SPAN);
        let weights = weights.values_mut().as_chunks_mut::<SPAN>().0;
        simd.run(
            #[inline(always)]
            || {
                tiles!(heads, S::TILE / 2, |first, T| {
                    score::<S, E, T>(
                        simd,
                        &latents,
                        &queries[first * self.dim..][..T * self.dim],
                        &mut weights[first..],
                    );
                });
                for (weights, partial) in weights.iter_mut().zip(partial.chunks_exact_mut(stride)) {
                    partial[self.value_dim..].copy_from_slice(&softmax(&latents, weights, self.scale));
                }
                tiles!(heads, S::TILE, |first, T| {
                    let partial = &mut partial[first * stride..][..T * stride];
                    add_values::<S, E, T>(simd, &latents, &weights[first..first + T], partial);
                });
            },
        );
    }
}

#[inline(always)]
fn score<S: Simd, E: KvElement, const T: usize>(
    simd: S,
    latents: &[Latent],
    queries: &[f32],
    scores: &mut [[f32; SPAN]],
) {
    let dim = queries.len() / T;
    let mut heads = [queries; T];
    for (head, query) in heads.iter_mut().zip(queries.chunks_exact(dim)) {
        *head = query;
    }
    for top in (0..latents.len()).step_by(ROWS) {
        let mut keys = [&[][..]; ROWS];
        for (r, key) in keys.iter_mut().enumerate() {
            // Past the end, the last one is scored again and dropped.
            *key = latents[(top + r).min(latents.len() - 1)].bytes;
        }
        for (scores, sums) in scores.iter_mut().zip(tile::<S, E, T>(simd, keys, heads)) {
            scores[top..top + ROWS].copy_from_slice(&sums);
        }
    }
}

/// Turns one query's scores into weights for the stored values. Returns the highest score and the sum of the weights.
#[inline(always)]
fn softmax(latents: &[Latent], scores: &mut [f32; SPAN], scale: f32) -> [f32; 2] {
    let scores = &mut scores[..latents.len()];
    let mut highest = f32::MIN;
    for (score, latent) in scores.iter_mut().zip(latents) {
        *score *= scale * latent.scale;
        highest = highest.max(*score);
    }
    for score in &mut *scores {
        *score = exp(*score - highest);
    }
    let total = sum(scores);
    for (score, latent) in scores.iter_mut().zip(latents) {
        *score *= latent.scale;
    }
    [highest, total]
}

/// Writes the weighted sums of `T` queries to their rows of a partial, two vectors at a time.
#[inline(always)]
fn add_values<S: Simd, E: KvElement, const T: usize>(
    simd: S,
    latents: &[Latent],
    weights: &[[f32; SPAN]],
    partial: &mut [f32],
) {
    let stride = partial.len() / T;
    assert!(latents.len() <= SPAN && weights.len() == T);
    for column in (0..stride - 2).step_by(2 * S::LANES) {
        let mut sums = [[simd.floats(0.0); 2]; T];
        for (number, latent) in latents.iter().enumerate() {
            let from = latent.bytes[column * size_of::<E>()..][..2 * S::LANES * size_of::<E>()].as_ptr().cast::<E>();
            // SAFETY: that slice has two vectors.
            let values = unsafe { [simd.load(from), simd.load(from.add(S::LANES))] };
            for t in 0..T {
                let weight = simd.floats(weights[t][number]);
                sums[t] = [values[0].mul_add(weight, sums[t][0]), values[1].mul_add(weight, sums[t][1])];
            }
        }
        for (sums, partial) in sums.into_iter().zip(partial.chunks_exact_mut(stride)) {
            simd.store_some(sums, &mut partial[column..]);
        }
    }
}

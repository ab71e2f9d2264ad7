//! The choice of key blocks for sparse attention. A page keeps an f32 index key for each of its blocks.

use super::math::dot;
use super::{Cpu, Rows};
use crate::INDEX_BLOCK;
use crate::cache::{IndexCache, PAGE_BLOCKS};
use crate::simd::vectorized;

/// Rows whose scores are held at one time, and blocks that one task scores for them.
const ROWS: usize = 16;
const BLOCKS: usize = 512;

/// For each row: its chosen blocks in order, then its incomplete one.
pub struct Selection {
    blocks: Vec<u32>,
    budget: usize,
}

impl Selection {
    /// From this position on, a token leaves some out.
    pub(super) fn first_sparse_position(&self) -> usize {
        (self.budget + 1) * INDEX_BLOCK - 1
    }

    /// How many tokens one at such a position sees.
    pub(super) fn tokens(&self, position: usize) -> usize {
        self.budget * INDEX_BLOCK + (position + 1) % INDEX_BLOCK
    }

    pub(super) fn blocks(&self, row: usize) -> &[u32] {
        &self.blocks[row * (self.budget + 1)..][..self.budget + 1]
    }
}

impl Cpu {
    pub(super) fn store_index_keys(&self, cache: IndexCache, keys: &Rows) {
        let batch = self.batch.borrow();
        let mut blocks = self.blocks.borrow_mut();
        let bytes = 4 * cache.dim;
        for run in &batch.runs {
            for row in run.rows.clone().filter(|&row| (run.position_of(row) + 1) % INDEX_BLOCK == 0) {
                let block = run.position_of(row) / INDEX_BLOCK;
                let page = blocks.get_mut(batch.table(run)[block / PAGE_BLOCKS]);
                page[cache.offset + block % PAGE_BLOCKS * bytes..][..bytes]
                    .copy_from_slice(bytemuck::cast_slice(keys.view().row(row)));
            }
        }
    }

    pub(super) fn select_blocks(
        &self,
        cache: IndexCache,
        queries: &Rows,
        weights: Option<&Rows>,
        budget: usize,
    ) -> Selection {
        let batch = &*self.batch.borrow();
        let blocks = &*self.blocks.borrow();
        let isa = self.isa;
        let queries = queries.view();
        let weights = weights.map(Rows::view);
        let IndexCache { dim, offset } = cache;
        let complete = |row: usize| (batch.run_of(row).position_of(row) + 1) / INDEX_BLOCK;
        let width = budget + 1;
        let pieces = (batch.longest() / INDEX_BLOCK).div_ceil(BLOCKS);
        let mut selection = Selection { blocks: vec![0; batch.rows() * width], budget };
        for (tile, selected) in selection.blocks.chunks_mut(ROWS * width).enumerate() {
            let mut scores = Rows::new(selected.len() / width, pieces * BLOCKS);
            self.pool.pieces(scores.values_mut(), BLOCKS, |task, scores| {
                let row = tile * ROWS + task / pieces;
                let table = batch.table(batch.run_of(row));
                vectorized!(
                    isa,
                    for (block, score) in (task % pieces * BLOCKS..complete(row)).zip(scores) {
                        let keys: &[f32] = bytemuck::cast_slice(&blocks.get(table[block / PAGE_BLOCKS])[offset..]);
                        *score = 0.0;
                        for (head, query) in queries.row(row).chunks_exact(dim).enumerate() {
                            let weight = weights.map_or(1.0, |weights| weights.row(row)[head]);
                            *score += weight * dot(query, &keys[block % PAGE_BLOCKS * dim..][..dim]).max(0.0);
                        }
                    }
                );
            });
            let scores = scores.view();
            self.pool.pieces(selected, width, |row, selected| {
                let scores = scores.row(row);
                let complete = complete(tile * ROWS + row);
                let mut best: Vec<usize> = (0..complete).collect();
                if budget < complete {
                    best.select_nth_unstable_by(budget, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
                    best.truncate(budget);
                }
                best.sort_unstable();
                best.push(complete);
                for (selected, block) in selected.iter_mut().zip(best) {
                    *selected = block as u32;
                }
            });
        }
        selection
    }
}

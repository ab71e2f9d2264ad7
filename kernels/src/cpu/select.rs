//! The choice of key blocks for sparse attention. A page keeps an f32 index key for each of its blocks.

use super::math::dot;
use super::{Cpu, Rows};
use crate::cache::IndexCache;
use crate::simd::vectorized;
use crate::{INDEX_BLOCK, PAGE_TOKENS};

const PAGE_BLOCKS: usize = PAGE_TOKENS / INDEX_BLOCK;
/// Rows whose scores are held at one time, and blocks that one task scores for them.
const ROWS: usize = 16;
const BLOCKS: usize = 512;

/// A byte for each row and page, with a bit for each block.
pub struct Selection {
    blocks: Vec<u8>,
    pages: usize,
}

impl Selection {
    /// A bit for each selected token of the page.
    pub(super) fn tokens(&self, row: usize, page: usize) -> u32 {
        let blocks = u32::from(self.blocks[row * self.pages + page]);
        (0..PAGE_BLOCKS).map(|block| (blocks >> block & 1) * (0xf << (INDEX_BLOCK * block))).sum()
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

    pub(super) fn select_blocks(&self, cache: IndexCache, queries: &Rows, budget: usize) -> Selection {
        let batch = &*self.batch.borrow();
        let blocks = &*self.blocks.borrow();
        let isa = self.isa;
        let queries = queries.view();
        let IndexCache { dim, offset } = cache;
        let complete = |row: usize| (batch.run_of(row).position_of(row) + 1) / INDEX_BLOCK;
        let pages = batch.longest() / PAGE_TOKENS + 1;
        let pieces = (batch.longest() / INDEX_BLOCK).div_ceil(BLOCKS);
        let mut selection = Selection { blocks: vec![0; batch.rows() * pages], pages };
        for (tile, selected) in selection.blocks.chunks_mut(ROWS * pages).enumerate() {
            let mut scores = Rows::new(selected.len() / pages, pieces * BLOCKS);
            self.pool.pieces(scores.values_mut(), BLOCKS, |task, scores| {
                let row = tile * ROWS + task / pieces;
                let table = batch.table(batch.run_of(row));
                vectorized!(
                    isa,
                    for (block, score) in (task % pieces * BLOCKS..complete(row)).zip(scores) {
                        let keys: &[f32] = bytemuck::cast_slice(&blocks.get(table[block / PAGE_BLOCKS])[offset..]);
                        *score = 0.0;
                        for query in queries.row(row).chunks_exact(dim) {
                            *score += dot(query, &keys[block % PAGE_BLOCKS * dim..][..dim]).max(0.0);
                        }
                    }
                );
            });
            let scores = scores.view();
            self.pool.pieces(selected, pages, |row, selected| {
                let scores = scores.row(row);
                let complete = complete(tile * ROWS + row);
                let mut best: Vec<usize> = (0..complete).collect();
                if budget < complete {
                    best.select_nth_unstable_by(budget, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
                    best.truncate(budget);
                }
                for block in best.into_iter().chain([complete]) {
                    selected[block / PAGE_BLOCKS] |= 1 << (block % PAGE_BLOCKS);
                }
            });
        }
        selection
    }
}

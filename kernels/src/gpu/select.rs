//! Launches for the choice of blocks that sparse layers attend to.

use super::attention::SCRATCH_BYTES;
use super::launch::{Shape, arguments};
use super::{Buffer, Gpu};
use crate::cache::{IndexCache, PAGE_BLOCKS};

/// As in select.cu.
const SCORE_ROWS: usize = 8;

impl Gpu {
    pub(super) fn store_index_keys(&self, cache: IndexCache, keys: &Buffer) {
        assert_eq!(keys.width, cache.dim);
        let arguments = arguments![keys, self.batch().rows, cache.offset, cache.dim / 4];
        self.queue.launch(("select", "store_index_keys"), Shape::new([keys.rows, 1, 1], 32), arguments);
    }

    pub(super) fn select_blocks(
        &self,
        cache: IndexCache,
        queries: &Buffer,
        weights: Option<&Buffer>,
        budget: usize,
    ) -> Buffer {
        let IndexCache { dim, offset } = cache;
        assert!(queries.width.is_multiple_of(dim));
        let rows = self.batch().rows;
        let weights = weights.map_or(0, |weights| weights.address);
        let heads = queries.width / dim;
        let blocks = self.page_bound() * PAGE_BLOCKS;
        let selection = self.buffer(queries.rows, budget + 1);
        let scores = self.buffer((SCRATCH_BYTES / (4 * blocks)).clamp(1, queries.rows), blocks);
        for first in (0..queries.rows).step_by(scores.rows) {
            let end = queries.rows.min(first + scores.rows);
            let shape = Shape::new([blocks.div_ceil(128), (end - first).div_ceil(SCORE_ROWS), 1], 128);
            let arguments = arguments![&scores, queries, weights, rows, first, end, blocks, offset, heads, dim / 4];
            self.queue.launch(("select", "score_blocks"), shape, arguments);
            let arguments = arguments![&selection, &scores, rows, first, blocks, budget];
            self.queue.launch(("select", "choose_blocks"), Shape::new([end - first, 1, 1], 512), arguments);
        }
        selection
    }
}

//! Launches for attention, and for the choice of blocks that sparse layers attend to.

use super::launch::{Shape, arguments};
use super::{Buffer, Bypass, Gpu};
use crate::cache::{IndexCache, KvCache, PAGE_BLOCKS};
use crate::{KvType, PAGE_TOKENS};

pub(super) const MAX_SPLITS: usize = 256;
/// As in attention.cuh and select.cu.
const WARP_QUERIES: usize = 16;
const SCORE_ROWS: usize = 8;
/// Room for partial softmaxes, or for blocks' scores.
pub(super) const SCRATCH_BYTES: usize = 16 << 20;

fn module(kv_type: KvType) -> &'static str {
    match kv_type {
        KvType::F32 => "KvF32",
        KvType::F16 => "KvF16",
        KvType::Int8 => "KvInt8",
    }
}

impl Gpu {
    /// At least the pages of the longest sequence. Rounded, so that a graph serves for many tokens.
    fn page_bound(&self) -> usize {
        (self.batch().host.longest() / PAGE_TOKENS + 1).next_power_of_two().max(4)
    }

    pub(super) fn attention(
        &self,
        cache: KvCache,
        [q, k, v]: [&Buffer; 3],
        scale: f32,
        selection: Option<&Buffer>,
    ) -> Buffer {
        let dim = cache.dim;
        assert!(k.width == cache.heads * dim && v.width == k.width && q.width.is_multiple_of(k.width));
        let out = self.buffer(q.rows, q.width);
        let max_dim = self.card.limits().max_head_dim;
        if dim > max_dim {
            self.card.fail(format!("the GPU kernels take heads of up to {max_dim}, not {dim}"));
            return out;
        }
        let batch = self.batch();
        let runs = &batch.host.runs;
        let module = module(cache.kv_type);
        let heads = q.width / dim;
        let group = heads / cache.heads;
        // Each token of a sparse layer has a context of its own, and so its own warps.
        let token_queries = if selection.is_some() { group.next_multiple_of(WARP_QUERIES) } else { group };
        let pages = selection.map_or(self.page_bound(), |selection| selection.width.div_ceil(PAGE_BLOCKS));
        let tiles = runs.iter().map(|run| (run.rows.len() * token_queries).div_ceil(WARP_QUERIES));
        let max_tiles = tiles.clone().max().unwrap_or(0);
        let all_warps = tiles.sum::<usize>() * cache.heads;

        // With few queries, the context is split so that every multiprocessor has warps.
        let splits = 8 * self.card.limits().multiprocessors / all_warps;
        let splits = splits.min(SCRATCH_BYTES / (4 * q.rows * heads * (dim + 2)));
        let splits = splits.min(pages).clamp(1, self.max_splits);
        let partials = (splits > 1).then(|| self.buffer(q.rows * heads, splits * (dim + 2)));
        let arguments = arguments![
            batch.rows,
            batch.runs,
            q,
            k,
            v,
            selection.map_or(0, |selection| selection.address),
            partials.as_ref().unwrap_or(&out),
            cache.offset,
            cache.head_bytes(),
            cache.heads,
            group,
            dim,
            selection.map_or(0, |selection| selection.width - 1),
            scale,
            runs[0].bidirectional,
        ];
        self.queue.launch((module, "store"), Shape::new([q.rows, cache.heads, 2], 32), arguments.clone());

        if self.card.bypasses(Bypass::TensorCores) {
            self.queue.launch((module, "attend_plain"), Shape::new([q.rows * heads, splits, 1], 32), arguments);
        } else {
            let warp_bytes = WARP_QUERIES * dim * if cache.kv_type == KvType::F32 { 4 } else { 2 };
            let warps = max_tiles.min(4).min((48 << 10) / warp_bytes);
            let blocks = [max_tiles.div_ceil(warps), splits, runs.len() * cache.heads];
            let kernels = match selection {
                Some(_) => ["attend_sparse_64", "attend_sparse_128", "attend_sparse_256", "attend_sparse_256"],
                None => ["attend_64", "attend_128", "attend_256", "attend_256"],
            };
            let kernel = kernels[(dim - 1) / 64];
            let shape = Shape { blocks, threads: 32 * warps, shared_bytes: warps * warp_bytes };
            self.queue.launch((module, kernel), shape, arguments);
        }
        if let Some(partials) = &partials {
            let shape = Shape::new([q.rows * heads, 1, 1], dim);
            self.queue.launch((module, "merge_splits"), shape, arguments![&out, partials, splits]);
        }
        out
    }

    pub(super) fn store_index_keys(&self, cache: IndexCache, keys: &Buffer) {
        assert_eq!(keys.width, cache.dim);
        let arguments = arguments![keys, self.batch().rows, cache.offset, cache.dim / 4];
        self.queue.launch(("select", "store_index_keys"), Shape::new([keys.rows, 1, 1], 32), arguments);
    }

    pub(super) fn select_blocks(&self, cache: IndexCache, queries: &Buffer, budget: usize) -> Buffer {
        let IndexCache { dim, offset } = cache;
        assert!(queries.width.is_multiple_of(dim));
        let rows = self.batch().rows;
        let heads = queries.width / dim;
        let blocks = self.page_bound() * PAGE_BLOCKS;
        let selection = self.buffer(queries.rows, budget + 1);
        let scores = self.buffer((SCRATCH_BYTES / (4 * blocks)).clamp(1, queries.rows), blocks);
        for first in (0..queries.rows).step_by(scores.rows) {
            let end = queries.rows.min(first + scores.rows);
            let shape = Shape::new([blocks.div_ceil(128), (end - first).div_ceil(SCORE_ROWS), 1], 128);
            let arguments = arguments![&scores, queries, rows, first, end, blocks, offset, heads, dim / 4];
            self.queue.launch(("select", "score_blocks"), shape, arguments);
            let arguments = arguments![&selection, &scores, rows, first, blocks, budget];
            self.queue.launch(("select", "choose_blocks"), Shape::new([end - first, 1, 1], 512), arguments);
        }
        selection
    }
}

//! Launches for attention over keys and values.

use std::ops::Range;

use super::driver::Address;
use super::launch::{Shape, arguments};
use super::{Api, Buffer, Bypass, Gpu};
use crate::cache::{KvCache, PAGE_BLOCKS};
use crate::{KvType, PAGE_TOKENS, Softmax};

pub(super) const MAX_SPLITS: usize = 256;
/// As in attention.cuh and kv.cu.
pub(super) const WARP_QUERIES: usize = 16;
const WARP_VALUES: usize = 256;
/// Room for partial softmaxes, or for blocks' scores.
pub(super) const SCRATCH_BYTES: usize = 16 << 20;

/// The shared memory for the queries of one warp.
pub(super) fn fragment_bytes(dim: usize, kv_type: KvType) -> usize {
    WARP_QUERIES * dim * if kv_type == KvType::F32 { 4 } else { 2 }
}

/// A block of flash.glsl.
#[derive(Clone, Copy)]
pub(super) struct FlashBlock {
    pub queries: usize,
    pub threads: usize,
    pub constants: [usize; 4],
}

impl FlashBlock {
    /// The pages that it takes at a time.
    pub fn pages(self) -> usize {
        self.threads / PAGE_TOKENS
    }
}

/// The queries of a launch, and how far its contexts could be split.
pub(super) struct Demand {
    pub queries: usize,
    pub value_dim: usize,
    pub warps: usize,
    pub pages: usize,
}

impl Gpu {
    /// At least the pages of the longest sequence. Rounded, so that a graph serves for many tokens.
    pub(super) fn page_bound(&self) -> usize {
        (self.batch().host.longest() / PAGE_TOKENS + 1).next_power_of_two().max(4)
    }

    /// For up to so many queries that share a context. `None` under CUDA, whose kernels work in warps.
    pub(super) fn flash_block(
        &self,
        kv_type: KvType,
        [dim, value_dim]: [usize; 2],
        queries: usize,
    ) -> Option<FlashBlock> {
        // The queries and their weights must fit in 32 KiB.
        let queries = queries.next_power_of_two().clamp(4, if dim > 256 { 8 } else { 16 });
        let threads = (value_dim / 2).next_power_of_two().max(64);
        let constants = [kv_type as usize, dim, value_dim, queries];
        (self.card.limits().api == Api::Vulkan).then_some(FlashBlock { queries, threads, constants })
    }

    /// With few queries, the context is split so that every multiprocessor has warps. `attend` gets the number of splits,
    /// and where to write.
    pub(super) fn in_splits(&self, demand: Demand, out: Address, attend: impl FnOnce(usize, Address)) {
        let Demand { queries, value_dim, warps, pages } = demand;
        let splits = 8 * self.card.limits().multiprocessors / warps;
        let splits = splits.min(SCRATCH_BYTES / (4 * queries * (value_dim + 2)));
        let splits = splits.min(pages).clamp(1, self.max_splits);
        if splits == 1 {
            return attend(1, out);
        }
        let partials = self.buffer(queries, splits * (value_dim + 2));
        attend(splits, partials.address);
        let shape = Shape::new([queries, 1, 1], value_dim);
        self.queue.launch(
            ("rows", "merge_splits"),
            shape,
            arguments![out, &partials, splits].with_constants(&[value_dim]),
        );
    }

    /// Copies these bytes of each state that is to be saved within the slice. They hold its later tokens too, which a
    /// sequence that goes on from there overwrites.
    pub(super) fn save_window(&self, bytes: Range<usize>, slice: &Range<usize>) {
        for blocks in self.batch().host.saves_in(slice) {
            let [state, saved] = blocks.map(|block| self.address(block) + bytes.start as Address);
            self.queue.copy(saved, state, bytes.len());
        }
    }

    pub(super) fn attention(&self, cache: KvCache, qkv: [&Buffer; 3], softmax: Softmax<Self>) -> Buffer {
        let [q, k, v] = qkv;
        assert!(k.width == cache.heads * cache.dim && v.width == k.width && q.width.is_multiple_of(k.width));
        let out = self.buffer(q.rows, q.width);
        let max_dim = self.card.limits().max_head_dim;
        if cache.dim > max_dim {
            self.card.fail(format!("the GPU kernels take heads of up to {max_dim}, not {}", cache.dim));
            return out;
        }
        for slice in self.batch().host.slices(cache.window.is_some()) {
            self.attend_slice(cache, qkv, &softmax, &out, &slice);
            if cache.window.is_some() {
                self.save_window(cache.bytes(), &slice);
            }
        }
        out
    }

    fn attend_slice(
        &self,
        cache: KvCache,
        qkv: [&Buffer; 3],
        &Softmax { scale, sinks, selection }: &Softmax<Self>,
        out: &Buffer,
        slice: &Range<usize>,
    ) {
        let batch = self.batch();
        let runs = &batch.host.runs;
        let first_run = runs.partition_point(|run| run.rows.end <= slice.start);
        let runs = &runs[first_run..runs.partition_point(|run| run.rows.start < slice.end)];
        let module = match cache.kv_type {
            KvType::F32 => "KvF32",
            KvType::F16 => "KvF16",
            KvType::Int8 => "KvInt8",
        };
        let dim = cache.dim;
        let heads = out.width / dim;
        let group = heads / cache.heads;
        // Each token of a sparse layer has a context of its own, and so its own warps.
        let run_rows = runs.iter().map(|run| run.rows_in(slice).len());
        let sharing_rows = if selection.is_some() { 1 } else { run_rows.clone().max().unwrap_or(0) };
        let flash = self.flash_block(cache.kv_type, [dim; 2], sharing_rows * group);
        let tile_queries = flash.map_or(WARP_QUERIES, |flash| flash.queries);
        let parts = cache.heads * if flash.is_some() { 1 } else { dim.div_ceil(WARP_VALUES) };
        let token_queries = if selection.is_some() { group.next_multiple_of(tile_queries) } else { group };
        let tiles = run_rows.map(|rows| (rows * token_queries).div_ceil(tile_queries));
        let max_tiles = tiles.clone().max().unwrap_or(0);
        let selected_pages = selection.map(|selection| selection.width.div_ceil(PAGE_BLOCKS));
        let pages = selected_pages.or(cache.ring_pages()).unwrap_or(self.page_bound());
        let demand = Demand {
            queries: slice.len() * heads,
            value_dim: dim,
            warps: tiles.sum::<usize>() * parts,
            pages: pages.div_ceil(flash.map_or(1, FlashBlock::pages)),
        };
        self.in_splits(demand, out.row(slice.start), |splits, out| {
            let [q, k, v] = qkv.map(|x| x.row(slice.start));
            // `Attention` in attention.cuh.
            let arguments = arguments![
                batch.rows,
                batch.runs + 4 * first_run as Address,
                q,
                k,
                v,
                sinks.map_or(0, |sinks| sinks.address),
                selection.map_or(0, |selection| selection.address),
                out,
                cache.offset,
                cache.head_bytes(),
                cache.heads,
                group,
                dim,
                selection.map_or(0, |selection| selection.width - 1),
                scale,
                runs[0].bidirectional,
                cache.window.unwrap_or(0),
                cache.ring_pages().unwrap_or(0),
                slice.start,
                slice.end,
            ];
            let shape = Shape::new([slice.len(), cache.heads, 2], 32);
            self.queue.launch((module, "store"), shape, arguments.clone().with_constants(&[cache.kv_type as usize]));
            if let Some(flash) = flash {
                let shape = Shape::new([max_tiles, splits, runs.len() * parts], flash.threads);
                return self.queue.launch((module, "attend"), shape, arguments.with_constants(&flash.constants));
            }
            if self.card.bypasses(Bypass::TensorCores) {
                let shape = Shape::new([slice.len() * heads, splits, 1], 32);
                return self.queue.launch((module, "attend_plain"), shape, arguments);
            }
            let warp_bytes = fragment_bytes(dim, cache.kv_type);
            let warps = max_tiles.min(4).min((48 << 10) / warp_bytes);
            let blocks = [max_tiles.div_ceil(warps), splits, runs.len() * parts];
            let kernels = match selection {
                Some(_) => ["attend_sparse_64", "attend_sparse_128", "attend_sparse_256"],
                None => ["attend_64", "attend_128", "attend_256"],
            };
            let kernel = kernels[((dim - 1) / 64).min(2)];
            let shape = Shape { blocks, threads: 32 * warps, shared_bytes: warps * warp_bytes };
            self.queue.launch((module, kernel), shape, arguments);
        });
    }
}

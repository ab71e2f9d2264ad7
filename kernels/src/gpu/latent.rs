//! Launches for attention over latents.

use super::attention::{Demand, FlashBlock, WARP_QUERIES, fragment_bytes};
use super::launch::{Shape, Struct, arguments, word};
use super::{Buffer, Bypass, Gpu};
use crate::cache::{LatentCache, PAGE_BLOCKS};
use crate::{KvType, Latents, PAGE_TOKENS, Softmax};

/// As in latent.cu.
const WARPS: usize = 4;
/// The queries of longer ones would not fit in a block's shared memory.
const MAX_DIM: usize = 576;

/// `Latents` in latent.cu.
fn describe(cache: Option<LatentCache>) -> [u32; 6] {
    let Some(cache) = cache else { return [0; 6] };
    [cache.offset, cache.entry_bytes(), cache.ratio, cache.slots(), cache.window.unwrap_or(0), 0].map(word)
}

impl Gpu {
    pub(super) fn latent_attention(
        &self,
        given: [Option<Latents<Self>>; 2],
        queries: &Buffer,
        value_dim: usize,
        Softmax { scale, sinks, selection }: Softmax<Self>,
    ) -> Buffer {
        let given = given.map(|given| given.map(|given| (self.cpu.layout.own(given.cache).latents(), given.rows)));
        let [window, paged] = given.map(|given| given.map(|(cache, _)| cache));
        let LatentCache { dim, kv_type, .. } = window.or(paged).expect("there is something to attend to");
        let heads = queries.width / dim;
        let out = self.buffer(queries.rows, heads * value_dim);
        let max_value_dim = self.card.limits().max_head_dim;
        if dim > MAX_DIM || value_dim > max_value_dim {
            let limits = format!("latents of up to {MAX_DIM} with values of up to {max_value_dim}");
            self.card.fail(format!("the GPU kernels take {limits}, not {dim} with {value_dim}"));
            return out;
        }
        let module = match kv_type {
            KvType::F32 => "LatentF32",
            KvType::F16 => "LatentF16",
            KvType::Int8 => "LatentInt8",
        };
        let token_pages = selection.map_or(self.page_bound(), |selection| selection.width.div_ceil(PAGE_BLOCKS));
        let pages = window.map_or(0, |cache| cache.slots() / PAGE_TOKENS)
            + paged.map_or(0, |cache| token_pages.div_ceil(cache.ratio));
        let flash = self.flash_block(kv_type, [dim, value_dim], heads);
        let pages = pages.div_ceil(flash.map_or(1, FlashBlock::pages));

        let batch = self.batch();
        for slice in batch.host.slices(window.is_some()) {
            let rows = batch.row(slice.start);
            for (cache, latents) in given.into_iter().flatten() {
                assert_eq!(latents.width, dim);
                let arguments = arguments![latents.row(slice.start), rows, Struct(&describe(Some(cache))), dim];
                self.queue.launch(
                    (module, "store"),
                    Shape::new([slice.len(), 1, 1], 32),
                    arguments.with_constants(&[kv_type as usize]),
                );
            }
            if let Some(window) = window {
                self.save_window(window.bytes(), &slice);
            }
            let tiles = slice.len() * heads.div_ceil(flash.map_or(WARP_QUERIES, |flash| flash.queries));
            let demand = Demand { queries: slice.len() * heads, value_dim, warps: WARPS * tiles, pages };
            self.in_splits(demand, out.row(slice.start), |splits, out| {
                // `LatentAttention` in latent.cu.
                let arguments = arguments![
                    rows,
                    queries.row(slice.start),
                    sinks.map_or(0, |sinks| sinks.address),
                    selection.map_or(0, |selection| selection.row(slice.start)),
                    out,
                    Struct(&[window, paged].map(describe)),
                    heads,
                    dim,
                    value_dim,
                    selection.map_or(0, |selection| selection.width - 1),
                    scale,
                    false,
                ];
                if let Some(flash) = flash {
                    let shape = Shape::new([tiles, splits, 1], flash.threads);
                    return self.queue.launch((module, "attend"), shape, arguments.with_constants(&flash.constants));
                }
                if self.card.bypasses(Bypass::TensorCores) {
                    let shape = Shape::new([slice.len() * heads, splits, 1], 32);
                    return self.queue.launch((module, "attend_plain"), shape, arguments);
                }
                let shared_bytes = fragment_bytes(dim, kv_type);
                let shape = Shape { blocks: [tiles, splits, 1], threads: 32 * WARPS, shared_bytes };
                self.queue.launch((module, "attend"), shape, arguments);
            });
        }
        out
    }
}

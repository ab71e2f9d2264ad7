//! Shapes a launch of `matvec`.

use super::driver::Limits;
use super::launch::{Arguments, Shape, Struct, arguments, word};
use super::product::{GROUP_BYTES, Product, format_bits};
use super::step::StepKind;

/// Up to this many tokens, reading the weights again for each few beats the tensor cores' idle tiles.
pub(super) const MATVEC_ROWS: usize = 32;
/// As in matvec.cu and matvec.comp.
pub(super) const MAX_PRODUCTS: usize = 6;
pub(super) const MAX_NORMS: usize = 64;
const THREADS: usize = 256;
const MAX_TILE: usize = 4;
const RESIDENT_BLOCKS: usize = 3;
/// Vulkan compiles the kernel for each size of input, so those come in steps.
const STEP_GROUPS: usize = 64;
/// A small matrix gets this many even beside a large one, which would otherwise wait for it.
const MIN_BLOCKS: usize = 8;

/// What inputs can use of so much shared memory.
pub(super) fn whole_steps(bytes: usize) -> usize {
    bytes - bytes % (STEP_GROUPS * GROUP_BYTES)
}

/// The outputs that share a block.
pub(super) fn tile(product: &Product, limits: &Limits) -> usize {
    if product.table != 0 || product.groups > 1 {
        return 1;
    }
    (product.outputs as usize).min(MAX_TILE).min(limits.matvec_bytes / token_bytes(product).max(1))
}

fn token_bytes(product: &Product) -> usize {
    if product.format().is_float() { 0 } else { product.input.cols as usize / 32 * GROUP_BYTES }
}

/// All blocks are resident together, so that each prepares its input once. The products share them by their bytes.
pub(super) fn launch(products: &[Product], limits: &Limits) -> (Shape, Arguments) {
    let tiles = |product: &Product| (product.outputs as usize).div_ceil(tile(product, limits));
    let read_bytes = |product: &Product| {
        tiles(product) * product.rows as usize * product.format().bytes(product.input.cols as usize)
    };
    let all_bytes: usize = products.iter().map(read_bytes).sum();
    let mut shaped = [Product::default(); MAX_PRODUCTS];
    let mut blocks = 0;
    let mut shared_bytes = 0;
    for (shaped, product) in shaped.iter_mut().zip(products) {
        let tile = tile(product, limits);
        let share = (limits.multiprocessors * RESIDENT_BLOCKS * read_bytes(product) / all_bytes).max(MIN_BLOCKS);
        let (row_threads, block_rows) = split_rows(product, (share / tiles(product)).max(1));
        blocks += tiles(product) * (product.rows as usize).div_ceil(block_rows);
        shared_bytes = shared_bytes.max(4 * product.grid_points as usize + tile * token_bytes(product));
        *shaped = Product {
            tile: word(tile),
            block_rows: word(block_rows),
            row_threads: word(row_threads),
            end_block: word(blocks),
            ..*product
        };
    }
    let arguments = arguments![Struct(&shaped)].with_constants(&constants(&shaped[..products.len()]));
    (Shape { blocks: [blocks, 1, 1], threads: THREADS, shared_bytes }, arguments)
}

/// As in matvec.comp.
fn constants(products: &[Product]) -> [usize; 5] {
    let most = |size: fn(&Product) -> usize| products.iter().map(size).fold(1, usize::max);
    let [low_formats, high_formats] = format_bits(products);
    let tokens = if most(|product| product.tile as usize) == 1 { 1 } else { MAX_TILE };
    let groups = most(|product| product.tile as usize * token_bytes(product) / GROUP_BYTES);
    [
        low_formats,
        high_formats,
        tokens,
        most(|product| product.grid_points as usize),
        groups.next_multiple_of(STEP_GROUPS),
    ]
}

/// The threads for each row that take the fewest round trips to memory, and the rows for each of up to `blocks`.
fn split_rows(product: &Product, blocks: usize) -> (usize, usize) {
    let loads = (product.input.cols as usize).div_ceil(if product.format().is_float() { 8 } else { 64 });
    let rounds = |threads: usize| (product.rows as usize).div_ceil(THREADS / threads).div_ceil(blocks);
    let cost = |&threads: &usize| rounds(threads) * (2 * loads.div_ceil(threads) + 1);
    let threads = (2..=THREADS.ilog2()).map(|power| 1 << power).min_by_key(cost).expect("there are some");
    let streams = if product.step.is(StepKind::Mix) { product.step.streams as usize } else { 1 };
    (threads, (rounds(threads) * THREADS / threads).next_multiple_of(streams))
}

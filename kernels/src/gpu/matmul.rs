//! Chooses between the two matrix kernels, and shapes their launches.

use super::driver::Address;
use super::launch::{Arguments, Shape, arguments};
use super::{Bypass, Gpu};
use crate::quant::grids;
use crate::{DeviceError, Format};

/// Up to this many tokens, reading the weights again for each few beats the tensor cores' idle tiles.
pub(super) const MATVEC_ROWS: usize = 32;
/// As in matvec.cuh and matmul.cuh.
const THREADS: usize = 256;
const MATVEC_TOKENS: usize = 4;
const MATVEC_BLOCKS: usize = 4;
const GROUP_BYTES: usize = 48;
const TILE: usize = 128;
const TILE_TOKEN_BYTES: usize = 128;
/// The 48 KiB that every card gives a block, less the largest codebook.
const SHARED_BYTES: usize = 39 << 10;

/// A matrix in VRAM.
pub struct Weights {
    pub(super) address: Address,
    pub(super) format: Format,
    pub(super) rows: usize,
    pub(super) cols: usize,
}

/// What a format's kernels need, once they are loaded.
#[derive(Clone, Copy)]
pub(super) struct FormatKernels {
    grid: Address,
    /// The tokens in a block of `matmul`.
    tile_tokens: usize,
}

/// As in product.cuh.
#[derive(Clone, Copy, Default)]
pub(super) struct Product {
    pub weights: Address,
    pub table: Address,
    pub routed: Address,
    /// Experts use the tensor cores if they have this.
    pub members: Address,
    pub x: Address,
    pub y: Address,
    pub rows: usize,
    pub cols: usize,
    pub outputs: usize,
    pub outputs_per_input: usize,
    pub experts: usize,
    pub first_expert: usize,
    /// Experts from the first on that this launch is for.
    pub launched_experts: usize,
    pub planes: usize,
    pub max_members: usize,
}

/// The format's codebook as formats.cuh reads it: four levels as bytes, or eight digits as nibbles.
fn grid(format: Format) -> Vec<u32> {
    let (points, levels): (&[u16], _) = match format {
        Format::IQ3_S => (&grids::IQ3_S.0, Some(grids::IQ3_S_LEVELS)),
        Format::IQ3_XXS => (&grids::IQ3_XXS.0, Some(grids::IQ3_XXS_LEVELS)),
        Format::IQ2_S => (&grids::IQ2_S.0, None),
        Format::IQ2_XS => (&grids::IQ2_XS.0, None),
        Format::IQ2_XXS => (&grids::IQ2_XXS.0, None),
        Format::IQ1_S | Format::IQ1_M => (&grids::IQ1.0, None),
        _ => (&[], None),
    };
    let word = |point: &u16| match levels {
        Some(levels) => u32::from_le_bytes([0, 1, 2, 3].map(|i| levels[usize::from(point >> grids::shift(i) & 7)])),
        None => (0..8).map(|i| u32::from(point >> grids::shift(i) & 3) << (4 * i)).sum(),
    };
    points.iter().map(word).collect()
}

impl Gpu {
    pub(super) fn load_kernels(&self, format: Format) -> Result<(), DeviceError> {
        if self.formats.borrow().contains_key(&format) {
            return Ok(());
        }
        let points = grid(format);
        let grid = if points.is_empty() { 0 } else { self.store(bytemuck::cast_slice(&points))? };
        // With two blocks on a multiprocessor, one loads while the other multiplies. Turing has too little shared
        // memory for two whole tiles.
        let own_bytes = self.card.kernel((format.name(), "matmul")).shared_bytes;
        let fits = |tokens: &usize| 2 * (own_bytes + tokens * TILE_TOKEN_BYTES) <= self.card.limits().shared_bytes;
        let tile_tokens = [TILE, 96, 64].into_iter().find(fits).unwrap_or(TILE);
        self.formats.borrow_mut().insert(format, FormatKernels { grid, tile_tokens });
        self.card.fault()
    }

    pub(super) fn uses_matvec(&self, format: Format, cols: usize, tokens: usize) -> bool {
        let fits = format.is_float() || cols / 32 * GROUP_BYTES <= SHARED_BYTES;
        fits && (tokens <= MATVEC_ROWS || self.card.bypasses(Bypass::TensorCores))
    }

    pub(super) fn multiply(&self, format: Format, p: Product) {
        let uses_matvec = if p.table == 0 { self.uses_matvec(format, p.cols, p.outputs) } else { p.members == 0 };
        if uses_matvec { self.matvec(format, &p) } else { self.matmul(format, &p) }
    }

    fn matvec(&self, format: Format, p: &Product) {
        let token_bytes = if format.is_float() { 0 } else { p.cols / 32 * GROUP_BYTES };
        let tile = if p.table == 0 { p.outputs.min(MATVEC_TOKENS).min(SHARED_BYTES / token_bytes.max(1)) } else { 1 };
        let tiles = p.outputs.div_ceil(tile);
        let (row_threads, row_blocks) = self.matvec_shape(format, p, tiles * p.planes);
        let shape = Shape { blocks: [tiles, row_blocks, p.planes], threads: THREADS, shared_bytes: tile * token_bytes };
        self.queue.launch((format.name(), "matvec"), shape, self.product(format, p, 0, tile, row_threads));
    }

    fn matmul(&self, format: Format, p: &Product) {
        let factors = self.buffer(p.outputs / p.outputs_per_input, 1);
        let arguments = arguments![&factors, p.x, p.cols];
        self.queue.launch(("rows", "half_range_factors"), Shape::new([factors.rows, 1, 1], 32), arguments);

        // An expert gets a few blocks for its tokens, which loop if it is very popular.
        let tile = self.formats.borrow()[&format].tile_tokens;
        let tokens = if p.table == 0 { p.outputs } else { p.max_members.min(4 * p.outputs / p.experts + tile) };
        let blocks = [p.rows.div_ceil(TILE), tokens.div_ceil(tile), p.planes * p.launched_experts.max(1)];
        let shape = Shape { blocks, threads: THREADS, shared_bytes: tile * TILE_TOKEN_BYTES };
        self.queue.launch((format.name(), "matmul"), shape, self.product(format, p, factors.address, tile, 0));
    }

    fn product(&self, format: Format, p: &Product, factors: Address, tile: usize, row_threads: usize) -> Arguments {
        let grid = self.formats.borrow()[&format].grid;
        let end_expert = p.first_expert + p.launched_experts;
        let mut arguments = arguments![p.weights, p.table, p.routed, p.members, grid, p.x, factors, p.y];
        let sizes = [p.rows, p.cols, p.outputs, p.outputs_per_input, p.experts, p.first_expert, end_expert, p.planes];
        for size in sizes.into_iter().chain([p.max_members, tile, row_threads, 0]) {
            arguments = arguments.and(size);
        }
        arguments
    }

    /// The threads for each row that take the fewest round trips to memory, and the blocks for the rows of each of
    /// `jobs`. All blocks are resident together, so that each prepares its input once.
    fn matvec_shape(&self, format: Format, p: &Product, jobs: usize) -> (usize, usize) {
        let resident = (self.card.limits().multiprocessors * MATVEC_BLOCKS / jobs).max(1);
        let loads = p.cols.div_ceil(if format.is_float() { 8 } else { 64 });
        let rounds = |threads: usize| p.rows.div_ceil(THREADS / threads).div_ceil(resident);
        let cost = |&threads: &usize| rounds(threads) * (2 * loads.div_ceil(threads) + 1);
        let threads = (2..=THREADS.ilog2()).map(|power| 1 << power).min_by_key(cost).expect("there are some");
        (threads, p.rows.div_ceil(THREADS / threads).div_ceil(rounds(threads)))
    }
}

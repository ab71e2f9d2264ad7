//! Chooses between the two matrix kernels, and shapes their launches.

use super::Cuda;
use super::driver::Address;
use super::queue::{Shape, arguments};
use crate::Format;
use crate::quant::grids;

/// Up to this many tokens, reading the weights again for each few beats the tensor cores' idle tiles.
pub(super) const MATVEC_ROWS: usize = 32;
/// As in matvec.cuh and matmul.cuh.
const THREADS: usize = 256;
const MATVEC_TOKENS: usize = 4;
const MATVEC_BLOCKS: usize = 4;
const GROUP_BYTES: usize = 48;
const TILE: usize = 128;
/// The 48 KiB that every card gives a block, less the largest codebook.
const SHARED_BYTES: usize = 39 << 10;

/// A matrix in VRAM.
pub struct Weights {
    pub(super) address: Address,
    pub(super) format: Format,
    pub(super) rows: usize,
    pub(super) cols: usize,
}

/// As in product.cuh.
#[derive(Clone, Copy, Default)]
pub(super) struct Product {
    pub weights: Address,
    pub table: Address,
    pub choices: Address,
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
    pub most_members: usize,
}

pub(super) fn fits_matvec(format: Format, cols: usize) -> bool {
    format.is_float() || cols / 32 * GROUP_BYTES <= SHARED_BYTES
}

/// The format's codebook as formats.cuh reads it: four levels as bytes, or eight digits as nibbles.
pub(super) fn grid(format: Format) -> Vec<u32> {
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

impl Cuda {
    pub(super) fn multiply(&self, format: Format, p: Product) {
        let is_dense = p.table == 0;
        let few = if is_dense { p.outputs <= MATVEC_ROWS && fits_matvec(format, p.cols) } else { p.members == 0 };
        let (kernel, shape, row_threads, tile) = if few {
            let token_bytes = if format.is_float() { 0 } else { p.cols / 32 * GROUP_BYTES };
            let tile = if is_dense { p.outputs.min(MATVEC_TOKENS).min(SHARED_BYTES / token_bytes.max(1)) } else { 1 };
            let (row_threads, row_blocks) = self.matvec_shape(format, &p, p.outputs.div_ceil(tile) * p.planes);
            let blocks = [row_blocks, p.outputs.div_ceil(tile), p.planes];
            ("matvec", Shape { blocks, threads: THREADS, shared_bytes: tile * token_bytes }, row_threads, tile)
        } else {
            // An expert gets a few blocks for its tokens, which loop if it is very popular.
            let tokens = if is_dense { p.outputs } else { p.most_members.min(4 * p.outputs / p.experts + TILE) };
            let blocks = [p.rows.div_ceil(TILE), tokens.div_ceil(TILE), p.planes * p.launched_experts.max(1)];
            ("matmul", Shape::new(blocks, THREADS), 0, 0)
        };
        let grid = self.grids.borrow()[&format];
        let arguments = arguments![p.weights, p.table, p.choices, p.members, grid, p.x, p.y];
        let sizes = [p.rows, p.cols, p.outputs, p.outputs_per_input, p.experts, p.first_expert, p.planes];
        let sizes = sizes.into_iter().chain([p.most_members, row_threads, tile]);
        self.queue.launch((format.name(), kernel), shape, sizes.fold(arguments, |all, size| all.and(size)));
    }

    /// The threads for each row that take the fewest round trips to memory, and the blocks for the rows of each of
    /// `jobs`. All blocks are resident together, so that each prepares its input once.
    fn matvec_shape(&self, format: Format, p: &Product, jobs: usize) -> (usize, usize) {
        let resident = (self.gpu.multiprocessors * MATVEC_BLOCKS / jobs).max(1);
        let loads = p.cols.div_ceil(if format.is_float() { 8 } else { 64 });
        let rounds = |threads: usize| p.rows.div_ceil(THREADS / threads).div_ceil(resident);
        let cost = |&threads: &usize| rounds(threads) * (2 * loads.div_ceil(threads) + 1);
        let threads = (2..=THREADS.ilog2()).map(|power| 1 << power).min_by_key(cost).expect("there are some");
        (threads, p.rows.div_ceil(THREADS / threads).div_ceil(rounds(threads)))
    }
}

//! What the matrix kernels are given, as in product.cuh.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use super::launch::word;
use super::step::{Gating, Step};
use super::{Api, Buffer, Gpu};
use crate::quant::{grids, plain};
use crate::{Activation, DeviceError, Format, Norm};

/// 32 activations as int8, with their scales.
pub(super) const GROUP_BYTES: usize = 48;

/// A matrix in VRAM, or the shape of each of a layer's experts' matrices.
#[derive(Clone, Copy)]
pub struct Weights {
    pub(super) address: Address,
    pub(super) format: Format,
    pub(super) rows: usize,
    pub(super) cols: usize,
}

/// A format's codebook in VRAM.
#[derive(Clone, Copy, Default)]
pub(super) struct Grid {
    address: Address,
    points: usize,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Input {
    x: Address,
    norm_weights: Address,
    gates: Address,
    pub normed: Address,
    pub cols: u32,
    norm_size: u32,
    norm_period: u32,
    epsilon: f32,
    activation: Gating,
}

impl Input {
    pub fn new(x: &Buffer) -> Self {
        Self { x: x.address, cols: word(x.width), ..Self::default() }
    }

    pub fn with_norm(self, Norm { weights, size, epsilon }: Norm<Gpu>) -> Self {
        Self { norm_weights: weights.address, norm_size: word(size), norm_period: word(weights.len), epsilon, ..self }
    }

    pub fn with_gates(self, gates: &Buffer, activation: Activation) -> Self {
        Self { gates: gates.address, activation: activation.into(), ..self }
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Product {
    pub weights: Address,
    pub table: Address,
    pub biases: Address,
    pub routed: Address,
    pub members: Address,
    pub grid: Address,
    pub prepared: Address,
    pub y: Address,
    pub input: Input,
    pub step: Step,
    pub format: u32,
    pub rows: u32,
    pub outputs: u32,
    pub outputs_per_input: u32,
    pub first_expert: u32,
    pub end_expert: u32,
    pub max_members: u32,
    pub grid_points: u32,
    pub tile: u32,
    pub block_rows: u32,
    pub row_threads: u32,
    pub end_block: u32,
    pub groups: u32,
    pub group_bytes: u32,
}

impl Weights {
    pub(super) fn bytes(&self) -> usize {
        self.rows * self.format.bytes(self.cols)
    }
}

impl Product {
    pub fn format(&self) -> Format {
        Format::from_id(self.format).expect("it was made from one")
    }
}

impl Gpu {
    pub(super) fn load_format(&self, format: Format) -> Result<(), DeviceError> {
        if !self.grids.borrow().contains_key(&format) {
            let points = grid(format, self.card.limits().api);
            let address = if points.is_empty() { 0 } else { self.store(bytemuck::cast_slice(&points))? };
            self.grids.borrow_mut().insert(format, Grid { address, points: points.len() });
        }
        Ok(())
    }

    /// With a row of `y` for each of the input's.
    pub(super) fn product(&self, weights: &Weights, input: Input, y: &Buffer) -> Product {
        assert!(weights.cols == input.cols as usize && weights.rows == y.width);
        let grid = self.grids.borrow()[&weights.format];
        Product {
            weights: weights.address,
            grid: grid.address,
            y: y.address,
            input,
            format: weights.format as u32,
            rows: word(weights.rows),
            outputs: word(y.rows),
            outputs_per_input: 1,
            groups: 1,
            grid_points: word(grid.points),
            ..Product::default()
        }
    }
}

/// The first two constants of formats.glsl.
pub(super) fn format_bits(products: &[Product]) -> [usize; 2] {
    let mut bits = [0; 2];
    for product in products {
        bits[product.format as usize / 32] |= 1 << (product.format % 32);
    }
    bits
}

/// For each byte, the signed levels of its two nibbles. GLSL has no instruction that picks bytes.
fn level_pairs(levels: [u8; 16], zero: u8) -> Vec<u32> {
    let level = |nibble: usize| u32::from(levels[nibble].wrapping_sub(zero));
    (0..256).map(|byte| level(byte % 16) | level(byte / 16) << 16).collect()
}

/// The format's codebook as the kernels read it: four levels as bytes, or eight digits as nibbles.
fn grid(format: Format, api: Api) -> Vec<u32> {
    let (points, levels): (&[u16], _) = match format {
        Format::IQ4_NL | Format::IQ4_XS if api == Api::Vulkan => return level_pairs(plain::IQ4_LEVELS, 128),
        Format::MXFP4 if api == Api::Vulkan => return level_pairs(plain::FP4_LEVELS, 16),
        Format::IQ3_S => (&grids::IQ3_S.halves, Some(grids::IQ3_S_LEVELS)),
        Format::IQ3_XXS => (&grids::IQ3_XXS.halves, Some(grids::IQ3_XXS_LEVELS)),
        Format::IQ2_S => (&grids::IQ2_S.halves, None),
        Format::IQ2_XS => (&grids::IQ2_XS.halves, None),
        Format::IQ2_XXS => (&grids::IQ2_XXS.halves, None),
        Format::IQ1_S | Format::IQ1_M => (&grids::IQ1.halves, None),
        _ => (&[], None),
    };
    let word = |point: &u16| match levels {
        Some(levels) => u32::from_le_bytes([0, 1, 2, 3].map(|i| levels[usize::from(point >> grids::shift(i) & 7)])),
        None => (0..8).map(|i| u32::from(point >> grids::shift(i) & 3) << (4 * i)).sum(),
    };
    points.iter().map(word).collect()
}

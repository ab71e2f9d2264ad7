//! Tensors that are worked out from stored ones while they are read.

use std::ops::Range;
use std::sync::Arc;

use strata_kernels::Format;

use super::raw::Raw;
use super::source::Source;
use super::{Error, Tensor};

/// The weights of an MXFP4 block, and the bytes of their codes.
const BLOCK_WEIGHTS: usize = 32;
const BLOCK_CODES: usize = BLOCK_WEIGHTS / 2;

pub(super) struct Derived {
    format: Format,
    cols: usize,
    recipe: Recipe,
}

enum Recipe {
    Widened(Raw),
    Encoded(Tensor),
    Fp8 {
        values: Raw,
        scales: Tensor,
        tile: [usize; 2],
    },
    Mxfp4 {
        codes: Raw,
        exponents: Raw,
    },
    /// Of each of its matrices.
    Transposed(Tensor),
    EverySecondRow {
        both: Tensor,
        which: usize,
    },
}

impl Tensor {
    fn derive(format: Format, shape: Vec<usize>, recipe: Recipe) -> Self {
        let cols = shape.last().copied().unwrap_or(1);
        Self::of_derived(format, shape, Derived { format, cols, recipe })
    }

    /// As f32.
    pub(crate) fn widened(raw: Raw) -> Self {
        Self::derive(Format::F32, raw.shape.clone(), Recipe::Widened(raw))
    }

    /// Its rows must be whole blocks of that format.
    pub(crate) fn encoded(&self, format: Format) -> Self {
        Self::derive(format, self.shape.clone(), Recipe::Encoded(self.clone()))
    }

    /// As BF16. `None` unless there is a scale for each tile of so many rows and columns.
    pub(crate) fn from_fp8(values: Raw, scales: Tensor, tile: [usize; 2]) -> Option<Self> {
        let [rows, cols] = values.shape[..] else { return None };
        let fits = !tile.contains(&0) && scales.shape == [rows.div_ceil(tile[0]), cols.div_ceil(tile[1])];
        fits.then(|| Self::derive(Format::BF16, vec![rows, cols], Recipe::Fp8 { values, scales, tile }))
    }

    /// From bytes that each hold two neighbours. `None` unless there is an exponent for each block.
    pub(crate) fn from_mxfp4(codes: Raw, exponents: Raw) -> Option<Self> {
        let mut shape = exponents.shape.clone();
        *shape.last_mut()? *= BLOCK_WEIGHTS;
        let fits = codes.bytes() == BLOCK_CODES * exponents.len() && exponents.bytes() == exponents.len();
        fits.then(|| Self::derive(Format::MXFP4, shape, Recipe::Mxfp4 { codes, exponents }))
    }

    /// Each of its matrices. `None` unless it is a stack of them, in floats.
    pub(crate) fn transposed(&self) -> Option<Self> {
        let [count, rows, cols] = self.shape[..] else { return None };
        self.format
            .is_float()
            .then(|| Self::derive(self.format, vec![count, cols, rows], Recipe::Transposed(self.clone())))
    }

    /// As `alternate(which, 1)`, but without a list of all the rows, of which experts have millions.
    pub(crate) fn every_second_row(&self, which: usize) -> Option<Self> {
        let shape = vec![self.rows() / 2, self.cols()];
        let recipe = Recipe::EverySecondRow { both: self.clone(), which };
        self.rows().is_multiple_of(2).then(|| Self::derive(self.format, shape, recipe))
    }
}

impl Derived {
    pub fn is_fp8(&self) -> bool {
        matches!(self.recipe, Recipe::Fp8 { .. })
    }

    pub fn sources(&self) -> Vec<&Arc<Source>> {
        match &self.recipe {
            Recipe::Widened(raw) => vec![&raw.source],
            Recipe::Encoded(from) | Recipe::Transposed(from) | Recipe::EverySecondRow { both: from, .. } => {
                from.sources()
            }
            Recipe::Fp8 { values, scales, .. } => [vec![&values.source], scales.sources()].concat(),
            Recipe::Mxfp4 { codes, exponents } => vec![&codes.source, &exponents.source],
        }
    }

    /// Fills `bytes` with its own from `start` on.
    pub fn read(&self, start: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let row_bytes = self.format.bytes(self.cols);
        let rows = self.rows(start / row_bytes..(start + bytes.len()).div_ceil(row_bytes))?;
        bytes.copy_from_slice(&rows[start % row_bytes..][..bytes.len()]);
        Ok(())
    }

    fn rows(&self, rows: Range<usize>) -> Result<Vec<u8>, Error> {
        let cols = self.cols;
        let numbers = rows.start * cols..rows.end * cols;
        let values = match &self.recipe {
            Recipe::Widened(raw) => raw.floats(numbers)?,
            Recipe::Encoded(tensor) => tensor.floats(rows)?,
            Recipe::Fp8 { values, scales, tile } => scaled(values.floats(numbers)?, rows, scales, *tile)?,
            Recipe::Transposed(stack) => transposed(stack, rows)?,
            Recipe::Mxfp4 { codes, exponents } => {
                let blocks = numbers.start / BLOCK_WEIGHTS..numbers.end / BLOCK_WEIGHTS;
                let codes = codes.read(BLOCK_CODES * blocks.start..BLOCK_CODES * blocks.end)?;
                return Ok(mxfp4_blocks(&codes, &exponents.read(blocks)?));
            }
            Recipe::EverySecondRow { both, which } => {
                let mut bytes = vec![0; 2 * rows.len() * both.row_bytes()];
                both.read(2 * rows.start, &mut bytes)?;
                return Ok(Vec::from_iter(bytes.chunks(both.row_bytes()).skip(*which).step_by(2)).concat());
            }
        };
        let mut bytes = vec![0; self.format.bytes(values.len())];
        self.format.encode(&values, &mut bytes);
        Ok(bytes)
    }
}

fn scaled(
    mut values: Vec<f32>,
    rows: Range<usize>,
    scales: &Tensor,
    [height, width]: [usize; 2],
) -> Result<Vec<f32>, Error> {
    let first = rows.start / height;
    let factors = scales.floats(first..rows.end.div_ceil(height))?;
    let cols = values.len() / rows.len();
    for (row, values) in rows.zip(values.chunks_mut(cols)) {
        for (values, factor) in values.chunks_mut(width).zip(&factors[(row / height - first) * scales.cols()..]) {
            for value in values {
                *value *= factor;
            }
        }
    }
    Ok(values)
}

/// `rows` counts the columns of one matrix after the other.
fn transposed(stack: &Tensor, rows: Range<usize>) -> Result<Vec<f32>, Error> {
    let height = stack.shape[1];
    let width = stack.cols();
    let first = rows.start / width;
    let matrices = stack.floats(first * height..rows.end.div_ceil(width) * height)?;
    let mut values = Vec::with_capacity(rows.len() * height);
    for row in rows {
        let top = (row / width - first) * height * width + row % width;
        values.extend(matrices[top..].iter().step_by(width).take(height));
    }
    Ok(values)
}

/// GGUF's block is its exponent, and then bytes that hold weight `j` and weight `j + 16`.
fn mxfp4_blocks(codes: &[u8], exponents: &[u8]) -> Vec<u8> {
    let mut blocks = Vec::with_capacity(codes.len() + exponents.len());
    for (codes, &exponent) in codes.as_chunks::<BLOCK_CODES>().0.iter().zip(exponents) {
        let code = |weight: usize| codes[weight / 2] >> (4 * (weight % 2)) & 15;
        blocks.push(exponent);
        blocks.extend((0..BLOCK_CODES).map(|j| code(j) | code(j + BLOCK_CODES) << 4));
    }
    blocks
}

//! A weight matrix in host memory.

use std::ops::Range;

use crate::quant::panel::{Pack, Restore, Source};
use crate::quant::{Decode, Visitor};
use crate::simd::MAX_LANES;
use crate::{Bytes, Format, Isa};

/// The most rows that are packed together.
const BAND_ROWS: usize = 1024;

/// How the input of a quantized matrix meets it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// Rounded, with a scale for each 32 values.
    Int8,
    /// As it is, which is many times slower.
    F32,
}

impl Precision {
    pub(crate) fn rounds_for(self, format: Format) -> bool {
        self == Self::Int8 && !format.is_float()
    }
}

/// The order of a matrix's bytes that one instruction set reads fastest. No GPU can read it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Packing {
    lanes: usize,
    band_rows: usize,
    is_wide: bool,
}

impl Packing {
    /// `None` if it would gain nothing. A stack of matrices can be sliced into them after it is packed.
    pub fn new(isa: Isa, format: Format, rows: usize, is_stacked: bool) -> Option<Self> {
        let fits = |band: &usize| !is_stacked || rows.is_multiple_of(*band);
        let band_rows = (MAX_LANES..=BAND_ROWS).rev().step_by(MAX_LANES).find(fits)?;
        (isa.lanes() > 1 && !format.is_float()).then_some(Self { lanes: isa.lanes(), band_rows, is_wide: false })
    }

    /// Spends memory to spare the kernels a codebook, if the format has such a form.
    pub fn widened(self, format: Format) -> Self {
        Self { is_wide: format.has_wide_form(), ..self }
    }

    /// The size of this many weights once they are packed.
    pub fn bytes(self, format: Format, weights: usize) -> usize {
        if self.is_wide { format.wide_bytes(weights) } else { format.bytes(weights) }
    }

    pub fn band_rows(self) -> usize {
        self.band_rows
    }

    /// Packs rows, which must start at the start of a band. `rows` has their packed size, and begins with their stored
    /// bytes. Last rows that do not fill a vector are not reordered.
    pub fn apply(self, format: Format, cols: usize, rows: &mut [u8]) {
        if self.is_wide {
            format.widen(rows);
        }
        let row_bytes = self.bytes(format, cols);
        for band in rows.chunks_mut(self.band_rows * row_bytes) {
            let whole = band.len() - band.len() % (self.lanes * row_bytes);
            visit(format, Some(self), Pack { band: &mut band[..whole], row_bytes, lanes: self.lanes });
        }
    }
}

fn visit<V: Visitor>(format: Format, packing: Option<Packing>, visitor: V) -> V::Output {
    if packing.is_some_and(|packing| packing.is_wide) { format.visit_wide(visitor) } else { format.visit(visitor) }
}

/// `rows` outputs by `cols` inputs: row after row, as GGUF stores it, unless it is packed.
#[derive(Clone)]
pub struct Matrix {
    format: Format,
    rows: usize,
    cols: usize,
    row_bytes: usize,
    bytes: Bytes,
    packing: Option<Packing>,
}

impl Matrix {
    pub fn new(format: Format, rows: usize, cols: usize, bytes: Bytes) -> Self {
        Self::packed(format, rows, cols, bytes, None)
    }

    /// Of bytes that are already packed in this way.
    pub fn packed(format: Format, rows: usize, cols: usize, bytes: Bytes, packing: Option<Packing>) -> Self {
        let row_bytes = packing.map_or(format.bytes(cols), |packing| packing.bytes(format, cols));
        assert!(rows > 0 && cols > 0 && bytes.len() == rows * row_bytes);
        Self { format, rows, cols, row_bytes, bytes, packing }
    }

    /// With the type of its blocks as they lie in memory.
    pub(crate) fn visit<V: Visitor>(&self, visitor: V) -> V::Output {
        visit(self.format, self.packing, visitor)
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.packing.is_some()
    }

    /// The rows, `lanes` at a time, starting at a multiple of that. The matrix's last panel may have fewer.
    #[inline(always)]
    pub(crate) fn panels(&self, rows: Range<usize>, lanes: usize) -> Panels<'_> {
        assert!(self.packing.is_none_or(|packing| packing.lanes == lanes), "packed for another instruction set");
        let packed_rows = self.packing.map_or(0, |_| self.rows - self.rows % lanes);
        let band_rows = self.packing.map_or(usize::MAX, |packing| packing.band_rows);
        Panels { matrix: self, lanes, packed_rows, band_rows, band_start: rows.start - rows.start % band_rows, rows }
    }

    /// Random weights that keep the size of their input, for tests and benchmarks.
    pub fn random(format: Format, rows: usize, cols: usize, rng: &mut fastrand::Rng) -> std::io::Result<Self> {
        let mut arena = crate::Arena::new(rows * format.bytes(cols))?;
        format.randomize(&mut arena, (cols as f32).sqrt().recip(), rng);
        Ok(Self::new(format, rows, cols, arena.freeze()))
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Where these rows are in [`Matrix::bytes`].
    #[inline]
    pub fn span(&self, rows: Range<usize>) -> Range<usize> {
        rows.start * self.row_bytes..rows.end * self.row_bytes
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(self.packing.is_none_or(|packing| [rows.start, rows.end].map(|row| row % packing.band_rows) == [0; 2]));
        Self { rows: rows.len(), bytes: self.bytes.slice(self.span(rows)), ..*self }
    }

    pub fn decode_row(&self, row: usize, weights: &mut [f32]) {
        assert_eq!(weights.len(), self.cols);
        let lanes = self.packing.map_or(1, |packing| packing.lanes);
        let Some((_, Source::Packed { band, panel, .. })) = self.panels(row - row % lanes..row + 1, lanes).next()
        else {
            return self.visit(Decode::new(&self.bytes[self.span(row..row + 1)], weights));
        };
        let mut stored = vec![0; self.row_bytes];
        self.visit(Restore { band, lanes, row: panel * lanes + row % lanes, stored: &mut stored });
        self.visit(Decode::new(&stored, weights));
    }
}

pub(crate) struct Panels<'a> {
    matrix: &'a Matrix,
    rows: Range<usize>,
    lanes: usize,
    packed_rows: usize,
    band_rows: usize,
    band_start: usize,
}

impl<'a> Iterator for Panels<'a> {
    type Item = (Range<usize>, Source<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let matrix = self.matrix;
        let rows = self.rows.start..self.rows.end.min(self.rows.start + self.lanes);
        if rows.is_empty() {
            return None;
        }
        self.rows.start = rows.end;
        if rows.start >= self.packed_rows {
            return Some((rows.clone(), Source::Stored(&matrix.bytes[matrix.span(rows)])));
        }
        if rows.start == self.band_start + self.band_rows {
            self.band_start = rows.start;
        }
        let band = &matrix.bytes[matrix.span(self.band_start..self.packed_rows.min(self.band_start + self.band_rows))];
        let panel = (rows.start - self.band_start) / self.lanes;
        Some((rows, Source::Packed { band, row_bytes: matrix.row_bytes, panel }))
    }
}

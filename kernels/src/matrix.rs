//! A weight matrix in host memory.

use std::ops::Range;

use crate::quant::panel::{Pack, Restore, Source};
use crate::simd::MAX_LANES;
use crate::{Bytes, Format, Isa};

/// The most rows that are packed together.
const BAND_ROWS: usize = 1024;

/// The order of a matrix's bytes that one instruction set reads fastest. No GPU can read it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Packing {
    lanes: usize,
    band_rows: usize,
}

impl Packing {
    /// `None` if it would gain nothing. A stack of matrices can be sliced into them after it is packed.
    pub fn new(isa: Isa, format: Format, rows: usize, is_stacked: bool) -> Option<Self> {
        let fits = |band: &usize| !is_stacked || rows.is_multiple_of(*band);
        let band_rows = (MAX_LANES..=BAND_ROWS).rev().step_by(MAX_LANES).find(fits)?;
        (isa.lanes() > 1 && !format.is_float()).then_some(Self { lanes: isa.lanes(), band_rows })
    }

    pub fn band_rows(self) -> usize {
        self.band_rows
    }

    /// Packs rows, which must start at the start of a band. Last rows that do not fill a vector stay as they are.
    pub fn apply(self, format: Format, cols: usize, rows: &mut [u8]) {
        let row_bytes = format.bytes(cols);
        for band in rows.chunks_mut(self.band_rows * row_bytes) {
            let whole = band.len() - band.len() % (self.lanes * row_bytes);
            format.visit(Pack { band: &mut band[..whole], row_bytes, lanes: self.lanes });
        }
    }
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
        assert!(rows > 0 && cols > 0 && bytes.len() == rows * format.bytes(cols));
        Self { format, rows, cols, row_bytes: format.bytes(cols), bytes, packing: None }
    }

    /// Says that the bytes are packed in this way.
    pub fn with_packing(self, packing: Option<Packing>) -> Self {
        Self { packing, ..self }
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.packing.is_some()
    }

    /// The `lanes` rows from `first` on, or as many of them as there are.
    #[inline]
    pub(crate) fn panel(&self, first: usize, lanes: usize) -> Source<'_> {
        let whole_rows = self.rows - self.rows % lanes;
        let Some(packing) = self.packing.filter(|_| first < whole_rows) else {
            return Source::Stored(&self.bytes[self.span(first..self.rows.min(first + lanes))]);
        };
        assert_eq!(packing.lanes, lanes, "the matrix was packed for another instruction set");
        let start = first - first % packing.band_rows;
        let band = &self.bytes[self.span(start..whole_rows.min(start + packing.band_rows))];
        Source::Packed { band, row_bytes: self.row_bytes, panel: (first - start) / lanes }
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
    pub fn span(&self, rows: Range<usize>) -> Range<usize> {
        rows.start * self.row_bytes..rows.end * self.row_bytes
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(self.packing.is_none_or(|packing| [rows.start, rows.end].map(|row| row % packing.band_rows) == [0; 2]));
        Self { rows: rows.len(), bytes: self.bytes.slice(self.span(rows)), ..*self }
    }

    pub fn decode_row(&self, row: usize, weights: &mut [f32]) {
        let lanes = self.packing.map_or(1, |packing| packing.lanes);
        let Source::Packed { band, panel, .. } = self.panel(row - row % lanes, lanes) else {
            return self.format.decode(&self.bytes[self.span(row..row + 1)], weights);
        };
        let mut stored = vec![0; self.row_bytes];
        self.format.visit(Restore { band, lanes, row: panel * lanes + row % lanes, stored: &mut stored });
        self.format.decode(&stored, weights);
    }
}

/// `down · (silu(gate · x) * (up · x))`
#[derive(Clone)]
pub struct Expert {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

impl Expert {
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

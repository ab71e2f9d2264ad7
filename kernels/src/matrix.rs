//! A weight matrix in host memory.

use std::ops::Range;

use crate::{Bytes, Format};

/// `rows` outputs by `cols` inputs, row after row, as GGUF stores it.
#[derive(Clone)]
pub struct Matrix {
    format: Format,
    rows: usize,
    cols: usize,
    bytes: Bytes,
}

impl Matrix {
    pub fn new(format: Format, rows: usize, cols: usize, bytes: Bytes) -> Self {
        assert!(rows > 0 && cols > 0 && bytes.len() == rows * format.bytes(cols));
        Self { format, rows, cols, bytes }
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
        let row_bytes = self.bytes.len() / self.rows;
        rows.start * row_bytes..rows.end * row_bytes
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self::new(self.format, rows.len(), self.cols, self.bytes.slice(self.span(rows)))
    }

    pub fn decode_row(&self, row: usize, weights: &mut [f32]) {
        self.format.decode(&self.bytes[self.span(row..row + 1)], weights);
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

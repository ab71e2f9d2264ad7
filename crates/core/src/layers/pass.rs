//! What layers see of a forward pass.

use strata_kernels::{Device, Matrix};

use super::wiring::{MatrixId, Norm, TableId, VectorId};
use crate::backend::{Backend, Buffer};
use crate::protocol::engine::Token;

/// A loaded [`Manifest`](super::Manifest), without its experts.
pub struct Weights<D: Device> {
    pub matrices: Vec<D::Matrix>,
    pub vectors: Vec<D::Vector>,
    pub tables: Vec<Table>,
}

/// Rows in host memory or on disk, in one or more parts.
pub struct Table(pub Vec<Matrix>);

impl Table {
    fn locate(&self, mut row: usize) -> (&Matrix, usize) {
        for part in &self.0 {
            match row.checked_sub(part.rows()) {
                Some(later) => row = later,
                None => return (part, row),
            }
        }
        panic!("a row beyond the table's end")
    }

    pub fn read_ahead(&self, row: usize) {
        let (part, row) = self.locate(row);
        part.bytes().read_ahead(part.span(row..row + 1));
    }

    pub fn decode(&self, row: usize, values: &mut [f32]) {
        let (part, row) = self.locate(row);
        part.decode_row(row, values);
    }
}

pub struct Pass<'a, B: Backend> {
    pub backend: &'a B,
    pub device: &'a B::Device,
    pub weights: &'a Weights<B::Device>,
    /// For each row, its sequence up to and including its own token.
    pub histories: &'a [&'a [Token]],
    /// The rope angles of each row's position, and for sparse layers, of the start of its block.
    pub angles: Buffer<B>,
    pub block_angles: Option<Buffer<B>>,
}

impl<B: Backend> Pass<'_, B> {
    pub fn linear(&self, matrix: MatrixId, x: &Buffer<B>) -> Buffer<B> {
        self.device.linear(&self.weights.matrices[matrix.0], x)
    }

    pub fn linears<const N: usize>(&self, matrices: [MatrixId; N], x: &Buffer<B>) -> [Buffer<B>; N] {
        self.device.linears(matrices.map(|matrix| &self.weights.matrices[matrix.0]), x)
    }

    pub fn norm(&self, norm: Norm, x: &Buffer<B>) -> Buffer<B> {
        self.device.norm(x, self.vector(norm.weights), norm.size, norm.epsilon)
    }

    pub fn vector(&self, vector: VectorId) -> &<B::Device as Device>::Vector {
        &self.weights.vectors[vector.0]
    }

    pub fn table(&self, table: TableId) -> &Table {
        &self.weights.tables[table.0]
    }
}

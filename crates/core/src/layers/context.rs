//! What layers see of a forward pass.

use strata_kernels::{Device, Rope};

use super::rope::RopeId;
use super::{Experts, ImageInput, MatrixId, RmsNorm, RopeSpec, Table, TableId, VectorId, Weights};
use crate::protocol::engine::Token;

/// An entry for each row of the batch.
#[derive(Default)]
pub struct BatchTokens<'a> {
    /// The row's sequence, up to and including its own token.
    pub histories: Vec<&'a [Token]>,
    pub images: Vec<ImageInput<'a>>,
}

pub struct ForwardContext<'a, D: Device> {
    pub device: &'a D,
    pub experts: &'a dyn Experts<D>,
    pub tokens: &'a BatchTokens<'a>,
    weights: &'a Weights<D>,
    /// By [`RopeId`].
    angles: Vec<D::Buffer>,
}

impl<'a, D: Device> ForwardContext<'a, D> {
    /// The device has begun the batch.
    pub fn new(
        device: &'a D,
        weights: &'a Weights<D>,
        experts: &'a dyn Experts<D>,
        tokens: &'a BatchTokens<'a>,
        ropes: &[RopeSpec],
    ) -> Self {
        let angles = ropes.iter().map(|rope| rope.angles(device, tokens)).collect();
        Self { device, experts, tokens, weights, angles }
    }

    pub fn linear(&self, matrix: MatrixId, x: &D::Buffer) -> D::Buffer {
        self.device.linear(&self.weights.matrices[matrix.0], x)
    }

    pub fn linears<const N: usize>(&self, matrices: [MatrixId; N], x: &D::Buffer) -> [D::Buffer; N] {
        self.device.linears(matrices.map(|matrix| &self.weights.matrices[matrix.0]), x)
    }

    pub fn rms_norm(&self, norm: RmsNorm, x: &D::Buffer) -> D::Buffer {
        self.device.rms_norm(x, self.vector(norm.weights), norm.size, norm.epsilon)
    }

    pub fn rope(&self, id: RopeId, x: &mut D::Buffer, rope: Rope) {
        self.device.rope(x, &self.angles[id.0], rope);
    }

    pub fn vector(&self, vector: VectorId) -> &D::Vector {
        &self.weights.vectors[vector.0]
    }

    pub fn table(&self, table: TableId) -> &Table {
        &self.weights.tables[table.0]
    }
}

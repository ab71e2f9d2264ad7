//! What layers see of a forward pass.

use strata_kernels::{Activation, Device, Gelu, Heads, Norm, Rope};

use super::rope::RopeId;
use super::{Experts, ImageInput, LayerNorm, Linear, MatrixId, RmsNorm, RopeSpec, Table, TableId, VectorId, Weights};
use crate::protocol::engine::Token;

/// An entry for each row of the batch.
#[derive(Default)]
pub struct BatchTokens<'a> {
    /// The row's sequence, up to and including its own token.
    pub histories: Vec<&'a [Token]>,
    pub images: Vec<ImageInput<'a>>,
    /// Whether the token belongs to the document that follows a reranker's query.
    pub in_document: Vec<bool>,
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
        self.device.linear(self.weights.matrix(matrix), x)
    }

    pub fn linears<const N: usize>(&self, matrices: [MatrixId; N], x: &D::Buffer) -> [D::Buffer; N] {
        self.device.linears(matrices.map(|matrix| self.weights.matrix(matrix)), x)
    }

    pub fn grouped_linear(&self, matrix: MatrixId, x: &D::Buffer) -> D::Buffer {
        self.device.grouped_linear(self.weights.matrix(matrix), x)
    }

    pub fn affine(&self, linear: Linear, x: &D::Buffer, gelu: Option<Gelu>) -> D::Buffer {
        linear.forward(self.device, self.weights, x, gelu)
    }

    pub fn layer_norm(&self, norm: LayerNorm, x: &D::Buffer) -> D::Buffer {
        norm.forward(self.device, self.weights, x)
    }

    pub fn add_bias(&self, x: &mut D::Buffer, bias: Option<VectorId>) {
        if let Some(bias) = bias {
            self.device.bias(x, self.vector(bias), None);
        }
    }

    /// The normed rows, and the matrix times them.
    pub fn normed_linear(&self, matrix: MatrixId, norm: RmsNorm, x: &D::Buffer) -> [D::Buffer; 2] {
        self.device.normed_linear(self.weights.matrix(matrix), x, self.norm(norm))
    }

    /// `matrix · (norm(x) * activation(gates))`
    pub fn gated_linear(
        &self,
        matrix: MatrixId,
        x: D::Buffer,
        norm: Option<RmsNorm>,
        gates: &D::Buffer,
        activation: Activation,
    ) -> D::Buffer {
        self.device.gated_linear(self.weights.matrix(matrix), x, norm.map(|norm| self.norm(norm)), gates, activation)
    }

    pub fn rms_norm(&self, norm: RmsNorm, x: &D::Buffer) -> D::Buffer {
        self.device.rms_norm(x, self.norm(norm))
    }

    /// For queries and keys.
    pub fn norm_rope(&self, both: [(&D::Buffer, RmsNorm, RopeId); 2], rope: Rope) -> [D::Buffer; 2] {
        let heads = both.map(|(x, norm, id)| Heads { x, norm: self.norm(norm), angles: &self.angles[id.0] });
        self.device.norm_rope(heads, rope)
    }

    pub fn rope(&self, id: RopeId, x: &mut D::Buffer, rope: Rope) {
        self.device.rope(x, &self.angles[id.0], rope);
    }

    pub fn vector(&self, vector: VectorId) -> &D::Vector {
        self.weights.vector(vector)
    }

    pub fn table(&self, table: TableId) -> &Table {
        &self.weights.tables[table.0]
    }

    fn norm(&self, RmsNorm { weights, size, epsilon }: RmsNorm) -> Norm<'_, D> {
        Norm { weights: self.vector(weights), size, epsilon }
    }
}

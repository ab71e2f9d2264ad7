//! A model's tensors, before and after they are loaded.

use strata_kernels::check::Operation;
use strata_kernels::{Activation, CacheSpec, Device, Matrix};

use crate::store::Tensor;

#[derive(Clone, Copy)]
pub struct MatrixId(pub usize);
#[derive(Clone, Copy)]
pub struct VectorId(pub usize);
#[derive(Clone, Copy)]
pub struct TableId(pub usize);

/// An RMS norm of each `size` values.
#[derive(Clone, Copy)]
pub struct RmsNorm {
    pub weights: VectorId,
    pub size: usize,
    pub epsilon: f32,
}

/// Each tensor has a layer's `count` matrices or vectors on top of each other.
pub struct ExpertTensors {
    pub count: usize,
    pub top_k: usize,
    pub gate: Option<Tensor>,
    pub up: Tensor,
    pub down: Tensor,
    /// For gate, up and down. They count as dense weights, since a GPU holds them all.
    pub biases: Option<[Tensor; 3]>,
    pub activation: Activation,
}

impl ExpertTensors {
    pub fn stacks(&self) -> Vec<&Tensor> {
        self.gate.iter().chain([&self.up, &self.down]).collect()
    }

    pub fn bytes(&self) -> usize {
        self.stacks().into_iter().map(Tensor::bytes).sum()
    }

    /// Of one expert's gate, up and down.
    pub fn matrix_bytes(&self) -> [usize; 3] {
        [self.gate.as_ref().map_or(0, Tensor::bytes), self.up.bytes(), self.down.bytes()].map(|all| all / self.count)
    }

    pub fn biases(&self) -> &[Tensor] {
        self.biases.as_ref().map_or(&[], |biases| biases)
    }
}

/// Everything that a backend must load. Layers refer to it by index.
#[derive(Default)]
pub struct Manifest {
    pub matrices: Vec<Tensor>,
    /// Loaded as f32, column after column.
    pub vectors: Vec<Tensor>,
    pub experts: Vec<ExpertTensors>,
    /// Rows that the host looks up.
    pub tables: Vec<Tensor>,
    pub caches: Vec<CacheSpec>,
    /// What the layers ask of a device beside products and plain operations on rows. A GPU is checked in these.
    pub operations: Vec<Operation>,
    /// Names and shapes that were asked for in vain.
    pub missing: Vec<(String, Vec<usize>)>,
    /// At least as many floats as any one part of a layer has in its buffers, for each token.
    pub scratch_floats: usize,
    /// What all recurrent layers keep of each token of a draft, until that has been checked.
    pub journal_floats: usize,
    /// The most tokens that sparse attention reads.
    pub attended_tokens: Option<usize>,
}

impl Manifest {
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let experts = self.experts.iter().flat_map(|layer| layer.stacks().into_iter().chain(layer.biases()));
        self.matrices.iter().chain(&self.vectors).chain(&self.tables).chain(experts)
    }

    pub fn dense_bytes(&self) -> usize {
        dense_bytes(&self.matrices, &self.vectors)
    }

    pub fn dense_tensors(&self) -> usize {
        self.matrices.len() + self.vectors.len()
    }
}

/// Once they are loaded.
pub fn dense_bytes(matrices: &[Tensor], vectors: &[Tensor]) -> usize {
    let vector_bytes: usize = vectors.iter().map(|vector| 4 * vector.rows() * vector.cols()).sum();
    matrices.iter().map(Tensor::bytes).sum::<usize>() + vector_bytes
}

/// A loaded [`Manifest`] or a part of one, without its experts.
pub struct Weights<D: Device> {
    /// How many come before the part.
    pub first_matrix: usize,
    pub first_vector: usize,
    pub matrices: Vec<D::Matrix>,
    pub vectors: Vec<D::Vector>,
    pub tables: Vec<Table>,
}

impl<D: Device> Weights<D> {
    pub fn matrix(&self, id: MatrixId) -> &D::Matrix {
        &self.matrices[id.0 - self.first_matrix]
    }

    pub fn vector(&self, id: VectorId) -> &D::Vector {
        &self.vectors[id.0 - self.first_vector]
    }
}

/// Rows in host memory or on disk, in one or more parts.
#[derive(Clone)]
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

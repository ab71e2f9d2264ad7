//! The experts of a mixture.

use std::sync::{Arc, OnceLock};

use crate::{Activation, Matrix};

/// `down · activation(up · x, gate · x)`
#[derive(Clone)]
pub struct Expert {
    /// Without one, the output of `up` is its own gate.
    pub gate: Option<Matrix>,
    pub up: Matrix,
    pub down: Matrix,
    /// For the outputs of gate, up and down.
    pub biases: Option<Arc<[Vec<f32>; 3]>>,
    pub activation: Activation,
}

impl Expert {
    pub fn swiglu([gate, up, down]: [Matrix; 3]) -> Self {
        Self { gate: Some(gate), up, down, biases: None, activation: Activation::Silu }
    }

    pub fn matrices(&self) -> [Option<&Matrix>; 3] {
        [self.gate.as_ref(), Some(&self.up), Some(&self.down)]
    }

    pub fn bytes(&self) -> usize {
        self.matrices().into_iter().flatten().map(|matrix| matrix.bytes().len()).sum()
    }

    pub fn matrices_mut(&mut self) -> [Option<&mut Matrix>; 3] {
        [self.gate.as_mut(), Some(&mut self.up), Some(&mut self.down)]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExpertId {
    /// Counts only the layers that have experts.
    pub layer: usize,
    pub index: usize,
}

/// An expert that is in host memory, or on its way there.
pub type Fetched = Arc<OnceLock<Expert>>;

/// Where devices get experts from. A layer's experts all have the same shapes and weight types.
pub trait ExpertSource {
    /// For its shapes, biases and activation. Its matrices may lie on disk.
    fn describe(&self, expert: ExpertId) -> &Expert;

    /// In the same order. Any that must be read are asked for at once, and not waited for.
    fn fetch(&self, experts: &[ExpertId]) -> Vec<Fetched> {
        experts.iter().map(|&id| Arc::new(self.describe(id).clone().into())).collect()
    }
}

/// By layer and index.
impl ExpertSource for Vec<Vec<Expert>> {
    fn describe(&self, expert: ExpertId) -> &Expert {
        &self[expert.layer][expert.index]
    }
}

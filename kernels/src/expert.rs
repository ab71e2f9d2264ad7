//! The experts of a mixture.

use std::sync::Arc;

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
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExpertId {
    /// Counts only the layers that have experts.
    pub layer: usize,
    pub index: usize,
}

/// Where devices get experts from. A layer's experts all have the same shapes and weight types.
pub trait ExpertSource {
    /// Their bytes in host memory, in the same order.
    fn fetch(&self, experts: &[ExpertId]) -> Vec<Expert>;
}

/// By layer and index.
impl ExpertSource for Vec<Vec<Expert>> {
    fn fetch(&self, experts: &[ExpertId]) -> Vec<Expert> {
        experts.iter().map(|id| self[id.layer][id.index].clone()).collect()
    }
}

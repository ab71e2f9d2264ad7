//! The experts of a mixture, and the routing of tokens to them.

use crate::Matrix;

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

/// Each token goes to the `top_k` experts with the highest logits, weighted by a softmax.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Routing {
    pub top_k: usize,
    /// The softmax is over the chosen experts, and not over all.
    pub normalize: bool,
}

/// One of a token's experts.
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct RoutedExpert {
    pub expert: u32,
    pub weight: f32,
}

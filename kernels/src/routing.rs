//! The routing of tokens to experts.

use crate::Device;

/// Each token goes to the `top_k` experts with the highest scores, which also weigh them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Routing {
    pub top_k: usize,
    pub scoring: Scoring,
    /// The chosen experts' weights add up to 1, before they are multiplied by `scale`.
    pub normalize: bool,
    pub scale: f32,
    /// The experts are so many equal groups, of which a token uses those with the best two scores.
    pub groups: usize,
    pub used_groups: usize,
}

impl Routing {
    pub const fn softmax(top_k: usize) -> Self {
        Self { top_k, scoring: Scoring::Softmax, normalize: true, scale: 1.0, groups: 1, used_groups: 1 }
    }
}

/// From logits to scores.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scoring {
    /// Takes no bias and no groups.
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// What a layer routes a pass's rows by.
pub struct Router<'a, D: Device> {
    pub logits: &'a D::Buffer,
    pub bias: Option<ChoiceBias<'a, D>>,
    /// For each expert, a factor on its weight.
    pub scales: Option<&'a D::Vector>,
}

impl<'a, D: Device> Router<'a, D> {
    pub fn new(logits: &'a D::Buffer) -> Self {
        Self { logits, bias: None, scales: None }
    }
}

/// Added to the scores for the choice, but not for the weights.
pub enum ChoiceBias<'a, D: Device> {
    AllRows(&'a D::Vector),
    EachRow(&'a D::Buffer),
}

/// One of a token's experts.
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct RoutedExpert {
    pub expert: u32,
    pub weight: f32,
}

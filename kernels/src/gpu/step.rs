//! Small operations on each value of a buffer, as in step.cuh.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use crate::{Activation, Function};

#[derive(Clone, Copy)]
pub(super) enum StepKind {
    Add = 1,
    Inject,
    Scale,
    Silu,
    SoftCap,
    ReluSquared,
    Gate,
    RowGate,
    Mix,
    Convolve,
}

/// `Activation` in common.cuh.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Gating {
    kind: u32,
    limit: f32,
}

impl From<Activation> for Gating {
    fn from(activation: Activation) -> Self {
        let (kind, limit) = match activation {
            Activation::Sigmoid => (0, 0.0),
            Activation::Silu => (1, 0.0),
            Activation::Gelu => (2, 0.0),
            Activation::Relu => (3, 0.0),
            Activation::ClampedSilu { limit } => (4, limit),
            Activation::OffsetSilu { limit } => (5, limit),
        };
        Self { kind, limit }
    }
}

/// The default does nothing.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Step {
    pub out: Address,
    pub operand: Address,
    pub rows: Address,
    pub kind: u32,
    pub streams: u32,
    pub factor: f32,
    pub activation: Gating,
    pub state_offset: u32,
    pub taps: u32,
    pub dilation: u32,
}

impl Step {
    pub fn of(kind: StepKind) -> Self {
        Self { kind: kind as u32, ..Self::default() }
    }

    pub fn applying(function: Function) -> Self {
        match function {
            Function::Scale(factor) => Self { factor, ..Self::of(StepKind::Scale) },
            Function::Silu(factor) => Self { factor, ..Self::of(StepKind::Silu) },
            Function::SoftCap(factor) => Self { factor, ..Self::of(StepKind::SoftCap) },
            Function::ReluSquared => Self::of(StepKind::ReluSquared),
        }
    }

    pub fn is(&self, kind: StepKind) -> bool {
        self.kind == kind as u32
    }
}

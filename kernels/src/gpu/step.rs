//! Small operations on each value of a buffer, as in step.cuh.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;

#[derive(Clone, Copy)]
pub(super) enum StepKind {
    Add = 1,
    Inject,
    Silu,
    Gate,
    RowGate,
    Mix,
    Convolve,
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
    pub is_silu: u32,
    pub state_offset: u32,
    pub taps: u32,
    pub dilation: u32,
    pub unused: u32,
}

impl Step {
    pub fn of(kind: StepKind) -> Self {
        Self { kind: kind as u32, ..Self::default() }
    }

    pub fn is(&self, kind: StepKind) -> bool {
        self.kind == kind as u32
    }
}

//! A gated MLP: `down · (silu(gate · x) * (up · x))`.

use strata_kernels::{Activation, Device};

use super::{Builder, ForwardContext, MatrixId};
use crate::store::Error;

pub struct Mlp {
    gate: MatrixId,
    up: MatrixId,
    down: MatrixId,
}

impl Mlp {
    /// Its tensors are `ffn_gate`, `ffn_up` and `ffn_down`, each with the `suffix`.
    pub fn new(builder: &mut Builder, suffix: &str, width: usize) -> Result<Self, Error> {
        // With the int8 form of the product.
        builder.scratch(5 * width / 2);
        Ok(Self {
            gate: builder.matrix(&format!("ffn_gate{suffix}"), width, builder.hidden)?,
            up: builder.matrix(&format!("ffn_up{suffix}"), width, builder.hidden)?,
            down: builder.matrix(&format!("ffn_down{suffix}"), builder.hidden, width)?,
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        self.finish(cx, self.start(cx, x))
    }

    /// The outputs of up and gate.
    pub fn start<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> [D::Buffer; 2] {
        cx.linears([self.up, self.gate], x)
    }

    pub fn finish<D: Device>(&self, cx: &ForwardContext<D>, [hidden, gates]: [D::Buffer; 2]) -> D::Buffer {
        cx.gated_linear(self.down, hidden, None, &gates, Activation::Silu)
    }
}

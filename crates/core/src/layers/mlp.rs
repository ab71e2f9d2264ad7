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
        builder.scratch(2 * width);
        Ok(Self {
            gate: builder.matrix(&format!("ffn_gate{suffix}"), width, builder.hidden)?,
            up: builder.matrix(&format!("ffn_up{suffix}"), width, builder.hidden)?,
            down: builder.matrix(&format!("ffn_down{suffix}"), builder.hidden, width)?,
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let [mut hidden, gates] = cx.linears([self.up, self.gate], x);
        cx.device.gate(&mut hidden, &gates, Activation::Silu);
        drop(gates);
        cx.linear(self.down, &hidden)
    }
}

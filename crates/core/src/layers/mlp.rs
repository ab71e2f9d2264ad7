//! A gated MLP: `down · activation(up · x, gate · x)`.

use strata_kernels::{Activation, Device, Function};

use super::{Builder, ForwardContext, MatrixId};
use crate::store::Error;

pub struct Mlp {
    /// Under ReLU, up is its own gate.
    gate: Option<MatrixId>,
    up: MatrixId,
    down: MatrixId,
    activation: Activation,
}

/// The outputs of up and gate.
pub struct Started<D: Device>(D::Buffer, Option<D::Buffer>);

impl Mlp {
    /// Its tensors are `ffn_gate`, `ffn_up` and `ffn_down`, each with the `suffix`.
    pub fn new(builder: &mut Builder, suffix: &str, width: usize, activation: Activation) -> Result<Self, Error> {
        builder.scratch(Self::scratch_floats(width));
        let mut gate = None;
        if activation != Activation::Relu {
            gate = Some(builder.matrix(&format!("ffn_gate{suffix}"), width, builder.hidden)?);
        }
        Ok(Self {
            gate,
            up: builder.matrix(&format!("ffn_up{suffix}"), width, builder.hidden)?,
            down: builder.matrix(&format!("ffn_down{suffix}"), builder.hidden, width)?,
            activation,
        })
    }

    /// With the int8 form of the product.
    pub fn scratch_floats(width: usize) -> usize {
        5 * width / 2
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        self.finish(cx, self.start(cx, x))
    }

    pub fn start<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> Started<D> {
        let Some(gate) = self.gate else {
            let mut hidden = cx.linear(self.up, x);
            cx.device.apply(&mut hidden, Function::ReluSquared);
            return Started(hidden, None);
        };
        let [hidden, gates] = cx.linears([self.up, gate], x);
        Started(hidden, Some(gates))
    }

    pub fn finish<D: Device>(&self, cx: &ForwardContext<D>, Started(hidden, gates): Started<D>) -> D::Buffer {
        match gates {
            Some(gates) => cx.gated_linear(self.down, hidden, None, &gates, self.activation),
            None => cx.linear(self.down, &hidden),
        }
    }
}

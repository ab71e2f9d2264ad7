//! Mamba-2, as linear attention: C is its query, B its key, and x its value.

use strata_kernels::{Activation, Convolution, Device, Function, Rule};

use super::conv1d::CausalConv1d;
use super::recurrence::{Recurrent, read_recurrence};
use super::{Builder, ForwardContext, MatrixId, RmsNorm, VectorId};
use crate::store::{Error, Tensor};

pub struct Mamba {
    gate: MatrixId,
    qkv: MatrixId,
    time_step: MatrixId,
    output: MatrixId,
    conv1d: CausalConv1d,
    conv1d_bias: VectorId,
    recurrent: Recurrent,
    norm: RmsNorm,
}

impl Mamba {
    pub fn new(builder: &mut Builder) -> Result<Self, Error> {
        let hidden = builder.hidden;
        let kernel = builder.size("ssm.conv_kernel")?;
        let recurrence = read_recurrence(builder, Rule::Mamba)?;
        let heads = recurrence.value_heads;
        let groups = recurrence.key_heads;
        let inner = heads * recurrence.value_dim;
        let keys = groups * recurrence.key_dim;
        let channels = recurrence.channels();

        // The stored order is x, B, C.
        let as_qkv = |stored: &Tensor| stored.select([inner + keys..channels, inner..inner + keys, 0..inner]);
        let input = builder.tensor("ssm_in", &[inner + channels + heads, hidden])?;
        let [gate, stored, time_step] =
            [0..inner, inner..inner + channels, inner + channels..input.rows()].map(|rows| input.select([rows]));
        let taps = as_qkv(&builder.tensor("ssm_conv1d", &[channels, kernel])?);
        let taps = builder.add_vector(taps);
        let bias = builder.tensor("ssm_conv1d.bias", &[channels])?;
        let bias = as_qkv(&bias.reshaped(&[channels, 1]).expect("it has as many values"));
        let epsilon = builder.require("attention.layer_norm_rms_epsilon")?;
        let weights = builder.flat_vector("ssm_norm", &[groups, inner / groups])?;
        builder.scratch(2 * channels + 4 * inner + 3 * heads);
        Ok(Self {
            gate: builder.add_matrix(gate),
            qkv: builder.add_matrix(as_qkv(&stored)),
            time_step: builder.add_matrix(time_step),
            output: builder.matrix("ssm_out", hidden, inner)?,
            conv1d: CausalConv1d::new(builder, taps, channels, Convolution { kernel, dilation: 1, silu: false }),
            conv1d_bias: builder.add_vector(bias),
            recurrent: Recurrent::new(builder, recurrence)?,
            norm: RmsNorm { weights, size: inner / groups, epsilon },
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let [mut qkv, gates, time_steps] = cx.linears([self.qkv, self.gate, self.time_step], x);
        qkv = self.conv1d.forward(cx, &qkv);
        cx.add_bias(&mut qkv, Some(self.conv1d_bias));
        cx.device.apply(&mut qkv, Function::Silu(1.0));
        let mut recalled = self.recurrent.forward(cx, &qkv, &time_steps, None);
        cx.device.gate(&mut recalled, &gates, Activation::Silu);
        let [_, y] = cx.normed_linear(self.output, self.norm, &recalled);
        y
    }
}

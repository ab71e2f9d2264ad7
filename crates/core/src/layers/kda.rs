//! Kimi Delta Attention: DeltaNet with a decay for each channel of a key, and with low-rank gates.

use strata_kernels::{Activation, Convolution, Device, Recurrence, Rule};

use super::conv1d::CausalConv1d;
use super::recurrence::Recurrent;
use super::{Builder, ForwardContext, MatrixId, RmsNorm};
use crate::store::Error;

pub struct Kda {
    qkv: [MatrixId; 3],
    convolutions: [CausalConv1d; 3],
    /// Down and up, both.
    alpha: [MatrixId; 2],
    gate: [MatrixId; 2],
    beta: MatrixId,
    output: MatrixId,
    recurrent: Recurrent,
    norm: RmsNorm,
}

impl Kda {
    pub fn new(builder: &mut Builder) -> Result<Self, Error> {
        let hidden = builder.hidden;
        let heads = builder.size("attention.head_count")?;
        let dim = builder.multiple_of("kda.head_dim", 8)?;
        let kernel = builder.size("ssm.conv_kernel")?;
        let rule = Rule::ChannelDelta { lower_bound: builder.require("kda.gate_lower_bound")? };
        let recurrence =
            Recurrence { rule, key_heads: heads, value_heads: heads, group: 1, key_dim: dim, value_dim: dim };
        let width = heads * dim;

        let [q, k, v] = ["q", "k", "v"].map(|part| builder.matrix(&format!("attn_{part}"), width, hidden));
        let mut conv1d = |part: &str| -> Result<_, Error> {
            let taps = builder.vector(&format!("ssm_conv1d_{part}"), &[width, kernel])?;
            Ok(CausalConv1d::new(builder, taps, width, Convolution { kernel, dilation: 1, silu: true }))
        };
        let convolutions = [conv1d("q")?, conv1d("k")?, conv1d("v")?];
        builder.scratch(9 * width + 2 * (dim + heads));
        Ok(Self {
            qkv: [q?, k?, v?],
            convolutions,
            alpha: [builder.matrix("ssm_f_a", dim, hidden)?, builder.matrix("ssm_f_b", width, dim)?],
            gate: [builder.matrix("ssm_g_a", dim, hidden)?, builder.matrix("ssm_g_b", width, dim)?],
            beta: builder.matrix("ssm_beta", heads, hidden)?,
            output: builder.matrix("attn_output", hidden, width)?,
            recurrent: Recurrent::new(builder, recurrence)?,
            norm: builder.rms_norm("ssm_norm", dim, 1)?,
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let [mut alpha, mut gates, beta] = cx.linears([self.alpha[0], self.gate[0], self.beta], x);
        let mut parts = cx.linears(self.qkv, x);
        for (part, conv1d) in parts.iter_mut().zip(&self.convolutions) {
            *part = conv1d.forward(cx, part);
        }
        let qkv = cx.device.concat(&parts.each_ref(), 1);
        drop(parts);
        alpha = cx.linear(self.alpha[1], &alpha);
        gates = cx.linear(self.gate[1], &gates);
        let recalled = self.recurrent.forward(cx, &qkv, &alpha, Some(&beta));
        cx.gated_linear(self.output, recalled, Some(self.norm), &gates, Activation::Sigmoid)
    }
}

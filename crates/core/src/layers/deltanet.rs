//! Gated DeltaNet: linear attention with a state of fixed size.

use strata_kernels::{Activation, Convolution, Device, Recurrence, Rule};

use super::conv1d::CausalConv1d;
use super::recurrence::{Recurrent, read_recurrence};
use super::{Builder, ForwardContext, MatrixId, RmsNorm};
use crate::store::{Error, Tensor};

/// Which value heads share a key head.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HeadOrder {
    /// Those that are `key_heads` apart.
    Tiled,
    /// Neighbours.
    Grouped,
}

pub struct DeltaNet {
    qkv: MatrixId,
    gate: MatrixId,
    alpha: MatrixId,
    beta: MatrixId,
    output: MatrixId,
    conv1d: CausalConv1d,
    recurrent: Recurrent,
    norm: RmsNorm,
    activation: Activation,
}

impl DeltaNet {
    /// `activation` is that of the output gate.
    pub fn new(builder: &mut Builder, order: HeadOrder, activation: Activation) -> Result<Self, Error> {
        let hidden = builder.hidden;
        let kernel = builder.size("ssm.conv_kernel")?;
        let mut recurrence = read_recurrence(builder, Rule::Delta)?;
        if order == HeadOrder::Tiled {
            recurrence.group = 1;
        }
        let Recurrence { key_heads, value_heads, group, key_dim, value_dim, .. } = recurrence;
        let inner = value_heads * value_dim;
        let channels = recurrence.channels();

        let [qkv, gate] = if order == HeadOrder::Grouped && builder.find("ssm_in").is_some() {
            let both = builder.tensor("ssm_in", &[channels + inner, hidden])?;
            ungroup(&both, key_heads, key_dim).expect("it has that shape").map(|part| builder.add_matrix(part))
        } else {
            builder.matrices("attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", inner)], hidden)?
        };
        let [beta, alpha] = if order == HeadOrder::Grouped {
            let both = builder.tensor("ssm_ba", &[2 * value_heads, hidden])?;
            [0, 1].map(|which| builder.add_matrix(both.alternate(which, group)))
        } else {
            builder.matrices("ssm_beta_alpha", [("ssm_beta", value_heads), ("ssm_alpha", value_heads)], hidden)?
        };
        let output = builder.matrix("ssm_out", hidden, inner)?;
        let taps = builder.vector("ssm_conv1d", &[channels, kernel])?;
        let conv1d = CausalConv1d::new(builder, taps, channels, Convolution { kernel, dilation: 1, silu: true });
        builder.scratch(2 * channels + 3 * inner + 2 * value_heads);
        Ok(Self {
            qkv,
            gate,
            alpha,
            beta,
            output,
            conv1d,
            recurrent: Recurrent::new(builder, recurrence)?,
            norm: builder.rms_norm("ssm_norm", value_dim, 1)?,
            activation,
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let [mut qkv, gates] = cx.linears([self.qkv, self.gate], x);
        qkv = self.conv1d.forward(cx, &qkv);
        let [alpha, beta] = cx.linears([self.alpha, self.beta], x);
        let recalled = self.recurrent.forward(cx, &qkv, &alpha, Some(&beta));
        cx.gated_linear(self.output, recalled, Some(self.norm), &gates, self.activation)
    }
}

/// Parts a matrix that has each key head's query, key, values and gates in turn: into all queries, keys and values,
/// and all gates. `None` if its shape does not allow that.
pub fn ungroup(grouped: &Tensor, key_heads: usize, key_dim: usize) -> Option<[Tensor; 2]> {
    let stride = grouped.rows() / key_heads;
    let values = (stride / 2).checked_sub(key_dim)?;
    if grouped.rows() != key_heads * 2 * (key_dim + values) {
        return None;
    }
    let rows =
        |start: usize, len: usize| (0..key_heads).map(move |head| head * stride + start..head * stride + start + len);
    let qkv = rows(0, key_dim).chain(rows(key_dim, key_dim)).chain(rows(2 * key_dim, values));
    Some([grouped.select(qkv), grouped.select(rows(2 * key_dim + values, values))])
}

//! Gated DeltaNet: linear attention with a state of fixed size.

use strata_kernels::check::Operation;
use strata_kernels::{Activation, CacheId, CacheSpec, Convolution, DeltaRule, Device};

use super::conv1d::CausalConv1d;
use super::{Builder, ForwardContext, MatrixId, RmsNorm, VectorId};
use crate::store::Error;

pub struct DeltaNet {
    qkv: MatrixId,
    gate: MatrixId,
    alpha: MatrixId,
    beta: MatrixId,
    output: MatrixId,
    conv1d: CausalConv1d,
    state: CacheId,
    rate: VectorId,
    dt_bias: VectorId,
    norm: RmsNorm,
    rule: DeltaRule,
    activation: Activation,
}

impl DeltaNet {
    /// `activation` is that of the output gate.
    pub fn new(builder: &mut Builder, activation: Activation) -> Result<Self, Error> {
        let hidden = builder.hidden;
        let kernel = builder.size("ssm.conv_kernel")?;
        let key_heads = builder.size("ssm.group_count")?;
        let key_dim = builder.size_where("ssm.state_size", "a multiple of 8", |dim| dim % 8 == 0)?;
        let value_heads =
            builder.size_where("ssm.time_step_rank", "a multiple of ssm.group_count", |n| n % key_heads == 0)?;
        let inner =
            builder.size_where("ssm.inner_size", "a multiple of 8 for each head", |n| n % (8 * value_heads) == 0)?;
        let rule = DeltaRule { key_heads, value_heads, key_dim, value_dim: inner / value_heads };
        let channels = 2 * key_heads * key_dim + inner;

        let [qkv, gate] = builder.matrices("attn_qkv_gate", [("attn_qkv", channels), ("attn_gate", inner)], hidden)?;
        let [beta, alpha] =
            builder.matrices("ssm_beta_alpha", [("ssm_beta", value_heads), ("ssm_alpha", value_heads)], hidden)?;
        let output = builder.matrix("ssm_out", hidden, inner)?;
        let taps = builder.vector("ssm_conv1d", &[channels, kernel])?;
        let conv1d = CausalConv1d::new(builder, taps, channels, Convolution { kernel, dilation: 1, silu: true });
        builder.uses(Operation::DeltaRule(rule));
        builder.scratch(2 * channels + 3 * inner + 2 * value_heads);
        builder.manifest.journal_floats += channels + 2 * value_heads;
        Ok(Self {
            qkv,
            gate,
            alpha,
            beta,
            output,
            conv1d,
            state: builder.cache(CacheSpec::State { floats: rule.state_floats() }),
            rate: builder.vector("ssm_a", &[value_heads])?,
            dt_bias: builder.vector("ssm_dt.bias", &[value_heads])?,
            norm: builder.rms_norm("ssm_norm", rule.value_dim, 1)?,
            rule,
            activation,
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let [mut qkv, gates] = cx.linears([self.qkv, self.gate], x);
        qkv = self.conv1d.forward(cx, &qkv);
        let [alpha, beta] = cx.linears([self.alpha, self.beta], x);
        let rate_bias = [cx.vector(self.rate), cx.vector(self.dt_bias)];
        let recalled = cx.device.delta_rule(self.state, &qkv, [&alpha, &beta], rate_bias, self.rule);
        cx.gated_linear(self.output, recalled, Some(self.norm), &gates, self.activation)
    }
}

//! A mixture of experts: the routed ones, and perhaps one that all tokens share.

use strata_kernels::{Activation, Device};

use super::{Builder, ForwardContext, MatrixId, Mlp, MoeOptions, RoutedExperts};
use crate::store::Error;

pub struct Moe {
    routed: RoutedExperts,
    /// Into and out of a narrower space, in which the routed experts work.
    latent: Option<[MatrixId; 2]>,
    shared: Option<Mlp>,
    shared_gate: Option<MatrixId>,
}

impl Moe {
    pub fn new(builder: &mut Builder, options: MoeOptions) -> Result<Self, Error> {
        let hidden = builder.hidden;
        let mut inputs = hidden;
        let mut latent = None;
        if builder.get("moe_latent_size")?.unwrap_or(0usize) > 0 {
            inputs = builder.size("moe_latent_size")?;
            let down = builder.matrix("ffn_latent_down", inputs, hidden)?;
            latent = Some([down, builder.matrix("ffn_latent_up", hidden, inputs)?]);
        }
        let routed = RoutedExperts::new(builder, options, inputs)?;

        let mut shared_width = builder.get("expert_shared_feed_forward_length")?.unwrap_or(0usize);
        if shared_width == 0 && options.is_steered {
            shared_width = routed.width.saturating_mul(builder.get("expert_shared_count")?.unwrap_or(0));
        }
        let mut shared = None;
        let mut shared_gate = None;
        if shared_width > 0 {
            shared = Some(Mlp::new(builder, "_shexp", shared_width, options.dense_activation)?);
            if !options.is_steered {
                shared_gate = Some(builder.matrix("ffn_gate_inp_shexp", 1, hidden)?);
            }
        }
        builder.scratch(routed.scratch_floats + 2 * shared_width + hidden + latent.map_or(0, |_| 2 * inputs));
        Ok(Self { routed, latent, shared, shared_gate })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        // Products of one input come together, so that a GPU can launch them as one.
        let logits = self.routed.logits(cx, x);
        let gates = self.shared_gate.map(|gate| cx.linear(gate, x));
        let mut started = self.shared.as_ref().map(|mlp| (mlp, mlp.start(cx, x)));
        let mut shared = || {
            let (mlp, started) = started.take()?;
            let mut y = mlp.finish(cx, started);
            if let Some(gates) = &gates {
                cx.device.gate(&mut y, gates, Activation::Sigmoid);
            }
            Some(y)
        };
        let Some([down, up]) = self.latent else { return self.routed.forward(cx, x, &logits, &mut shared) };

        let mut beside = None;
        let sum = self.routed.forward(cx, &cx.linear(down, x), &logits, &mut || {
            beside = shared();
            None
        });
        let mut y = cx.linear(up, &sum);
        if let Some(beside) = beside {
            cx.device.add(&mut y, &beside, 1.0);
        }
        y
    }
}

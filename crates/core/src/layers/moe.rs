//! A mixture of experts: a router, the routed experts, and perhaps one that all tokens share.

use strata_kernels::check::{Mixture, Operation};
use strata_kernels::{Activation, Device, Routing};

use super::{Builder, ExpertTensors, ForwardContext, MatrixId, Mlp};
use crate::store::{Error, Tensor};

/// The routed experts of all layers, wherever they live.
pub trait Experts<D: Device> {
    /// The weighted sum of each row's experts. `overlap` is called once, and what it queues runs beside them.
    fn forward(
        &self,
        device: &D,
        moe: &MoeSpec,
        x: &D::Buffer,
        logits: &D::Buffer,
        overlap: &mut dyn FnMut(),
    ) -> D::Buffer;
}

pub struct MoeSpec {
    /// Which of the manifest's expert layers this is.
    pub layer: usize,
    pub routing: Routing,
}

pub struct Moe {
    spec: MoeSpec,
    router: MatrixId,
    shared: Option<SharedExpert>,
}

struct SharedExpert {
    mlp: Mlp,
    gate: MatrixId,
}

impl Moe {
    pub fn new(builder: &mut Builder) -> Result<Self, Error> {
        let hidden = builder.hidden;
        let count = builder.size("expert_count")?;
        let top_k = builder.size_where("expert_used_count", "at most expert_count", |top_k| top_k <= count)?;
        let width = builder.size("expert_feed_forward_length").or_else(|_| builder.size("feed_forward_length"))?;
        let stacks = stacks(builder, count, width)?;
        let routing = Routing { top_k, normalize: builder.get("expert_weights_norm")?.unwrap_or(true) };
        let formats = stacks.each_ref().map(|stack| stack.format);
        builder.uses(Operation::Experts(Mixture { formats, count, routing, cached: 0, streamed: false }));
        let spec = MoeSpec { layer: builder.manifest.experts.len(), routing };
        builder.manifest.experts.push(ExpertTensors { count, top_k, stacks });

        let shared_width = builder.get("expert_shared_feed_forward_length")?.unwrap_or(0usize);
        let mut shared = None;
        if shared_width > 0 {
            let mlp = Mlp::new(builder, "_shexp", shared_width)?;
            shared = Some(SharedExpert { mlp, gate: builder.matrix("ffn_gate_inp_shexp", 1, hidden)? });
        }
        builder.scratch(count + top_k * (2 * width + hidden + 4) + 2 * shared_width + 2 * hidden);
        Ok(Self { spec, router: builder.matrix("ffn_gate_inp", count, hidden)?, shared })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let logits = cx.linear(self.router, x);
        let mut shared = None;
        let mut sum = cx.experts.forward(cx.device, &self.spec, x, &logits, &mut || {
            shared = self.shared.as_ref().map(|expert| expert.forward(cx, x));
        });
        if let Some(shared) = shared {
            cx.device.add(&mut sum, &shared, 1.0);
        }
        sum
    }
}

impl SharedExpert {
    fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let mut y = self.mlp.forward(cx, x);
        cx.device.gate(&mut y, &cx.linear(self.gate, x), Activation::Sigmoid);
        y
    }
}

/// Gate, up and down. Some converters store the first two as one tensor.
fn stacks(builder: &mut Builder, count: usize, width: usize) -> Result<[Tensor; 3], Error> {
    let hidden = builder.hidden;
    let gate;
    let up;
    if builder.find("ffn_gate_up_exps").is_some() {
        let both = builder.tensor("ffn_gate_up_exps", &[count, 2 * width, hidden])?;
        gate = both.alternate(0, width);
        up = both.alternate(1, width);
    } else {
        gate = builder.tensor("ffn_gate_exps", &[count, width, hidden])?;
        up = builder.tensor("ffn_up_exps", &[count, width, hidden])?;
    }
    Ok([gate, up, builder.tensor("ffn_down_exps", &[count, hidden, width])?])
}

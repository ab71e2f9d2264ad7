//! A mixture of experts: a router, the routed experts, and perhaps one that all tokens share.

use strata_kernels::check::{Mixture, Operation};
use strata_kernels::gpu::Missing;
use strata_kernels::{Activation, Device, Routing};

use super::{Builder, ExpertTensors, ForwardContext, MatrixId, Mlp};
use crate::store::{Error, Tensor};

/// The routed experts of all layers, wherever they live.
pub trait Experts<D: Device> {
    /// The weighted sum of each row's experts, and of what `shared` gives. That is called once, and runs beside them.
    fn forward(
        &self,
        device: &D,
        moe: &MoeSpec,
        x: &D::Buffer,
        logits: &D::Buffer,
        shared: &mut dyn FnMut() -> Option<D::Buffer>,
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
        builder.uses(Operation::Experts(Mixture { formats, count, routing, cached: 0, missing: Missing::OnCpu }));
        let spec = MoeSpec { layer: builder.manifest.experts.len(), routing };
        builder.manifest.experts.push(ExpertTensors { count, top_k, stacks });

        let shared_width = builder.get("expert_shared_feed_forward_length")?.unwrap_or(0usize);
        let mut shared = None;
        if shared_width > 0 {
            let mlp = Mlp::new(builder, "_shexp", shared_width)?;
            shared = Some(SharedExpert { mlp, gate: builder.matrix("ffn_gate_inp_shexp", 1, hidden)? });
        }
        builder.scratch(count + top_k * (5 * width / 2 + hidden + 4) + 2 * shared_width + 2 * hidden);
        Ok(Self { spec, router: builder.matrix("ffn_gate_inp", count, hidden)?, shared })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let logits = cx.linear(self.router, x);
        // Products of one input come together, so that a GPU can launch them as one.
        let mut started =
            self.shared.as_ref().map(|shared| (shared, cx.linear(shared.gate, x), shared.mlp.start(cx, x)));
        cx.experts.forward(cx.device, &self.spec, x, &logits, &mut || {
            let (shared, gates, hidden) = started.take()?;
            let mut y = shared.mlp.finish(cx, hidden);
            cx.device.gate(&mut y, &gates, Activation::Sigmoid);
            Some(y)
        })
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

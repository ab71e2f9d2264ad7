//! A router, and the experts that it sends each token to.

use strata_kernels::check::{Mixture, Operation};
use strata_kernels::{Activation, ChoiceBias, Device, Router, Routing, Scoring};

use super::{Builder, ExpertTensors, ForwardContext, MatrixId, Mlp, TableId, VectorId};
use crate::store::{Error, Tensor};

/// A bias that outweighs any score.
const FORCED: f32 = 1e9;

/// The routed experts of all layers, wherever they live.
pub trait Experts<D: Device> {
    /// The weighted sum of each row's experts, and of what `shared` gives. That is called once, and runs beside them.
    fn forward(
        &self,
        device: &D,
        moe: &MoeSpec,
        x: &D::Buffer,
        router: &Router<D>,
        shared: &mut dyn FnMut() -> Option<D::Buffer>,
    ) -> D::Buffer;
}

pub struct MoeSpec {
    /// Which of the manifest's expert layers this is.
    pub layer: usize,
    pub routing: Routing,
}

#[derive(Clone, Copy)]
pub struct MoeOptions {
    /// Under ReLU, an expert has no gate.
    pub activation: Activation,
    /// That of a shared expert, and of the MLP in a layer without experts.
    pub dense_activation: Activation,
    /// As in DeepSeek-V3: scores are not a softmax, a bias steers the choice, and a shared expert has no gate.
    pub is_steered: bool,
    /// The router and the experts' matrices have biases.
    pub has_biases: bool,
    /// Each expert has a factor on its output.
    pub has_scales: bool,
}

impl MoeOptions {
    pub const SWIGLU: Self = Self::with(Activation::Silu);
    pub const STEERED: Self = Self { is_steered: true, ..Self::SWIGLU };

    pub const fn with(activation: Activation) -> Self {
        Self { activation, dense_activation: activation, is_steered: false, has_biases: false, has_scales: false }
    }
}

pub struct RoutedExperts {
    /// Of each expert's hidden values.
    pub width: usize,
    /// For each token, the router's logits included.
    pub scratch_floats: usize,
    spec: MoeSpec,
    count: usize,
    router: MatrixId,
    router_bias: Option<VectorId>,
    choice: Choice,
    scales: Option<VectorId>,
}

enum Choice {
    ByScore,
    Steered(VectorId),
    /// A table has each token's experts.
    ByToken(TableId),
}

impl RoutedExperts {
    /// The experts take and give `inputs` values.
    pub fn new(builder: &mut Builder, options: MoeOptions, inputs: usize) -> Result<Self, Error> {
        let count = builder.size("expert_count")?;
        let top_k = builder.size_where("expert_used_count", "at most expert_count", |top_k| top_k <= count)?;
        let width = builder.size("expert_feed_forward_length").or_else(|_| builder.size("feed_forward_length"))?;
        let mut routing = Routing::softmax(top_k);
        routing.normalize = builder.get("expert_weights_norm")?.unwrap_or(true);
        let mut choice = Choice::ByScore;
        if options.is_steered {
            read_steering(builder, count, &mut routing)?;
            choice = if builder.layer < builder.get("hash_layer_count")? {
                let tokens = builder.manifest.tables[0].rows();
                Choice::ByToken(builder.table("ffn_gate_tid2eid", tokens, top_k)?)
            } else {
                Choice::Steered(builder.vector("exp_probs_b.bias", &[count])?)
            };
        }

        let tensors = tensors(builder, options, top_k, [count, width, inputs])?;
        let formats = [tensors.gate.as_ref().unwrap_or(&tensors.up), &tensors.up, &tensors.down].map(|it| it.format);
        let MoeOptions { activation, has_biases, has_scales, .. } = options;
        builder.uses(Operation::Experts(Mixture {
            activation,
            has_biases,
            ..Mixture::swiglu(formats, count, routing)
        }));
        let spec = MoeSpec { layer: builder.manifest.experts.len(), routing };
        builder.manifest.experts.push(tensors);
        Ok(Self {
            width,
            scratch_floats: 2 * count + top_k * (Mlp::scratch_floats(width) + inputs + 4) + builder.hidden,
            spec,
            count,
            router: builder.matrix("ffn_gate_inp", count, builder.hidden)?,
            router_bias: has_biases.then(|| builder.vector("ffn_gate_inp.bias", &[count])).transpose()?,
            choice,
            scales: has_scales.then(|| builder.vector("ffn_down_exps.scale", &[count])).transpose()?,
        })
    }

    pub fn logits<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer) -> D::Buffer {
        let mut logits = cx.linear(self.router, x);
        cx.add_bias(&mut logits, self.router_bias);
        logits
    }

    /// See [`Experts::forward`].
    pub fn forward<D: Device>(
        &self,
        cx: &ForwardContext<D>,
        x: &D::Buffer,
        logits: &D::Buffer,
        shared: &mut dyn FnMut() -> Option<D::Buffer>,
    ) -> D::Buffer {
        let forced;
        let bias = match self.choice {
            Choice::ByScore => None,
            Choice::Steered(bias) => Some(ChoiceBias::AllRows(cx.vector(bias))),
            Choice::ByToken(table) => {
                forced = self.forced(cx, table);
                Some(ChoiceBias::EachRow(&forced))
            }
        };
        let router = Router { logits, bias, scales: self.scales.map(|scales| cx.vector(scales)) };
        cx.experts.forward(cx.device, &self.spec, x, &router, shared)
    }

    fn forced<D: Device>(&self, cx: &ForwardContext<D>, table: TableId) -> D::Buffer {
        let table = cx.table(table);
        let histories = &cx.tokens.histories;
        let top_k = self.spec.routing.top_k;
        cx.device.input(self.count, &|row, biases| {
            let mut experts = vec![0.0; top_k];
            table.decode(histories[row][histories[row].len() - 1] as usize, &mut experts);
            for (expert, bias) in biases.iter_mut().enumerate() {
                *bias = if experts.contains(&(expert as f32)) { FORCED } else { 0.0 };
            }
        })
    }
}

fn read_steering(builder: &Builder, count: usize, routing: &mut Routing) -> Result<(), Error> {
    // Published files can lack it. Those that mean a softmax by that have no bias either, and are refused.
    routing.scoring = match builder.get("expert_gating_func")?.unwrap_or(2u32) {
        2 => Scoring::Sigmoid,
        4 => Scoring::SqrtSoftplus,
        other => return Err(builder.invalid("expert_gating_func", other, "2 or 4 for Strata to run it")),
    };
    routing.scale = builder.get("expert_weights_scale")?.filter(|&scale| scale != 0.0).unwrap_or(1.0);
    if builder.get("expert_group_count")?.unwrap_or(1usize) > 1 {
        let divides = |groups: usize| count.is_multiple_of(groups) && groups < count;
        let groups = builder.size_where("expert_group_count", "a divisor of expert_count", divides)?;
        let suffices = |used: usize| used <= groups && used * count / groups >= routing.top_k;
        routing.used_groups =
            builder.size_where("expert_group_used_count", "enough for a token's experts", suffices)?;
        routing.groups = groups;
    }
    Ok(())
}

fn tensors(
    builder: &mut Builder,
    options: MoeOptions,
    top_k: usize,
    [count, width, inputs]: [usize; 3],
) -> Result<ExpertTensors, Error> {
    let mut gate = None;
    let up;
    // Some converters store those two as one.
    if builder.find("ffn_gate_up_exps").is_some() {
        let both = builder.tensor("ffn_gate_up_exps", &[count, 2 * width, inputs])?;
        gate = Some(both.alternate(0, width));
        up = both.alternate(1, width);
    } else {
        if options.activation != Activation::Relu {
            gate = Some(builder.tensor("ffn_gate_exps", &[count, width, inputs])?);
        }
        up = builder.tensor("ffn_up_exps", &[count, width, inputs])?;
    }
    let down = builder.tensor("ffn_down_exps", &[count, inputs, width])?;
    let mut biases: Option<[Tensor; 3]> = None;
    if options.has_biases {
        biases = Some([
            builder.tensor("ffn_gate_exps.bias", &[count, width])?,
            builder.tensor("ffn_up_exps.bias", &[count, width])?,
            builder.tensor("ffn_down_exps.bias", &[count, inputs])?,
        ]);
    }
    Ok(ExpertTensors { count, top_k, gate, up, down, biases, activation: options.activation })
}

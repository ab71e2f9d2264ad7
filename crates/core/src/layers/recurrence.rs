//! The state of a layer of linear attention, and the weights that say how fast it decays.

use strata_kernels::check::Operation;
use strata_kernels::{CacheId, CacheSpec, Device, Recurrence, RecurrenceInputs, Rule};

use super::{Builder, ForwardContext, VectorId};
use crate::store::Error;

pub struct Recurrent {
    recurrence: Recurrence,
    state: CacheId,
    rate: VectorId,
    bias: VectorId,
    skip: Option<VectorId>,
}

impl Recurrent {
    pub fn new(builder: &mut Builder, recurrence: Recurrence) -> Result<Self, Error> {
        let heads = recurrence.value_heads;
        let decays = heads * recurrence.decays();
        builder.uses(Operation::Recurrence(recurrence));
        builder.manifest.journal_floats += recurrence.channels() + decays + heads;
        Ok(Self {
            recurrence,
            state: builder.cache(CacheSpec::State { floats: recurrence.state_floats() }),
            rate: builder.vector("ssm_a", &[heads])?,
            bias: builder.vector("ssm_dt.bias", &[decays])?,
            skip: (recurrence.rule == Rule::Mamba).then(|| builder.vector("ssm_d", &[heads])).transpose()?,
        })
    }

    /// What each query recalls.
    pub fn forward<D: Device>(
        &self,
        cx: &ForwardContext<D>,
        qkv: &D::Buffer,
        alpha: &D::Buffer,
        beta: Option<&D::Buffer>,
    ) -> D::Buffer {
        let skip = self.skip.map(|skip| cx.vector(skip));
        let inputs =
            RecurrenceInputs { qkv, alpha, beta, rate: cx.vector(self.rate), bias: cx.vector(self.bias), skip };
        cx.device.recur(self.state, inputs, self.recurrence)
    }
}

/// From the `ssm.*` settings, with neighbouring value heads sharing a key head.
pub fn read_recurrence(builder: &Builder, rule: Rule) -> Result<Recurrence, Error> {
    let key_heads = builder.size("ssm.group_count")?;
    let key_dim = builder.multiple_of("ssm.state_size", 8)?;
    let value_heads =
        builder.size_where("ssm.time_step_rank", "a multiple of ssm.group_count", |n| n % key_heads == 0)?;
    let inner =
        builder.size_where("ssm.inner_size", "a multiple of 8 for each head", |n| n % (8 * value_heads) == 0)?;
    Ok(Recurrence {
        rule,
        key_heads,
        value_heads,
        group: value_heads / key_heads,
        key_dim,
        value_dim: inner / value_heads,
    })
}

//! The trials of attention.

use super::experts::MoeDevice;
use super::trial::{Results, Trial};
use super::{Attention, Context, LatentAttention};
use crate::{Gelu, Latents, Softmax};

impl<D: MoeDevice> Trial<'_, D> {
    pub(super) fn attention(&mut self, Attention { kv_heads, head_dim, group, context }: Attention) -> Results {
        let device = self.device;
        let magnitude = self.case.magnitude;
        let width = kv_heads * head_dim;
        let scale = 4.0 / (head_dim as f32).sqrt() / magnitude / magnitude;
        let sinks = self.vector(kv_heads * group)?;
        self.each_pass(|trial| {
            let selection = trial.selection(context);
            let q = trial.input(group * width, magnitude);
            let k = trial.input(width, magnitude);
            let v = trial.input(width, magnitude);
            let softmax = Softmax { scale, sinks: context.has_sinks.then_some(&sinks), selection: selection.as_ref() };
            device.attend(trial.caches[0], [&q, &k, &v], softmax)
        })
    }

    pub(super) fn latent_attention(&mut self, attention: LatentAttention) -> Results {
        let LatentAttention { heads, dim, value_dim, ratio, context } = attention;
        let device = self.device;
        let scale = 4.0 / (dim as f32).sqrt();
        let sinks = self.vector(heads)?;
        self.each_pass(|trial| {
            let selection = trial.selection(context);
            let queries = trial.input(heads * dim, 1.0);
            let recent = trial.input(dim, 1.0);
            let pooled = trial.input(dim, 1.0);
            let window = context.window.map(|_| Latents { cache: trial.caches[0], rows: &recent });
            let paged = ratio.map(|_| Latents { cache: trial.caches[usize::from(window.is_some())], rows: &pooled });
            let softmax = Softmax { scale, sinks: context.has_sinks.then_some(&sinks), selection: selection.as_ref() };
            device.attend_latents(window, paged, &queries, value_dim, softmax)
        })
    }

    fn selection(&mut self, context: Context) -> Option<D::Selection> {
        let sparse = context.sparse?;
        let queries = self.exact_input(2 * sparse.index_dim);
        let keys = self.exact_input(sparse.index_dim);
        let weights = sparse.is_weighted.then(|| self.exact_input(2));
        self.device.select(*self.caches.last()?, [&queries, &keys], weights.as_ref(), sparse.budget_blocks)
    }

    pub(super) fn image(&mut self, heads: usize, head_dim: usize) -> Results {
        let device = self.device;
        let padded = head_dim.next_multiple_of(32);
        let width = heads * head_dim;
        let weights = self.vector(width)?;
        let bias = self.vector(width)?;
        let joined_bias = self.vector(2 * width)?;
        self.each_pass(|trial| {
            let [q, k, v] = [None, Some(Gelu::Tanh), Some(Gelu::Erf)].map(|gelu| {
                let mut x = device.layer_norm(&trial.input(width, 1.0), [&weights, &bias], 1e-6);
                device.bias(&mut x, &bias, gelu);
                device.resize_heads(&x, head_dim, padded)
            });
            let heads = device.attend(trial.caches[0], [&q, &k, &v], Softmax::scaled(4.0 / (head_dim as f32).sqrt()));
            let mut x = device.reshape(device.resize_heads(&heads, padded, head_dim), 2 * width);
            device.bias(&mut x, &joined_bias, None);
            x
        })
    }
}

//! Runs the same operation on the GPU and on the CPU, and compares.

mod attention;
mod experts;
mod operation;
mod trial;

use std::sync::Arc;

pub use operation::{Attention, Context, LatentAttention, Mixture, Operation, Sparse};
use trial::Trial;

use crate::cpu::{Cpu, Pool};
use crate::gpu::{Card, Gpu, Missing, VramBudget, padded};
use crate::{BlockKind, CacheLayout, CacheSpec, DeviceError, Isa, KvType, Precision};

/// A prompt, a few tokens, one token of each sequence until that is a graph, and one token alone.
const PASSES: [[usize; 2]; 6] = [[37, 3], [5, 1], [1, 1], [1, 1], [1, 1], [1, 0]];
/// For recurrent operations, where the first sequence goes on from its middle token if it has several: from a saved state
/// beside the second, and by a replay when alone.
const RECURRENT_PASSES: [[usize; 2]; 8] = [[37, 11], [3, 1], [1, 1], [1, 1], [1, 1], [4, 0], [2, 0], [1, 1]];
/// The same for a window, which the first pass crosses in slices, and which wraps around in the second.
const WINDOW_PASSES: [[usize; 2]; 6] = [[70, 11], [66, 1], [1, 1], [4, 0], [2, 0], [1, 1]];
/// Less than most cases send and fetch, so that they do it in pieces.
const STAGING_BYTES: usize = 32 << 10;

#[derive(Debug, Clone)]
pub struct Case {
    pub operation: Operation,
    pub kv_type: KvType,
    pub precision: Precision,
    /// Two sequences grow by these numbers of tokens, pass after pass.
    pub passes: Vec<[usize; 2]>,
    /// The size of the inputs to products and to attention.
    pub magnitude: f32,
}

impl Case {
    /// With passes that take every path through the operation's kernels.
    pub fn new(operation: Operation, kv_type: KvType) -> Self {
        let passes = match operation {
            Operation::Image { .. } => vec![[40, 0]],
            Operation::Experts(mixture) if mixture.missing != Missing::OnCpu => vec![PASSES[0]],
            _ if operation.context().is_some() && operation.goes_back() => WINDOW_PASSES.to_vec(),
            _ if operation.goes_back() => RECURRENT_PASSES.to_vec(),
            Operation::Fused { .. } => vec![PASSES[0], PASSES[1], [2, 1], [1, 0]],
            _ => PASSES.to_vec(),
        };
        Self { operation, kv_type, precision: Precision::Int8, passes, magnitude: 1.0 }
    }

    /// The largest distance between the results of a pass, as a share of their length. Fails past [`Case::limit`].
    pub fn check(&self, card: &Arc<Card>) -> Result<f32, DeviceError> {
        // The case's own caches come second, so that a kernel that ignores an offset shows.
        let mut layout = CacheLayout::new(self.kv_type);
        layout.add(CacheSpec::Kv { heads: 1, dim: 32 });
        let mut caches = Vec::new();
        for spec in self.operation.caches() {
            if spec.is_in_state() {
                layout.add(CacheSpec::State { floats: 16 });
            }
            caches.push(layout.add(spec));
        }
        let pool = Pool::new(1).map_err(|error| DeviceError(error.to_string()))?;
        let cpu = Cpu::new(Isa::available()[0], pool, layout, usize::MAX).with_precision(self.precision);
        let mut gpu = Gpu::new(card, cpu, self.budget(card))?;
        if self.operation.context().is_some_and(|context| !context.split) {
            gpu.max_splits = 1;
        }
        let state_bytes = layout.bytes(BlockKind::State);
        let found = Trial::new(&gpu, self, &caches, state_bytes)
            .run()
            .map_err(|error| DeviceError(format!("{error}, in {self}")))?;
        let expected = Trial::new(gpu.cpu(), self, &caches, state_bytes).run()?;
        let mut worst = 0f32;
        for (pass, (found, expected)) in found.iter().zip(&expected).enumerate() {
            let distance = relative_distance(found, expected);
            if distance.is_nan() || distance > self.limit(card) {
                let tokens = self.passes[pass];
                return Err(DeviceError(format!(
                    "the GPU's result differs from the CPU's by {distance:.1e} in {self}, for {tokens:?} tokens"
                )));
            }
            worst = worst.max(distance);
        }
        Ok(worst)
    }

    /// What rounding explains.
    pub fn limit(&self, card: &Card) -> f32 {
        match self.operation {
            // What lies between two products is rounded to int8, and a value near a half can go either way.
            Operation::Fused { format } if !format.is_float() => 2e-2,
            Operation::Experts(mixture) if !mixture.formats.iter().all(|format| format.is_float()) => 2e-2,
            Operation::Attention(_) | Operation::LatentAttention(_) | Operation::Image { .. }
                if self.kv_type != KvType::F32 =>
            {
                3e-3
            }
            Operation::Linear { format, .. } | Operation::GroupedLinear { format, .. }
                if self.precision.rounds_for(format) && card.rounds_products() =>
            {
                1e-3
            }
            // Tensor cores round their sums toward zero, which adds up along a row.
            _ => 1e-4,
        }
    }

    fn budget(&self, card: &Card) -> VramBudget {
        let (weights, row_floats) = self.operation.sizes();
        let rows = self.passes.iter().map(|[first, second]| first + second).max().unwrap_or(0);
        let context = self.passes.as_flattened().iter().sum();
        VramBudget {
            weights: weights + 10 * padded(0),
            workspace: 8 * rows * row_floats + Gpu::own_workspace_bytes(rows, 2, context, 0),
            graphs: 64 * card.limits().graph_node_bytes,
            staging: STAGING_BYTES,
        }
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.operation {
            Operation::Attention(attention) => write!(f, "{attention:?}")?,
            Operation::LatentAttention(attention) => write!(f, "{attention:?}")?,
            other => write!(f, "{other:?}")?,
        }
        if let Operation::Attention(_) | Operation::LatentAttention(_) | Operation::Image { .. } = self.operation {
            write!(f, " on {:?} heads", self.kv_type)?;
        }
        if self.precision == Precision::F32 {
            write!(f, " without rounding")?;
        }
        if self.magnitude != 1.0 {
            write!(f, " on values up to {:e}", self.magnitude)?;
        }
        Ok(())
    }
}

fn relative_distance(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let mut error = 0.0;
    let mut length = 0.0;
    for (&found, &expected) in found.iter().zip(expected) {
        error += f64::from(found - expected).powi(2);
        length += f64::from(expected).powi(2);
    }
    (error / length).sqrt() as f32
}

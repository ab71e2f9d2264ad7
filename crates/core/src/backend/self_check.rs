//! The cases that a GPU must pass before it runs a model: every operation that the model uses, in its weight types and
//! sizes of heads, but with few rows, heads and experts.

use strata_kernels::check::{Attention, Case, Mixture, Operation, Sparse};
use strata_kernels::gpu::Missing;
use strata_kernels::{DeltaRule, KvType};

use crate::layers::Manifest;

pub fn cases(manifest: &Manifest, kv_type: KvType) -> Vec<Case> {
    let mut cases = vec![Case::new(Operation::Rows { width: 288 }, kv_type)];
    let mut add = |case: Case| {
        if cases.iter().all(|known| known.operation != case.operation) {
            cases.push(case);
        }
    };
    for matrix in &manifest.matrices {
        add(Case::new(Operation::Linear { format: matrix.format, rows: 40, cols: 512 }, kv_type));
        // As in a real model's decode: few tokens, and rows wide enough for several warps to share.
        let wide = Operation::Linear { format: matrix.format, rows: 3, cols: 4096 };
        add(Case { passes: vec![[1, 0], [2, 1]], ..Case::new(wide, kv_type) });
    }
    // What is joined to a product is the same code for every quantized type.
    let quantized = manifest.matrices.iter().find(|matrix| !matrix.format.is_float());
    if let Some(matrix) = quantized.or(manifest.matrices.first()) {
        add(Case::new(Operation::Fused { format: matrix.format }, kv_type));
    }
    for &operation in &manifest.operations {
        for small in shrink(operation) {
            add(Case::new(small, kv_type));
        }
    }
    cases
}

fn shrink(operation: Operation) -> Vec<Operation> {
    match operation {
        Operation::Attention(attention) => {
            let sparse = attention.sparse.map(|all| Sparse { budget_blocks: all.budget_blocks.min(9), ..all });
            let small = Attention { kv_heads: attention.kv_heads.min(2), sparse, ..attention };
            // A sparse layer attends to all of a short context.
            let dense = Attention { sparse: None, ..small };
            [Attention { split: false, ..small }, small, dense].map(Operation::Attention).into()
        }
        Operation::Image { heads, head_dim } => vec![Operation::Image { heads: heads.min(2), head_dim }],
        Operation::DeltaRule(rule) => vec![Operation::DeltaRule(DeltaRule { key_heads: 2, value_heads: 4, ..rule })],
        Operation::Experts(mixture) => {
            let count = mixture.count.min(mixture.routing.top_k + 4);
            let few = Mixture { count, cached: count.div_ceil(2), ..mixture };
            // With none cached, the GPU only routes, so it can do that among all of them.
            let routed = Mixture { cached: 0, ..mixture };
            let [split, streamed] = [Missing::Split, Mixture::STREAMED].map(|missing| Mixture { missing, ..few });
            [routed, few, split, streamed].map(Operation::Experts).into()
        }
        Operation::HyperConnection { .. } => vec![Operation::HyperConnection { width: 288 }],
        Operation::Linear { .. } | Operation::Rows { .. } | Operation::Fused { .. } | Operation::Convolution(_) => {
            vec![operation]
        }
    }
}

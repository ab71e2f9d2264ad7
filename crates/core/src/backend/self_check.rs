//! The cases that a GPU must pass before it runs a model: every operation that the model uses, in its weight types and
//! sizes of heads, but with few rows, heads and experts.

use strata_kernels::check::{Attention, Case, Context, LatentAttention, Mixture, Operation, Sparse};
use strata_kernels::gpu::Missing;
use strata_kernels::{KvType, Pooling, Recurrence, Routing};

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
            let kv_heads = attention.kv_heads.min(2);
            contexts(attention.context)
                .map(|context| Operation::Attention(Attention { kv_heads, context, ..attention }))
                .into()
        }
        Operation::LatentAttention(attention) => {
            // Enough for two blocks of threads, the second of them ragged.
            let heads = attention.heads.min(20);
            let small = |context| Operation::LatentAttention(LatentAttention { heads, context, ..attention });
            contexts(attention.context).map(small).into()
        }
        Operation::GroupedLinear { format, .. } => {
            vec![Operation::GroupedLinear { format, rows: 48, cols: 256, groups: 3 }]
        }
        Operation::MixedStreams { sinkhorn, .. } => vec![Operation::MixedStreams { width: 288, sinkhorn }],
        // Blocks that the short passes complete.
        Operation::Pooling(pooling) => vec![Operation::Pooling(Pooling { ratio: pooling.ratio.min(8), ..pooling })],
        Operation::Image { heads, head_dim } => vec![Operation::Image { heads: heads.min(2), head_dim }],
        Operation::Recurrence(all) => {
            vec![Operation::Recurrence(Recurrence { key_heads: 2, value_heads: 4, group: all.group.min(2), ..all })]
        }
        Operation::Experts(mixture) => {
            let count = mixture.count.min(mixture.routing.top_k + 4);
            let routing = Routing { groups: 1, used_groups: 1, ..mixture.routing };
            let few = Mixture { count, routing, cached: count.div_ceil(2), ..mixture };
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

fn contexts(context: Context) -> [Context; 3] {
    let sparse = context.sparse.map(|all| Sparse { budget_blocks: all.budget_blocks.min(9), ..all });
    let small = Context { sparse, window: context.window.map(|tokens| tokens.min(24)), ..context };
    // A sparse layer attends to all of a short context.
    [Context { split: false, ..small }, small, Context { sparse: None, ..small }]
}

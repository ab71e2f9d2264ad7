//! Every GPU kernel against the CPU, in sizes that are ragged wherever the operation allows it.

use std::sync::Arc;

use serde_json::json;
use strata_kernels::check::{Attention, Case, Context, LatentAttention, Mixture, Operation, Sparse};
use strata_kernels::gpu::{Card, Missing};
use strata_kernels::{
    Activation, Convolution, Format, KvType, Pooling, Precision, Recurrence, Routing, Rule, Scoring, Sinkhorn,
};

use crate::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// Add the sizes of real models, which take the stand-in driver minutes
    #[arg(long)]
    large: bool,
    /// Start at this case, to go on after one that ended the process
    #[arg(long, default_value_t = 0)]
    first: usize,
    /// Run only the cases whose names hold one of these
    #[arg(long)]
    only: Vec<String>,
}

const KV_TYPES: [KvType; 3] = [KvType::F32, KvType::F16, KvType::Int8];

pub fn run(card: &Arc<Card>, arguments: &Arguments) -> Result {
    let mut cases = [products(), experts(), attention(), latent_attention(), others()].concat();
    if arguments.large {
        cases.extend(large());
    }
    let mut failures = 0;
    for (number, case) in cases.iter().enumerate().skip(arguments.first) {
        let name = case.to_string();
        if !arguments.only.is_empty() && !arguments.only.iter().any(|part| name.contains(part)) {
            continue;
        }
        // If the case hangs or ends the process, this is the last line.
        println!("{}", json!({"starting": name, "number": number}));
        match case.check(card) {
            Ok(distance) => println!("{}", json!({"name": name, "distance": distance, "limit": case.limit(card)})),
            Err(error) => {
                failures += 1;
                println!("{}", json!({"name": name, "error": error.0}));
                card.fault()?;
            }
        }
    }
    if failures > 0 { Err(format!("{failures} cases differ from the CPU").into()) } else { Ok(()) }
}

fn with_passes(operation: Operation, kv_type: KvType, passes: &[[usize; 2]]) -> Case {
    Case { passes: passes.to_vec(), ..Case::new(operation, kv_type) }
}

fn linear(format: Format, rows: usize, cols: usize, tokens: &[usize]) -> Case {
    let passes: Vec<_> = tokens.iter().map(|&tokens| [tokens, 0]).collect();
    with_passes(Operation::Linear { format, rows, cols }, KvType::F16, &passes)
}

fn context(budget_blocks: Option<usize>) -> Context {
    let sparse = budget_blocks.map(|budget_blocks| Sparse { index_dim: 32, budget_blocks, is_weighted: false });
    Context { sparse, split: true, ..Context::default() }
}

fn heads(head_dim: usize, group: usize, context: Context) -> Operation {
    Operation::Attention(Attention { kv_heads: 2, head_dim, group, context })
}

fn products() -> Vec<Case> {
    let mut cases = Vec::new();
    for &format in Format::ALL {
        let cols = if format.is_float() { 70 } else { 3 * format.block().0 };
        cases.push(linear(format, 70, cols, &[1, 7, 33]));
        cases.push(linear(format, 3, 2304, &[1]));
        cases.push(linear(format, 130, 256, &[130]));
        cases.push(Case { precision: Precision::F32, ..linear(format, 70, cols, &[2]) });
    }
    for format in [Format::F32, Format::Q8_0, Format::Q6_K, Format::IQ1_M] {
        cases.push(Case::new(Operation::Fused { format }, KvType::F16));
        cases.push(Case::new(Operation::GroupedLinear { format, rows: 48, cols: 256, groups: 3 }, KvType::F16));
    }
    // Past the largest f16, and below the smallest.
    for format in [Format::F32, Format::BF16, Format::Q4_K] {
        cases.extend([1e9, 1e-9].map(|magnitude| Case { magnitude, ..linear(format, 40, 256, &[2, 33]) }));
    }
    cases
}

fn experts() -> Vec<Case> {
    use Format::*;
    let mut cases = Vec::new();
    let swiglu = |formats, count, top_k| Mixture::swiglu(formats, count, Routing::softmax(top_k));
    let steered = |scoring, top_k| Routing { scoring, scale: 2.5, ..Routing::softmax(top_k) };
    for mixture in [
        Mixture::swiglu([F32; 3], 7, Routing { normalize: false, ..Routing::softmax(3) }),
        swiglu([F16, BF16, F16], 1, 1),
        swiglu([Q4_0, Q8_0, IQ4_NL], 40, 32),
        Mixture { activation: Activation::OffsetSilu { limit: 0.7 }, has_biases: true, ..swiglu([MXFP4; 3], 5, 2) },
        Mixture { activation: Activation::Relu, ..Mixture::swiglu([Q5_0; 3], 9, steered(Scoring::Sigmoid, 3)) },
        Mixture::swiglu([BF16; 3], 12, Routing { groups: 4, used_groups: 2, ..steered(Scoring::Sigmoid, 3) }),
        Mixture::swiglu([BF16; 3], 6, Routing { normalize: false, ..steered(Scoring::SqrtSoftplus, 2) }),
    ] {
        let count = mixture.count;
        for cached in [0, count / 2, count] {
            cases.push(Case::new(Operation::Experts(Mixture { cached, ..mixture }), KvType::F16));
        }
        for missing in [Missing::Split, Mixture::STREAMED] {
            cases.push(Case::new(Operation::Experts(Mixture { cached: count / 2, missing, ..mixture }), KvType::F16));
        }
    }
    for &format in Format::ALL {
        let mixture = Mixture { cached: 3, ..swiglu([format; 3], 3, 2) };
        cases.push(with_passes(Operation::Experts(mixture), KvType::F16, &[[33, 0], [1, 0]]));
    }
    let popular = Operation::Experts(Mixture { cached: 1, missing: Mixture::STREAMED, ..swiglu([Q8_0; 3], 3, 2) });
    cases.push(Case { magnitude: 1e3, ..with_passes(popular, KvType::F16, &[[300, 0], [2, 0]]) });
    cases
}

fn attention() -> Vec<Case> {
    let mut cases = Vec::new();
    for kv in KV_TYPES {
        for (head_dim, group, tokens, budget) in
            [(32, 1, 70, None), (96, 3, 70, Some(5)), (256, 12, 35, None), (160, 2, 35, Some(3))]
        {
            let passes = [[tokens, 3], [1, 33], [1, 1], [1, 0], [5, 2]];
            let operation = heads(head_dim, group, context(budget));
            cases.push(with_passes(operation, kv, &passes));
        }
        cases.push(with_passes(heads(512, 2, context(None)), kv, &[[35, 3], [1, 1]]));
        for (window, split) in [(1, true), (24, false), (65, true)] {
            let context = Context { window: Some(window), has_sinks: true, split, sparse: None };
            cases.push(Case::new(heads(64, 3, context), kv));
        }
    }
    // Past the largest f16. Both devices limit f16 keys and values to it.
    for kv in [KvType::F16, KvType::Int8] {
        let operation = heads(32, 2, Context::default());
        cases.push(Case { magnitude: 1e5, ..Case::new(operation, kv) });
    }
    for (kv, patches, head_dim) in [(KvType::F32, 70, 72), (KvType::F16, 290, 16), (KvType::F16, 4, 64)] {
        cases.push(with_passes(Operation::Image { heads: 2, head_dim }, kv, &[[patches, 0]]));
    }
    cases
}

/// As GLM-4.7-Flash, GLM-5 and DeepSeek-V4 have it.
fn latent_attention() -> Vec<Case> {
    let sparse = Some(Sparse { index_dim: 32, budget_blocks: 5, is_weighted: true });
    let sliding = Context { window: Some(24), has_sinks: true, ..context(None) };
    let mut cases = Vec::new();
    for kv in KV_TYPES {
        let real = LatentAttention { heads: 20, dim: 576, value_dim: 512, ratio: Some(1), context: context(None) };
        cases.push(with_passes(Operation::LatentAttention(real), kv, &[[35, 3], [1, 1]]));
        for (ratio, context) in [
            (Some(1), Context { sparse, ..Context::default() }),
            (None, sliding),
            (Some(4), Context { sparse, ..sliding }),
            (Some(64), sliding),
        ] {
            let attention = LatentAttention { heads: 3, dim: 96, value_dim: 96, ratio, context };
            cases.push(Case::new(Operation::LatentAttention(attention), kv));
        }
    }
    cases
}

fn others() -> Vec<Case> {
    let mut cases = Vec::new();
    for rule in [Rule::Delta, Rule::ChannelDelta { lower_bound: -1.0 }, Rule::Mamba] {
        for (group, key_dim, value_dim) in [(2, 24, 8), (1, 128, 64)] {
            let recurrence = Recurrence { rule, key_heads: 2, value_heads: 4, group, key_dim, value_dim };
            cases.push(with_passes(
                Operation::Recurrence(recurrence),
                KvType::F16,
                &[[12, 2], [1, 10], [5, 0], [1, 1]],
            ));
        }
    }
    for (ratio, overlaps) in [(4, true), (16, false)] {
        cases.push(Case::new(Operation::Pooling(Pooling { ratio, dim: 288, overlaps }), KvType::F16));
    }
    for (dilation, silu) in [(1, false), (3, true)] {
        let convolution = Convolution { kernel: 4, dilation, silu };
        cases.push(Case::new(Operation::Convolution(convolution), KvType::F16));
    }
    for (width, passes) in [(2560, [[1, 1]]), (96, [[40, 1]])] {
        cases.push(with_passes(Operation::Rows { width }, KvType::F16, &passes));
        cases.push(with_passes(Operation::HyperConnection { width }, KvType::F16, &passes));
        let sinkhorn = Sinkhorn { rounds: 20, epsilon: 1e-6 };
        cases.push(with_passes(Operation::MixedStreams { width, sinkhorn }, KvType::F16, &passes));
    }
    cases
}

fn large() -> Vec<Case> {
    let mut cases = Vec::new();
    for &format in Format::ALL {
        cases.push(linear(format, 2560, 2560, &[1]));
        cases.push(linear(format, 320, 10240, &[4]));
        cases.push(linear(format, 1000, 2560, &[5, 300]));
    }
    let formats = [Format::IQ3_S, Format::IQ3_S, Format::IQ4_NL];
    let mixture = Mixture { cached: 56, ..Mixture::swiglu(formats, 512, Routing::softmax(10)) };
    cases.push(with_passes(Operation::Experts(mixture), KvType::F16, &[[256, 0], [4, 0], [1, 0]]));
    cases.push(with_passes(
        Operation::Experts(Mixture { missing: Missing::Split, ..mixture }),
        KvType::F16,
        &[[1024, 0]],
    ));
    // More choices than the second dimension of a grid can count.
    cases.push(with_passes(
        Operation::Experts(Mixture { missing: Mixture::STREAMED, ..mixture }),
        KvType::F16,
        &[[8192, 0]],
    ));
    for kv in KV_TYPES {
        for (head_dim, group, tokens, budget) in
            [(256, 12, 250, Some(100)), (64, 2, 700, None), (128, 4, 400, Some(512))]
        {
            let mut passes = vec![[tokens, 3]; 6];
            passes.extend([[1, 33], [1, 1], [1, 0], [5, 2]]);
            let operation = heads(head_dim, group, context(budget));
            cases.push(with_passes(operation, kv, &passes));
        }
        let passes = [[700, 3], [700, 33], [1, 1], [5, 0]];
        cases.push(with_passes(heads(256, 2, Context { window: Some(1024), ..context(None) }), kv, &passes));
        let latents = LatentAttention { heads: 20, dim: 576, value_dim: 512, ratio: Some(1), context: context(None) };
        cases.push(with_passes(Operation::LatentAttention(latents), kv, &passes));
    }
    let rule = Recurrence { rule: Rule::Delta, key_heads: 16, value_heads: 48, group: 1, key_dim: 128, value_dim: 128 };
    cases.push(with_passes(Operation::Recurrence(rule), KvType::F16, &[[300, 2], [1, 10], [4, 0], [1, 1]]));
    cases.push(with_passes(Operation::HyperConnection { width: 2560 }, KvType::F16, &[[300, 2]]));
    cases
}

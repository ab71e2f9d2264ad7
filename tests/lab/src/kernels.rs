//! Every GPU kernel against the CPU, in sizes that are ragged wherever the operation allows it.

use std::sync::Arc;

use serde_json::json;
use strata_kernels::check::{Attention, Case, Mixture, Operation, Sparse};
use strata_kernels::gpu::{Card, Missing};
use strata_kernels::{Convolution, DeltaRule, Format, KvType, Routing};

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
    let mut cases = [products(), experts(), attention(), others()].concat();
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
            Ok(distance) => println!("{}", json!({"name": name, "distance": distance, "limit": case.limit()})),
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

fn heads(head_dim: usize, group: usize, budget_blocks: Option<usize>) -> Attention {
    let sparse = budget_blocks.map(|budget_blocks| Sparse { index_dim: 32, budget_blocks });
    Attention { kv_heads: 2, head_dim, group, sparse, split: true }
}

fn products() -> Vec<Case> {
    let mut cases = Vec::new();
    for &format in Format::ALL {
        let cols = if format.is_float() { 70 } else { 3 * format.block().0 };
        cases.push(linear(format, 70, cols, &[1, 7, 33]));
        cases.push(linear(format, 3, 2304, &[1]));
        cases.push(linear(format, 130, 256, &[130]));
    }
    for format in [Format::F32, Format::Q8_0, Format::Q6_K, Format::IQ1_M] {
        cases.push(Case::new(Operation::Fused { format }, KvType::F16));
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
    for (formats, count, top_k, normalize) in
        [([F32; 3], 7, 3, false), ([F16, BF16, F16], 1, 1, true), ([Q4_0, Q8_0, IQ4_NL], 40, 32, true)]
    {
        let mixture =
            Mixture { formats, count, routing: Routing { top_k, normalize }, cached: 0, missing: Missing::OnCpu };
        for cached in [0, count / 2, count] {
            cases.push(Case::new(Operation::Experts(Mixture { cached, ..mixture }), KvType::F16));
        }
        for missing in [Missing::Split, Mixture::STREAMED] {
            cases.push(Case::new(Operation::Experts(Mixture { cached: count / 2, missing, ..mixture }), KvType::F16));
        }
    }
    let routing = Routing { top_k: 2, normalize: true };
    for &format in Format::ALL {
        let mixture = Mixture { formats: [format; 3], count: 3, routing, cached: 3, missing: Missing::OnCpu };
        cases.push(with_passes(Operation::Experts(mixture), KvType::F16, &[[33, 0], [1, 0]]));
    }
    let popular =
        Operation::Experts(Mixture { formats: [Q8_0; 3], count: 3, routing, cached: 1, missing: Mixture::STREAMED });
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
            let operation = Operation::Attention(heads(head_dim, group, budget));
            cases.push(with_passes(operation, kv, &passes));
        }
    }
    // Past the largest f16. Both devices limit f16 keys and values to it.
    for kv in [KvType::F16, KvType::Int8] {
        let operation = Operation::Attention(Attention { split: false, ..heads(32, 2, None) });
        cases.push(Case { magnitude: 1e5, ..Case::new(operation, kv) });
    }
    for (kv, patches, head_dim) in [(KvType::F32, 70, 72), (KvType::F16, 290, 16), (KvType::F16, 4, 64)] {
        cases.push(with_passes(Operation::Image { heads: 2, head_dim }, kv, &[[patches, 0]]));
    }
    cases
}

fn others() -> Vec<Case> {
    let mut cases = Vec::new();
    for (key_dim, value_dim) in [(24, 8), (128, 128)] {
        let rule = DeltaRule { key_heads: 2, value_heads: 4, key_dim, value_dim };
        cases.push(with_passes(Operation::DeltaRule(rule), KvType::F16, &[[12, 2], [1, 10], [5, 0], [1, 1]]));
    }
    for (dilation, silu) in [(1, false), (3, true)] {
        let convolution = Convolution { kernel: 4, dilation, silu };
        cases.push(Case::new(Operation::Convolution(convolution), KvType::F16));
    }
    for (width, passes) in [(2560, [[1, 1]]), (96, [[40, 1]])] {
        cases.push(with_passes(Operation::Rows { width }, KvType::F16, &passes));
        cases.push(with_passes(Operation::HyperConnection { width }, KvType::F16, &passes));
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
    let routing = Routing { top_k: 10, normalize: true };
    let mixture = Mixture { formats, count: 512, routing, cached: 56, missing: Missing::OnCpu };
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
            let operation = Operation::Attention(heads(head_dim, group, budget));
            cases.push(with_passes(operation, kv, &passes));
        }
    }
    let rule = DeltaRule { key_heads: 16, value_heads: 48, key_dim: 128, value_dim: 128 };
    cases.push(with_passes(Operation::DeltaRule(rule), KvType::F16, &[[300, 2], [1, 10], [4, 0], [1, 1]]));
    cases.push(with_passes(Operation::HyperConnection { width: 2560 }, KvType::F16, &[[300, 2]]));
    cases
}

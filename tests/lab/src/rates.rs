//! What launches, waits and uploads cost, and how fast the products of one Qwen3.8-Flash-Next layer are computed.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use serde_json::json;
use strata_kernels::cpu::{Cpu, Pool, Rows};
use strata_kernels::gpu::{Card, ExpertSlots, Gpu, Missing, Moe, Upload, VramBudget, padded};
use strata_kernels::{
    Batch, BlockKind, CacheLayout, CacheSpec, Device, Expert, ExpertId, Format, Function, Isa, KvType, Matrix,
    RoutedExpert, Router, Routing,
};

use crate::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// A small layer and few rounds, for the stand-in driver
    #[arg(long)]
    small: bool,
    /// For the experts that the CPU computes
    #[arg(long, default_value_t = 1)]
    threads: usize,
}

struct Sizes {
    hidden: usize,
    width: usize,
    experts: usize,
    /// In a pass that is bound by memory. No two share an expert.
    tokens: usize,
    /// In a pass, so that it reads more than a cache holds, even for one token.
    layers: usize,
    /// In a pass of kernels that do next to nothing.
    launches: usize,
    /// The best counts. The second makes the graphs.
    repeats: usize,
}

const REAL: Sizes =
    Sizes { hidden: 2560, width: 640, experts: 512, tokens: 32, layers: 32, launches: 4800, repeats: 6 };
const SMALL: Sizes = Sizes { hidden: 256, width: 64, experts: 20, tokens: 2, layers: 1, launches: 200, repeats: 3 };
const ROUTING: Routing = Routing::softmax(10);

pub fn run(card: &Arc<Card>, arguments: &Arguments) -> Result {
    use Format::*;
    let sizes = if arguments.small { &SMALL } else { &REAL };
    launches(card, sizes)?;
    uploads(card, sizes)?;
    cpu_experts(sizes, arguments.threads)?;
    for format in [Q4_K, Q6_K, Q8_0] {
        dense(card, sizes, format)?;
    }
    for (wide, narrow) in [(Q8_0, Q8_0), (Q4_K, Q5_1), (IQ4_XS, IQ4_NL), (IQ3_S, IQ4_NL), (IQ2_XXS, Q2_0), (Q2_0, Q2_0)]
    {
        experts(card, sizes, wide, narrow)?;
    }
    Ok(())
}

fn device(card: &Arc<Card>, graph_nodes: usize, weights: usize) -> Result<Gpu> {
    let graphs = graph_nodes * card.limits().graph_node_bytes;
    let budget = VramBudget { weights, workspace: 64 << 20, graphs, staging: 8 << 20 };
    let mut layout = CacheLayout::new(KvType::F16);
    layout.add(CacheSpec::Kv { heads: 2, dim: 32 });
    Ok(Gpu::new(card, Cpu::new(Isa::available()[0], Pool::new(1)?, layout, 0), budget)?)
}

fn batch(gpu: &Gpu, tokens: usize) -> Result<Batch> {
    let mut batch = Batch::default();
    batch.push(0..tokens, [gpu.allocate(BlockKind::Page).ok_or("no room for a page")?], None, 0);
    Ok(batch)
}

/// `pass` gives the seconds of the part that counts.
fn best_of(repeats: usize, mut pass: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut best = f64::MAX;
    for _ in 0..repeats {
        best = best.min(pass()?);
    }
    Ok(best)
}

fn launches(card: &Arc<Card>, sizes: &Sizes) -> Result {
    let pass = |gpu: &Gpu, batch: &Batch, launches: usize| -> Result<f64> {
        let start = Instant::now();
        gpu.begin(batch);
        let mut x = gpu.input(32, &|_, values| values.fill(0.5));
        // Each differs, so that no two lists are the same graph.
        for number in 0..launches {
            gpu.apply(&mut x, Function::Silu(number as f32));
        }
        gpu.read(&mut [(&x, &mut Vec::new())])?;
        Ok(start.elapsed().as_secs_f64())
    };
    let plain = device(card, 0, 0)?;
    let one_token = batch(&plain, 1)?;
    let plain_seconds = best_of(sizes.repeats, || pass(&plain, &one_token, sizes.launches))?;

    let graphs = device(card, 2 * sizes.launches, 0)?;
    let one_token = batch(&graphs, 1)?;
    let free_before = card.free_bytes();
    let graph_seconds = best_of(sizes.repeats, || pass(&graphs, &one_token, sizes.launches))?;
    let free_after = card.free_bytes();
    let result = json!({
        "name": "launches",
        "plain_kernel_microseconds": 1e6 * plain_seconds / sizes.launches as f64,
        "graph_kernel_microseconds": 1e6 * graph_seconds / sizes.launches as f64,
        "round_trip_microseconds": 1e6 * best_of(10 * sizes.repeats, || pass(&graphs, &one_token, 0))?,
        "graph_node_bytes": free_before.saturating_sub(free_after) / sizes.launches,
        "budgeted_graph_node_bytes": card.limits().graph_node_bytes,
    });
    println!("{result}");
    Ok(())
}

/// A layer's experts, and their three stacks.
fn host_layer(sizes: &Sizes, distinct: usize, wide: Format, narrow: Format) -> Result<(Vec<Expert>, [Matrix; 3])> {
    let mut rng = fastrand::Rng::with_seed(1);
    let stacks = [
        Matrix::random(wide, distinct * sizes.width, sizes.hidden, &mut rng)?,
        Matrix::random(wide, distinct * sizes.width, sizes.hidden, &mut rng)?,
        Matrix::random(narrow, distinct * sizes.hidden, sizes.width, &mut rng)?,
    ];
    let expert = |number: usize| {
        let [gate, up, down] = stacks.each_ref().map(|stack| {
            let rows = stack.rows() / distinct;
            stack.slice(number % distinct * rows..(number % distinct + 1) * rows)
        });
        Expert::swiglu([gate, up, down])
    };
    Ok(((0..sizes.experts).map(expert).collect(), stacks))
}

/// The same, each with a slot.
fn layer(
    gpu: &Gpu,
    sizes: &Sizes,
    distinct: usize,
    wide: Format,
    narrow: Format,
) -> Result<(ExpertSlots, [Matrix; 3])> {
    let (experts, stacks) = host_layer(sizes, distinct, wide, narrow)?;
    let mut slots = ExpertSlots::new(gpu, Rc::new(vec![experts]), 1, sizes.experts)?;
    if !(0..sizes.experts).all(|_| slots.grow()) {
        return Err("no room for one layer's experts".into());
    }
    Ok((slots, stacks))
}

/// In bytes per second.
fn fill_slots(slots: &mut ExpertSlots) -> f64 {
    let uploads: Vec<_> =
        (0..slots.slots_per_layer()).map(|slot| Upload { expert: ExpertId { layer: 0, index: slot }, slot }).collect();
    let before = slots.uploaded_bytes();
    let start = Instant::now();
    slots.upload(&uploads);
    slots.wait_for_uploads();
    (slots.uploaded_bytes() - before) as f64 / start.elapsed().as_secs_f64()
}

fn uploads(card: &Arc<Card>, sizes: &Sizes) -> Result {
    let gpu = device(card, 0, 0)?;
    let (mut slots, stacks) = layer(&gpu, sizes, sizes.experts / 2, Format::IQ3_S, Format::IQ4_NL)?;
    let through_ring = fill_slots(&mut slots);
    let start = Instant::now();
    let mut pinned_bytes = 0;
    slots.pin(&stacks.map(|stack| stack.bytes().clone()), &mut |bytes| pinned_bytes += bytes);
    let pinning = pinned_bytes as f64 / start.elapsed().as_secs_f64();
    let result = json!({
        "name": "uploads",
        "unpinned_gb_per_second": through_ring / 1e9,
        "pinned_gb_per_second": (pinned_bytes > 0).then(|| fill_slots(&mut slots) / 1e9),
        "pinned_bytes": pinned_bytes,
        "pinning_gb_per_second": pinning / 1e9,
    });
    card.fault()?;
    println!("{result}");
    Ok(())
}

/// As in decode: one token, and experts that no cache holds.
fn cpu_experts(sizes: &Sizes, threads: usize) -> Result {
    let (experts, stacks) = host_layer(sizes, sizes.experts / 2, Format::IQ3_S, Format::IQ4_NL)?;
    let source = vec![experts];
    let cpu = Cpu::new(Isa::available()[0], Pool::new(threads)?, CacheLayout::new(KvType::F16), 0);
    let mut x = Rows::new(1, sizes.hidden);
    x.values_mut().fill(0.5);
    let routed = Vec::from_iter((0..sizes.experts as u32 / 2).map(|expert| RoutedExpert { expert, weight: 1.0 }));
    let seconds = best_of(sizes.repeats, || {
        let start = Instant::now();
        for routed in routed.chunks(ROUTING.top_k) {
            cpu.mix_experts(&source, 0, &x, routed, &|_| true);
        }
        Ok(start.elapsed().as_secs_f64())
    })?;
    let bytes: usize = stacks.iter().map(|stack| stack.bytes().len()).sum();
    println!(
        "{}",
        json!({"name": "experts on the CPU", "threads": threads, "gb_per_second": bytes as f64 / seconds / 1e9})
    );
    Ok(())
}

/// One token times matrices of the size of a DeltaNet layer's largest.
fn dense(card: &Arc<Card>, sizes: &Sizes, format: Format) -> Result {
    let matrix = Matrix::random(format, 4 * sizes.hidden, sizes.hidden, &mut fastrand::Rng::with_seed(1))?;
    let gpu = device(card, 1024, sizes.layers * padded(matrix.bytes().len()))?;
    let mut copies = Vec::new();
    for _ in 0..sizes.layers {
        copies.push(gpu.matrix(matrix.clone())?);
    }
    let one_token = batch(&gpu, 1)?;
    let seconds = best_of(sizes.repeats, || {
        let start = Instant::now();
        gpu.begin(&one_token);
        let mut x = gpu.input(sizes.hidden, &|_, values| values.fill(0.5));
        let streams = gpu.repeat(&x, 4);
        for copy in &copies {
            // Each waits for the one before, as in a model.
            x = gpu.mix_streams(&streams, &gpu.linear(copy, &x), 4);
        }
        gpu.read(&mut [])?;
        Ok(start.elapsed().as_secs_f64())
    })?;
    let bytes_per_second = (sizes.layers * matrix.bytes().len()) as f64 / seconds;
    let result = json!({
        "name": format!("dense weights in {format}"),
        "gb_per_second": bytes_per_second / 1e9,
        "share_of_bandwidth": bytes_per_second / gpu.bandwidth(),
    });
    println!("{result}");
    Ok(())
}

/// Routing, gating and summing are included in the time.
fn experts(card: &Arc<Card>, sizes: &Sizes, wide: Format, narrow: Format) -> Result {
    let gpu = device(card, 1024, 0)?;
    let (mut slots, stacks) = layer(&gpu, sizes, 1, wide, narrow)?;
    fill_slots(&mut slots);
    let mut moe = Moe::new(&gpu, slots, ROUTING.top_k)?;
    let mut seconds_per_layer = |tokens: usize| -> Result<f64> {
        let batch = batch(&gpu, tokens)?;
        best_of(sizes.repeats, || {
            moe.slots.start_pass(&gpu, Missing::OnCpu);
            gpu.begin(&batch);
            let x = gpu.input(sizes.hidden, &|_, values| values.fill(0.5));
            let choose = |layer: usize| {
                gpu.input(sizes.experts, &|row, logits| {
                    logits.fill(0.0);
                    for choice in 0..ROUTING.top_k {
                        logits[((layer * tokens + row) * ROUTING.top_k + choice) % sizes.experts] = 1.0;
                    }
                })
            };
            let all_logits: Vec<_> = (0..sizes.layers).map(choose).collect();
            let start = Instant::now();
            for logits in &all_logits {
                moe.forward(&gpu, 0, ROUTING, &x, &Router::new(logits), &mut || None);
            }
            gpu.read(&mut [])?;
            Ok(start.elapsed().as_secs_f64() / sizes.layers as f64)
        })
    };
    let expert_bytes: usize = stacks.iter().map(|stack| stack.bytes().len()).sum();
    let bytes_per_second = (sizes.tokens * ROUTING.top_k * expert_bytes) as f64 / seconds_per_layer(sizes.tokens)?;
    let result = json!({
        "name": format!("experts in {wide} and {narrow}"),
        "gb_per_second": bytes_per_second / 1e9,
        "share_of_bandwidth": bytes_per_second / gpu.bandwidth(),
        "one_token_microseconds": 1e6 * seconds_per_layer(1)?,
    });
    println!("{result}");
    Ok(())
}

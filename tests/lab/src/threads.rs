//! How the CPU's work divides. Every job of the pool ends in a barrier.
//!
//! For more threads than the machine has, the tasks are cut as for those, timed one after another, and dealt out on paper.
//! That leaves out the memory's bandwidth and the time that a barrier itself takes.

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde_json::json;
use strata_core::engine::Bench;
use strata_core::protocol::engine::{Device, EngineConfig};
use strata_kernels::cpu::{Job, PROBE};

use crate::Result;

/// A slow thread takes this many times as long.
const SLOWDOWN: u32 = 3;
const ANSWER_TOKENS: usize = 16;

/// The seconds of each task of each job.
static JOBS: Mutex<Vec<Vec<f64>>> = Mutex::new(Vec::new());
static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static IS_SLOWED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Arguments {
    model: PathBuf,
    /// Numbers of threads to count the work for
    #[arg(long, value_delimiter = ',', default_value = "16,32")]
    count: Vec<usize>,
    /// How often two real threads are timed, with and without one of them slowed to a third
    #[arg(long, default_value_t = 7)]
    rounds: usize,
    #[arg(long, default_value_t = 1024)]
    prompt_tokens: usize,
}

pub fn run(arguments: &Arguments) -> Result {
    PROBE.get_or_init(|| Box::new(probe));
    let load = |threads: usize| {
        let config = EngineConfig {
            device: Device::Cpu,
            threads: Some(threads),
            max_context: 2 * (arguments.prompt_tokens + ANSWER_TOKENS) * arguments.rounds.max(1),
            ..EngineConfig::new(&arguments.model)
        };
        Bench::load(&config, &mut |_, _, _| ())
    };
    for &threads in &arguments.count {
        let mut bench = load(threads)?;
        // The first pass takes its buffers from the system.
        IS_COUNTING.store(true, Relaxed);
        bench.prefill(arguments.prompt_tokens)?;
        count("prefill", threads, 1, || bench.prefill(arguments.prompt_tokens))?;
        count("decode", threads, ANSWER_TOKENS, || bench.decode(ANSWER_TOKENS))?;
        IS_COUNTING.store(false, Relaxed);
    }
    if arguments.rounds > 0 {
        race(&mut load(2)?, arguments)?;
    }
    Ok(())
}

fn probe(tasks: usize, job: Job, share_out: &dyn Fn(Job)) {
    let timed = |task: usize| {
        let start = Instant::now();
        job(task);
        start.elapsed()
    };
    if IS_COUNTING.load(Relaxed) {
        let seconds = (0..tasks).map(|task| timed(task).as_secs_f64()).collect();
        return JOBS.lock().expect("no holder panics").push(seconds);
    }
    let caller = std::thread::current().id();
    share_out(&|task| {
        let start = Instant::now();
        let took = timed(task);
        if IS_SLOWED.load(Relaxed) && std::thread::current().id() != caller {
            while start.elapsed() < SLOWDOWN * took {}
        }
    });
}

fn count(case: &str, threads: usize, passes: usize, work: impl FnOnce() -> Result) -> Result {
    JOBS.lock().expect("no holder panics").clear();
    let start = Instant::now();
    work()?;
    let seconds = start.elapsed().as_secs_f64();
    let jobs = JOBS.lock().expect("no holder panics");
    let undivided = seconds - jobs.iter().flatten().sum::<f64>();
    let critical =
        |slow_threads: usize| undivided + jobs.iter().map(|tasks| deal_out(tasks, threads, slow_threads)).sum::<f64>();
    let hybrid_power = (threads - threads / 2) as f64 + (threads / 2) as f64 / f64::from(SLOWDOWN);
    let figures = json!({
        "case": case,
        "threads": threads,
        "barriers_per_pass": jobs.len() / passes,
        "undivided_share": undivided / seconds,
        // Of all the work, what the busiest thread of each job does.
        "largest_share": critical(0) / seconds,
        "efficiency": seconds / threads as f64 / critical(0),
        "efficiency_with_half_slow": seconds / hybrid_power / critical(threads / 2),
    });
    println!("{figures}");
    Ok(())
}

/// The time of a job as the pool runs it: each thread has a run of tasks, and then helps with the next that has some left.
fn deal_out(tasks: &[f64], threads: usize, slow_threads: usize) -> f64 {
    let threads_used = threads.min(tasks.len());
    let mut runs = Vec::new();
    for run in 0..threads_used {
        runs.push(tasks[run * tasks.len() / threads_used..(run + 1) * tasks.len() / threads_used].iter());
    }
    let mut clocks = vec![0.0_f64; threads];
    for _ in tasks {
        let thread = (0..threads).min_by(|&a, &b| clocks[a].total_cmp(&clocks[b])).expect("there is a thread");
        let seconds = (0..runs.len()).find_map(|later| runs[(thread + later) % threads_used].next().copied());
        let is_slow = thread >= threads - slow_threads;
        clocks[thread] += seconds.expect("a task is left") * f64::from(if is_slow { SLOWDOWN } else { 1 });
    }
    clocks.into_iter().fold(0.0, f64::max)
}

/// With perfect sharing, two threads keep two thirds of their speed. With equal shares they would keep one third.
fn race(bench: &mut Bench, arguments: &Arguments) -> Result {
    let mut ratios = [Vec::new(), Vec::new()];
    for round in 0..arguments.rounds {
        let mut speeds = [[0.0; 2]; 2];
        // The sequence grows, so each goes first in turn.
        for is_slowed in [round % 2 == 0, round % 2 == 1] {
            IS_SLOWED.store(is_slowed, Relaxed);
            let found = bench.measure(0, arguments.prompt_tokens / 4, ANSWER_TOKENS)?;
            speeds[usize::from(is_slowed)] = [found.prefill_tokens_per_second, found.decode_tokens_per_second];
        }
        for (case, ratios) in ratios.iter_mut().enumerate() {
            ratios.push(speeds[1][case] / speeds[0][case]);
        }
    }
    for (case, mut ratios) in ["prefill", "decode"].into_iter().zip(ratios) {
        ratios.sort_by(f64::total_cmp);
        println!("{}", json!({"case": case, "threads": 2, "speed_with_one_slow": ratios[ratios.len() / 2]}));
    }
    Ok(())
}

use clap::value_parser;
use serde_json::json;
use strata_core::engine::{Bench, Measurement};
use strata_core::protocol::EngineFlags;
use strata_core::protocol::engine::EngineConfig;
use strata_kernels::gpu::KernelTimes;

use super::model::{failed, fetch, progress};
use super::{say, say_json};
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// A .gguf file, a Hugging Face folder, or owner/repo[:QUANT]
    model: String,
    /// How many tokens come before the prompt
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', default_value = "0,1024,3072")]
    depths: Vec<u32>,
    /// The length of the prompt that is timed
    #[arg(long, value_name = "TOKENS", default_value_t = 512, value_parser = value_parser!(u32).range(1..))]
    prompt: u32,
    /// The length of the answer that is timed
    #[arg(long, value_name = "TOKENS", default_value_t = 128, value_parser = value_parser!(u32).range(1..))]
    answer: u32,
    /// Also time each of the GPU's kernels, which slows the run
    #[arg(long)]
    profile: bool,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine_flags: EngineFlags,
}

pub fn run(mut arguments: Arguments) -> Result<(), Error> {
    arguments.depths.sort_unstable();
    let files = fetch(&arguments.model)?;
    let prompt = arguments.prompt as usize;
    let answer = arguments.answer as usize;
    let config = EngineConfig {
        quantize: files.quantize,
        parallel: 1,
        max_context: arguments.depths.iter().fold(0, |len, &depth| len.max(depth as usize) + prompt + answer),
        ..arguments.engine_flags.config(files.path)
    };
    let mut bench = Bench::load(&config, &mut progress()).map_err(failed)?;
    if arguments.profile && !bench.is_on_gpu() {
        return Err(Error::Failed(format!("--profile times a GPU's kernels, but this runs on {}", bench.info.device)));
    }
    bench.profile = arguments.profile;
    let info = bench.info.clone();
    let bandwidth = bench.bandwidth;
    let results = arguments.depths.iter().map(|&depth| bench.measure(depth as usize, prompt, answer).map_err(failed));
    if arguments.json {
        let results = results.collect::<Result<Vec<_>, _>>()?;
        return say_json(&json!({
            "device": info.device,
            "warnings": info.warnings,
            "bytes_per_second": bandwidth,
            "results": results,
        }));
    }
    say(info.device)?;
    for warning in info.warnings {
        say(warning)?;
    }
    say(format!("  depth  prefill tok/s  decode tok/s    GB/s  share of {:.1} GB/s", bandwidth / 1e9))?;
    for result in results {
        let result = result?;
        say(line(&result, bandwidth))?;
        for (phase, kernels) in [("prefill", &result.prefill_kernels), ("decode", &result.decode_kernels)] {
            if let Some(kernels) = kernels {
                say_kernels(phase, kernels)?;
            }
        }
    }
    Ok(())
}

fn say_kernels(phase: &str, kernels: &KernelTimes) -> Result<(), Error> {
    let mut slowest_first = Vec::from_iter(kernels);
    slowest_first.sort_by(|(_, a), (_, b)| b.seconds.total_cmp(&a.seconds));
    for (name, time) in slowest_first {
        say(format!("{phase:>16}  {name:<28}{:10.2} ms in {} launches", 1e3 * time.seconds, time.launches))?;
    }
    Ok(())
}

fn line(result: &Measurement, bandwidth: f64) -> String {
    let Measurement { depth, prefill_tokens_per_second: prefill, decode_tokens_per_second: decode, .. } = result;
    let read = decode * result.decode_bytes_per_token as f64;
    let gpu = result.gpu.as_ref().filter(|gpu| gpu.total_experts > 0);
    let hits = gpu.map(|gpu| format!(", hit rate {:.0}%", 100.0 * gpu.hits as f64 / (gpu.hits + gpu.misses) as f64));
    let share = 100.0 * read / bandwidth;
    format!("{depth:7}{prefill:15.1}{decode:14.1}{:8.1}  {share:.0}%{}", read / 1e9, hits.unwrap_or_default())
}

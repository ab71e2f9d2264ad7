//! `strata-lab`: tools for tests and benchmarks. It is not installed.
//!
//! The commands for the GPU print a line of JSON for each result, as it comes. One with an `error` has failed.

mod generate;
mod kernels;
mod rates;
mod shapes;
mod threads;

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use serde_json::json;
use strata_core::engine::vram_limit_for;
use strata_core::model::{self, Model};
use strata_core::protocol::engine::{EngineConfig, Speculation};
use strata_core::protocol::values;
use strata_kernels::Format;
use strata_kernels::gpu::cuda::{self, PROBES};
use strata_kernels::gpu::{Api, Bypass, Card, vulkan};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Use Vulkan, and not CUDA
    #[arg(long, global = true)]
    vulkan: bool,
    /// The GPU's number, as for stratad [default: the best]
    #[arg(long, global = true)]
    card: Option<usize>,
    /// As for stratad
    #[arg(long, global = true, value_delimiter = ',', value_parser = values::bypass)]
    gpu_bypass: Vec<Bypass>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Write a GGUF with a real model's shapes and random weights
    Generate(generate::Arguments),
    /// Turn the blocks on stdin into f32 on stdout
    Decode {
        #[arg(value_parser = format)]
        format: Format,
    },
    /// Show how the CPU's work divides among many threads, and what a slow one costs
    Threads(threads::Arguments),
    /// Describe the driver and its cards
    Cards,
    /// Run each of the CUDA kernels' special instructions by itself
    Probes,
    /// Compare every GPU kernel with the CPU
    Kernels(kernels::Arguments),
    /// Measure the GPU's launches, uploads and expert kernels
    Rates(rates::Arguments),
    /// Print the --vram-limit under which stratad, with default flags, caches this share of a model's experts
    VramLimit { model: PathBuf, share: f64 },
}

fn format(name: &str) -> std::result::Result<Format, &'static str> {
    Format::from_name(name).ok_or("not a weight type")
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &Arguments) -> Result {
    let api = if arguments.vulkan { Api::Vulkan } else { Api::Cuda };
    let open = || api.open(arguments.card, &arguments.gpu_bypass);
    match &arguments.command {
        Command::Generate(arguments) => generate::run(arguments),
        Command::Decode { format } => decode(*format),
        Command::Threads(arguments) => threads::run(arguments),
        Command::Cards => cards(&*open()?, arguments.card),
        Command::Probes => probes(&Api::Cuda.open(arguments.card, &arguments.gpu_bypass)?),
        Command::Kernels(arguments) => kernels::run(&open()?, arguments),
        Command::Rates(arguments) => rates::run(&open()?, arguments),
        Command::VramLimit { model, share } => vram_limit(&*open()?, model, *share),
    }
}

fn decode(format: Format) -> Result {
    let mut bytes = Vec::new();
    let (block_weights, block_bytes) = format.block();
    std::io::stdin().read_to_end(&mut bytes)?;
    let mut weights = vec![0.0; bytes.len() / block_bytes * block_weights];
    format.decode(&bytes, &mut weights);
    Ok(std::io::stdout().write_all(bytemuck::cast_slice(&weights))?)
}

fn cards(card: &Card, number: Option<usize>) -> Result {
    let mut facts = match card.limits().api {
        Api::Cuda => {
            let library = cuda::Library::load()?;
            json!({"cuda_version": library.version, "cards": library.cards()?, "chosen": library.choose(number)?.number})
        }
        Api::Vulkan => {
            let library = vulkan::Library::load()?;
            json!({"cards": library.cards()?, "chosen": library.choose(number)?.number})
        }
    };
    facts["name"] = "driver".into();
    facts["free_bytes"] = card.free_bytes().into();
    facts["total_bytes"] = card.limits().total_bytes.into();
    println!("{facts}");
    Ok(card.fault()?)
}

fn probes(card: &Arc<Card>) -> Result {
    let mut failed = false;
    for probe in PROBES {
        let error = probe.run(card).err().map(|error| error.0);
        failed |= error.is_some();
        println!("{}", json!({"name": probe.kernel, "error": error}));
        card.fault()?;
    }
    if failed { Err("some instructions do not do what the manual says".into()) } else { Ok(()) }
}

fn vram_limit(card: &Card, path: &Path, share: f64) -> Result {
    let header = model::open(path)?;
    let config = EngineConfig {
        max_context: Model::read(&header)?.context_length,
        cache_ram_bytes: None,
        speculation: Speculation::Auto,
        ..EngineConfig::new(path)
    };
    println!("{}B", vram_limit_for(share, &header, &config, card)?);
    Ok(())
}

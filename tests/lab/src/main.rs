//! `strata-lab`: tools for tests and benchmarks. It is not installed.

mod generate;
mod gpu_speed;
mod kernels;

use std::io::{Read, Write};

use clap::Parser;
use strata_kernels::Format;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
enum Command {
    /// Write a GGUF with a Qwen model's shapes and random weights
    Generate(generate::Arguments),
    /// Turn the blocks on stdin into f32 on stdout
    Decode {
        #[arg(value_parser = format)]
        format: Format,
    },
    /// Compare every GPU kernel with the CPU
    Kernels(kernels::Arguments),
    /// Measure the GPU's expert kernels and its uploads
    GpuSpeed,
}

fn format(name: &str) -> std::result::Result<Format, &'static str> {
    Format::from_name(name).ok_or("not a weight type")
}

fn main() -> Result {
    match Command::parse() {
        Command::Generate(arguments) => generate::run(&arguments),
        Command::Decode { format } => decode(format),
        Command::Kernels(arguments) => kernels::run(&arguments),
        Command::GpuSpeed => gpu_speed::run(),
    }
}

fn decode(format: Format) -> Result {
    let (mut bytes, (block_weights, block_bytes)) = (Vec::new(), format.block());
    std::io::stdin().read_to_end(&mut bytes)?;
    let mut weights = vec![0.0; bytes.len() / block_bytes * block_weights];
    format.decode(&bytes, &mut weights);
    Ok(std::io::stdout().write_all(bytemuck::cast_slice(&weights))?)
}

//! A stage on the CPU.

use std::ops::ControlFlow;

use strata_kernels::DeviceError;
use strata_kernels::cpu::Cpu;

use super::stage::{Blocks, Input, Layers, Output, Pass, Stage};
use crate::protocol::engine::GpuStats;

pub struct CpuStage {
    pub layers: Layers<Cpu>,
    pub chunk_tokens: usize,
}

impl Stage for CpuStage {
    fn forward(&self, pass: Pass, input: Input, output: Output) -> Result<ControlFlow<()>, DeviceError> {
        self.layers.forward(pass, input, output)
    }

    fn blocks(&self) -> &dyn Blocks {
        &self.layers
    }

    fn make_room(&self) -> bool {
        false
    }

    fn chunk_tokens(&self) -> usize {
        self.chunk_tokens
    }

    fn bandwidth(&self) -> std::io::Result<f64> {
        self.layers.device.measure_bandwidth()
    }

    fn gpu_stats(&self) -> Option<GpuStats> {
        None
    }
}

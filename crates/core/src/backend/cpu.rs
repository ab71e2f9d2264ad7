//! Everything on the CPU.

use strata_kernels::cpu::{Cpu, Rows};
use strata_kernels::{Expert, Routing};

use super::Backend;
use super::plan::CPU_CHUNK_TOKENS;

pub struct CpuBackend {
    pub cpu: Cpu,
    pub experts: Vec<Vec<Expert>>,
}

impl Backend for CpuBackend {
    type Device = Cpu;
    type Pending = Rows;

    fn device(&self) -> &Cpu {
        &self.cpu
    }

    fn chunk_tokens(&self) -> usize {
        CPU_CHUNK_TOKENS
    }

    fn bandwidth(&self) -> std::io::Result<f64> {
        self.cpu.measure_bandwidth()
    }

    fn begin_experts(&self, layer: usize, x: &Rows, logits: &Rows, routing: Routing) -> Rows {
        self.cpu.mix_experts(&self.experts[layer], x, &self.cpu.route(logits, routing), &|_| true)
    }

    fn finish_experts(&self, sum: Rows) -> Rows {
        sum
    }
}

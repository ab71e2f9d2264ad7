//! Everything on the CPU.

use std::cell::RefCell;

use strata_kernels::cpu::{Cpu, Rows};
use strata_kernels::{Expert, Routing};

use super::Backend;
use crate::protocol::engine::ExpertUse;

pub struct CpuBackend {
    cpu: Cpu,
    experts: Vec<Vec<Expert>>,
    chunk_tokens: usize,
    expert_use: RefCell<ExpertUse>,
}

impl CpuBackend {
    pub fn new(cpu: Cpu, experts: Vec<Vec<Expert>>, chunk_tokens: usize) -> Self {
        Self { cpu, expert_use: ExpertUse::new(experts.iter().map(Vec::len)).into(), experts, chunk_tokens }
    }
}

impl Backend for CpuBackend {
    type Device = Cpu;
    type Pending = Rows;

    fn device(&self) -> &Cpu {
        &self.cpu
    }

    fn chunk_tokens(&self) -> usize {
        self.chunk_tokens
    }

    fn bandwidth(&self) -> std::io::Result<f64> {
        self.cpu.measure_bandwidth()
    }

    fn begin_experts(&self, layer: usize, x: &Rows, logits: &Rows, routing: Routing) -> Rows {
        let choices = self.cpu.route(logits, routing);
        self.expert_use.borrow_mut().count(layer, choices.iter().map(|choice| choice.expert));
        self.cpu.mix_experts(&self.experts[layer], x, &choices, &|_| true)
    }

    fn finish_experts(&self, sum: Rows) -> Rows {
        sum
    }

    fn expert_use(&self) -> ExpertUse {
        self.expert_use.borrow().clone()
    }
}

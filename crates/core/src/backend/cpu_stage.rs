//! A stage on the CPU.

use strata_kernels::cpu::Cpu;
use strata_kernels::{Batch, Device, DeviceError};

use super::stage::{Blocks, Input, Layers, Pass, Stage};
use crate::layers::BatchTokens;
use crate::protocol::engine::GpuStats;

/// While answers are streaming, a prompt advances by this fraction of a chunk between two of their tokens.
const SHARED_CHUNK_DIVISOR: usize = 8;
/// 64 MB for the largest vocabularies.
const LOGIT_ROWS: usize = 64;

pub struct CpuStage {
    pub layers: Layers<Cpu>,
    pub chunk_tokens: usize,
}

impl Stage for CpuStage {
    fn begin<'a>(
        &'a self,
        batch: &Batch,
        tokens: &'a BatchTokens,
        input: Input,
    ) -> Result<Box<dyn Pass + 'a>, DeviceError> {
        Ok(self.layers.begin(batch, tokens, input))
    }

    fn learn(&self, rows: usize) {
        self.layers.experts.borrow_mut().learn_from_cpu(rows);
    }

    fn replay(&self, sequence: usize, tokens: usize) {
        self.layers.device.replay(sequence, tokens);
    }

    fn blocks(&self) -> &dyn Blocks {
        &self.layers
    }

    fn make_room(&self) -> bool {
        false
    }

    fn chunk_tokens(&self, beside_answers: bool) -> usize {
        self.chunk_tokens / if beside_answers { SHARED_CHUNK_DIVISOR } else { 1 }
    }

    fn max_rows(&self) -> usize {
        self.chunk_tokens
    }

    fn logit_rows(&self) -> usize {
        LOGIT_ROWS
    }

    fn bandwidth(&self) -> std::io::Result<f64> {
        self.layers.device.measure_bandwidth()
    }

    fn gpu_stats(&self) -> Option<GpuStats> {
        None
    }
}

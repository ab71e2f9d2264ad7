//! All experts on the CPU.

use std::cell::RefCell;

use strata_kernels::ExpertId;
use strata_kernels::cpu::{Cpu, Rows};

use super::ExpertStore;
use crate::layers::{Experts, MoeSpec};

impl Experts<Cpu> for RefCell<ExpertStore> {
    fn forward(&self, cpu: &Cpu, moe: &MoeSpec, x: &Rows, logits: &Rows, overlap: &mut dyn FnMut()) -> Rows {
        let mut store = self.borrow_mut();
        let routed = cpu.route(logits, moe.routing);
        for routed in &routed {
            store.usage.count(ExpertId { layer: moe.layer, index: routed.expert as usize });
        }
        let sum = cpu.mix_experts(&*store, moe.layer, x, &routed, &|_| true);
        overlap();
        sum
    }
}

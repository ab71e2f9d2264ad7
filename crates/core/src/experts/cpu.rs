//! All experts on the CPU.

use std::cell::RefCell;

use strata_kernels::cpu::{Cpu, Rows};
use strata_kernels::{Device, ExpertId, Router};

use super::ExpertStore;
use crate::layers::{Experts, MoeSpec};

impl Experts<Cpu> for RefCell<ExpertStore> {
    fn forward(
        &self,
        cpu: &Cpu,
        moe: &MoeSpec,
        x: &Rows,
        router: &Router<Cpu>,
        shared: &mut dyn FnMut() -> Option<Rows>,
    ) -> Rows {
        let mut store = self.borrow_mut();
        let routed = cpu.route(router, moe.routing);
        for routed in &routed {
            store.usage.count(ExpertId { layer: moe.layer, index: routed.expert as usize });
        }
        let mut sum = cpu.mix_experts(&*store, moe.layer, x, &routed, &|_| true);
        if let Some(shared) = shared() {
            cpu.add(&mut sum, &shared, 1.0);
        }
        sum
    }
}

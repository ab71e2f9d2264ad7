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
            store.used.push(ExpertId { layer: moe.layer, index: routed.expert as usize });
        }
        let mut sum = cpu.mix_experts(&store.host, moe.layer, x, &routed, &|_| true);
        if let Some(shared) = shared() {
            cpu.add(&mut sum, &shared, 1.0);
        }
        sum
    }
}

impl ExpertStore {
    /// Call after a pass of this many rows on the CPU.
    pub fn learn_from_cpu(&mut self, rows: usize) {
        let used = std::mem::take(&mut self.used);
        self.learn(&used, rows);
    }
}

//! The processor's cores and instructions.

use std::collections::HashSet;
use std::fs::read_to_string;

use strata_kernels::Isa;

use super::LoadError;

/// The cores that this process may use, counting a core's hyperthreads as one.
pub fn physical_cores() -> usize {
    let allowed = rustix::thread::sched_getaffinity(None).ok();
    let cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_some_and(|set| set.is_set(cpu)));
    let core = |cpu| read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
    let cores: HashSet<_> = cpus.map(|cpu| core(cpu).unwrap_or_else(|_| cpu.to_string())).collect();
    // This one knows the control group's quota.
    let quota = std::thread::available_parallelism().map_or(1, usize::from);
    cores.len().clamp(1, quota)
}

pub fn choose_isa(wanted: Option<&str>) -> Result<Isa, LoadError> {
    let available = Isa::available();
    available.iter().copied().find(|isa| wanted.is_none_or(|wanted| wanted == isa.name())).ok_or_else(|| {
        LoadError::Isa {
            wanted: wanted.unwrap_or_default().into(),
            available: available.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", "),
        }
    })
}

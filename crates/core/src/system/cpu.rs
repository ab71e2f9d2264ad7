//! The processor's cores.

use std::collections::HashSet;
use std::fs::read_to_string;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The cores that this process may use, counting a core's hyperthreads as one.
pub fn physical_cores() -> usize {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut cores = HashSet::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let siblings = read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
        cores.insert(siblings.unwrap_or_else(|_| cpu.to_string()));
    }
    // This one knows the control group's quota.
    let quota = std::thread::available_parallelism().map_or(1, usize::from);
    cores.len().clamp(1, quota)
}

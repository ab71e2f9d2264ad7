//! An open card: its driver, its kernels and the budget of its memory. Several [`Gpu`](super::Gpu)s may share one.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::Api;
use super::driver::{Driver, Kernel, KernelName, Limits};
use crate::DeviceError;

/// A feature to do without, to find out whether a fault lies in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bypass {
    Graphs,
    /// Of the experts. The buffers that transfers go through are always pinned.
    Pinning,
    TensorCores,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct KernelTime {
    pub launches: u64,
    pub seconds: f64,
}

/// By module and kernel, such as `Q4_K matmul`.
pub type KernelTimes = BTreeMap<String, KernelTime>;

pub struct Card {
    pub(super) driver: Box<dyn Driver>,
    bypass: Vec<Bypass>,
    budget_bytes: AtomicUsize,
    used_bytes: AtomicUsize,
    kernels: Mutex<HashMap<KernelName, Kernel>>,
    /// `None` unless kernels are being timed.
    times: Mutex<Option<HashMap<Kernel, KernelTime>>>,
}

impl Card {
    pub(super) fn new(driver: Box<dyn Driver>, bypass: &[Bypass]) -> Arc<Self> {
        Arc::new(Self {
            driver,
            bypass: bypass.to_vec(),
            budget_bytes: AtomicUsize::new(usize::MAX),
            used_bytes: AtomicUsize::new(0),
            kernels: Mutex::default(),
            times: Mutex::default(),
        })
    }

    pub fn limits(&self) -> &Limits {
        self.driver.limits()
    }

    pub fn bypasses(&self, feature: Bypass) -> bool {
        let is_there = match feature {
            Bypass::Graphs => true,
            Bypass::Pinning => self.limits().can_pin,
            Bypass::TensorCores => self.limits().tensor_cores,
        };
        !is_there || self.bypass.contains(&feature)
    }

    /// Whether long passes round quantized weights and their inputs to f16.
    pub fn rounds_products(&self) -> bool {
        self.limits().api == Api::Vulkan && !self.bypasses(Bypass::TensorCores)
    }

    pub fn fault(&self) -> Result<(), DeviceError> {
        self.driver.fault().check()
    }

    pub(super) fn fail(&self, problem: String) {
        self.driver.fault().set(problem);
    }

    /// The VRAM that no program uses.
    pub fn free_bytes(&self) -> usize {
        self.driver.free_bytes()
    }

    /// The most VRAM that all allocations may take together.
    pub fn set_budget(&self, bytes: usize) {
        self.budget_bytes.store(bytes, Relaxed);
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    /// What is left of the budget.
    pub fn spare_bytes(&self) -> usize {
        self.budget_bytes.load(Relaxed).saturating_sub(self.used_bytes())
    }

    pub(super) fn charge(&self, bytes: usize) {
        self.used_bytes.fetch_add(bytes, Relaxed);
    }

    pub(super) fn refund(&self, bytes: usize) {
        self.used_bytes.fetch_sub(bytes, Relaxed);
    }

    pub(super) fn kernel(&self, name: KernelName) -> Kernel {
        *lock(&self.kernels).entry(name).or_insert_with(|| self.driver.load_kernel(name))
    }

    /// Times each kernel from now on. That takes a wait for each list of launches, and no graphs.
    pub fn start_timing(&self) {
        *lock(&self.times) = Some(HashMap::new());
    }

    /// Adds the times to these.
    pub fn stop_timing(&self, named: &mut KernelTimes) {
        let times = lock(&self.times).take().unwrap_or_default();
        for ((module, name), kernel) in &*lock(&self.kernels) {
            if let Some(time) = times.get(kernel) {
                let sum = named.entry(format!("{module} {name}")).or_default();
                sum.launches += time.launches;
                sum.seconds += time.seconds;
            }
        }
    }

    pub(super) fn is_timing(&self) -> bool {
        lock(&self.times).is_some()
    }

    pub(super) fn add_time(&self, kernel: Kernel, seconds: f64) {
        if let Some(times) = &mut *lock(&self.times) {
            let time = times.entry(kernel).or_default();
            time.launches += 1;
            time.seconds += seconds;
        }
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! The NVIDIA driver, loaded at run time.
//!
//! The first failure is kept as the GPU's fault. No call is made after it, so callers check once, before they trust a
//! result.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::rc::Rc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::{Bytes, DeviceError};

/// An address on the GPU, which also sees pinned host memory at its own address. 0 is null.
pub(super) type Address = u64;

/// Calls the driver unless there is a fault.
macro_rules! call {
    ($gpu:expr, $name:ident($($argument:expr),* $(,)?)) => {
        if $gpu.fault().is_ok() {
            // SAFETY: a `Gpu` proves that the driver is loaded. Handles are alive as long as their owners, and
            // pointers are to values of the types that the driver expects.
            let result = unsafe { cudarc::driver::sys::$name($($argument),*) };
            $gpu.note(stringify!($name), result);
        }
    };
}
pub(super) use call;

/// A module's name, and a kernel's.
pub(super) type Kernel = (&'static str, &'static str);

/// A card, for use by the thread that opened it.
#[derive(Default)]
pub struct Gpu {
    pub(super) multiprocessors: usize,
    name: String,
    bandwidth: f64,
    fault: RefCell<Option<DeviceError>>,
    budget_bytes: Cell<usize>,
    used_bytes: Cell<usize>,
    modules: RefCell<HashMap<&'static str, sys::CUmodule>>,
    functions: RefCell<HashMap<Kernel, sys::CUfunction>>,
}

impl Gpu {
    pub fn open(number: usize) -> Result<Rc<Self>, DeviceError> {
        // SAFETY: this only tries to load the library.
        if !unsafe { sys::is_culib_present() } {
            return Err(DeviceError("no NVIDIA driver is installed (libcuda.so.1 was not found)".into()));
        }
        let (mut gpu, mut version, mut count, mut device, mut context) = (Self::default(), 0, 0, 0, null_mut());
        call!(gpu, cuInit(0));
        call!(gpu, cuDriverGetVersion(&mut version));
        call!(gpu, cuDeviceGetCount(&mut count));
        gpu.fault()?;
        if version < 12020 {
            return Err(DeviceError("the NVIDIA driver is too old; install version 535 or newer".into()));
        }
        if number >= count as usize {
            return Err(DeviceError(format!("there is no GPU {number}; the driver counts {count}, from 0")));
        }
        let mut name = [0u8; 128];
        call!(gpu, cuDeviceGet(&mut device, number as i32));
        call!(gpu, cuDeviceGetName(name.as_mut_ptr().cast(), 127, device));
        let [major, minor, multiprocessors, kilohertz, bus_bits] = [
            Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        ]
        .map(|attribute| {
            let mut value = 0;
            call!(gpu, cuDeviceGetAttribute(&mut value, attribute, device));
            value as usize
        });
        gpu.fault()?;
        gpu.name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        if (major, minor) < (7, 5) {
            return Err(DeviceError(format!("{} is too old; Strata needs Turing (RTX 20, GTX 16) or newer", gpu.name)));
        }
        (gpu.multiprocessors, gpu.bandwidth) = (multiprocessors, 2e3 * kilohertz as f64 * bus_bits as f64 / 8.0);
        call!(gpu, cuDevicePrimaryCtxRetain(&mut context, device));
        call!(gpu, cuCtxSetCurrent(context));
        gpu.set_budget(usize::MAX);
        gpu.fault().map(|()| Rc::new(gpu))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The memory's nominal bytes per second.
    pub fn bandwidth(&self) -> f64 {
        self.bandwidth
    }

    /// The card's free and total bytes.
    pub fn memory(&self) -> (usize, usize) {
        let (mut free, mut total) = (0, 0);
        call!(self, cuMemGetInfo_v2(&mut free, &mut total));
        (free, total)
    }

    /// The most VRAM that all allocations may take together.
    pub fn set_budget(&self, bytes: usize) {
        self.budget_bytes.set(bytes);
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.get()
    }

    pub fn spare_bytes(&self) -> usize {
        self.budget_bytes.get().saturating_sub(self.used_bytes())
    }

    /// What an allocation really takes: the driver hands out large ones in steps of 2 MiB.
    pub fn footprint(bytes: usize) -> usize {
        bytes.next_multiple_of(if bytes > 1 << 20 { 2 << 20 } else { 512 })
    }

    pub fn fault(&self) -> Result<(), DeviceError> {
        self.fault.borrow().clone().map_or(Ok(()), Err)
    }

    pub(super) fn fail(&self, problem: String) {
        self.fault.borrow_mut().get_or_insert(DeviceError(problem));
    }

    pub(super) fn note(&self, name: &str, result: CUresult) -> bool {
        if result != CUresult::CUDA_SUCCESS {
            let mut text = null();
            // SAFETY: the driver gives a static string, or leaves the pointer null.
            let text = unsafe {
                sys::cuGetErrorString(result, &mut text);
                if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
            };
            self.fail(format!("CUDA error {} in {name}: {}", result as u32, text.to_string_lossy()));
        }
        result == CUresult::CUDA_SUCCESS
    }

    /// The driver compiles a module for this card when it first sees it, and caches that on disk.
    pub(super) fn module(&self, name: &'static str) -> sys::CUmodule {
        *self.modules.borrow_mut().entry(name).or_insert_with(|| {
            let mut module = null_mut();
            call!(self, cuModuleLoadData(&mut module, c_string(super::ptx::of(name)).as_ptr().cast()));
            module
        })
    }

    pub(super) fn function(&self, kernel: Kernel) -> sys::CUfunction {
        *self.functions.borrow_mut().entry(kernel).or_insert_with(|| {
            let (mut function, module) = (null_mut(), self.module(kernel.0));
            call!(self, cuModuleGetFunction(&mut function, module, c_string(kernel.1).as_ptr()));
            function
        })
    }

    /// Page-locks an arena for as long as the process lives, so that uploads from it are fast and need no thread.
    /// False if the system refuses, which is no fault.
    pub fn pin(&self, bytes: &Bytes) -> bool {
        std::mem::forget(bytes.clone());
        // SAFETY: the memory is never unmapped, and the GPU only reads it.
        let result = unsafe { sys::cuMemHostRegister_v2(bytes.as_ptr().cast_mut().cast(), bytes.len(), 0) };
        result == CUresult::CUDA_SUCCESS
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("our names and PTX hold no zero byte")
}

/// VRAM. Work that uses it must have ended before it is dropped.
pub(super) struct Memory {
    pub address: Address,
    pub bytes: usize,
    gpu: Rc<Gpu>,
}

impl Memory {
    /// `None` if the budget or the card has no room.
    pub fn new(gpu: &Rc<Gpu>, bytes: usize) -> Option<Self> {
        (Gpu::footprint(bytes) <= gpu.spare_bytes() && gpu.fault().is_ok()).then_some(())?;
        let mut address = 0;
        // SAFETY: `gpu` proves that the driver is loaded.
        let result = unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) };
        (result != CUresult::CUDA_ERROR_OUT_OF_MEMORY && gpu.note("cuMemAlloc", result)).then(|| {
            gpu.used_bytes.update(|used| used + Gpu::footprint(bytes));
            Self { address, bytes, gpu: gpu.clone() }
        })
    }

    pub fn require(gpu: &Rc<Gpu>, bytes: usize, purpose: &str) -> Result<Self, DeviceError> {
        let memory = Self::new(gpu, bytes);
        gpu.fault()?;
        memory
            .ok_or_else(|| DeviceError(format!("the GPU has no room for {} MiB of {purpose}", bytes.div_ceil(1 << 20))))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.gpu.used_bytes.update(|used| used - Gpu::footprint(self.bytes));
        call!(self.gpu, cuMemFree_v2(self.address));
    }
}

/// Host memory that kernels read and write directly.
pub(super) struct Pinned {
    start: *mut u8,
    pub bytes: usize,
    gpu: Rc<Gpu>,
}

impl Pinned {
    /// Zeroed, and a multiple of 16 bytes.
    pub fn new(gpu: &Rc<Gpu>, bytes: usize) -> Result<Self, DeviceError> {
        let (mut start, bytes) = (null_mut(), bytes.max(1).next_multiple_of(16));
        call!(gpu, cuMemHostAlloc(&mut start, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP));
        gpu.fault()?;
        // SAFETY: the driver has just allocated this much.
        unsafe { start.write_bytes(0, bytes) };
        Ok(Self { start: start.cast(), bytes, gpu: gpu.clone() })
    }

    pub fn address(&self) -> Address {
        self.start as Address
    }

    /// No kernel that is still running may write the part that the caller looks at.
    pub fn values<T: bytemuck::Pod>(&self) -> &[T] {
        // SAFETY: the memory is ours, initialized and aligned to a page.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.start, self.bytes) })
    }

    pub fn values_mut<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        // SAFETY: as in `values`.
        bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        call!(self.gpu, cuMemFreeHost(self.start.cast()));
    }
}

pub(super) struct Stream {
    pub handle: sys::CUstream,
    pub gpu: Rc<Gpu>,
}

impl Stream {
    pub fn new(gpu: &Rc<Gpu>) -> Self {
        let mut handle = null_mut();
        call!(gpu, cuStreamCreate(&mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32));
        Self { handle, gpu: gpu.clone() }
    }

    /// Pinned bytes are read later, and they are never freed. Others are read before this returns.
    pub fn upload(&self, to: Address, bytes: &[u8]) {
        call!(self.gpu, cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.handle));
    }

    pub fn download(&self, from: Address, bytes: &mut [u8]) {
        call!(self.gpu, cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), self.handle));
        self.synchronize();
    }

    pub fn synchronize(&self) {
        call!(self.gpu, cuStreamSynchronize(self.handle));
    }

    pub fn record(&self, event: &Event) {
        call!(self.gpu, cuEventRecord(event.handle, self.handle));
    }

    pub fn wait_for(&self, event: &Event) {
        call!(self.gpu, cuStreamWaitEvent(self.handle, event.handle, 0));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.synchronize();
        call!(self.gpu, cuStreamDestroy_v2(self.handle));
    }
}

/// A place in a stream. One that was never recorded counts as passed.
pub(super) struct Event {
    handle: sys::CUevent,
    gpu: Rc<Gpu>,
}

impl Event {
    pub fn new(gpu: &Rc<Gpu>) -> Self {
        let mut handle = null_mut();
        call!(gpu, cuEventCreate(&mut handle, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32));
        Self { handle, gpu: gpu.clone() }
    }

    pub fn synchronize(&self) {
        call!(self.gpu, cuEventSynchronize(self.handle));
    }

    pub fn has_passed(&self) -> bool {
        self.gpu.fault().is_ok() && {
            // SAFETY: the handle is alive.
            let result = unsafe { sys::cuEventQuery(self.handle) };
            result != CUresult::CUDA_ERROR_NOT_READY && self.gpu.note("cuEventQuery", result)
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        call!(self.gpu, cuEventDestroy_v2(self.handle));
    }
}

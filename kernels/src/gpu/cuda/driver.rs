//! The [`Driver`] for CUDA: a queue is a stream, and a fence is an event.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;

use cudarc::driver::sys::{
    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, CU_MEMHOSTALLOC_DEVICEMAP, CUcontext,
    CUdevice, CUevent_flags, CUfunction, CUfunction_attribute, CUgraphExec, CUmodule, CUstream, CUstream_flags,
    CUstreamCaptureMode,
};

use super::api::{NOT_READY, OUT_OF_MEMORY, SUCCESS};
use super::fences::Fences;
use super::library::{Library, attempt, call};
use super::ptx;
use crate::gpu::Api;
use crate::gpu::card::lock;
use crate::gpu::driver::{
    Address, Allocation, Command, Driver, Fault, Fence, GraphId, Kernel, KernelName, Limits, Place, QueueId, QueueKind,
};
use crate::gpu::launch::Launch;
use crate::{Bytes, DeviceError};

/// As in kv.cu and latent.cu.
const MAX_HEAD_DIM: usize = 512;
/// The 48 KiB that every card gives a block, less the largest codebook and what matvec.cu declares.
const MATVEC_BYTES: usize = 38 << 10;

pub(in crate::gpu) struct Cuda {
    library: Library,
    limits: Limits,
    capability: [usize; 2],
    device: CUdevice,
    context: CUcontext,
    modules: Mutex<HashMap<&'static str, CUmodule>>,
    fences: Mutex<Fences>,
}

// SAFETY: the pointers are the driver's handles, and the driver may be called from any thread.
unsafe impl Send for Cuda {}
// SAFETY: as above.
unsafe impl Sync for Cuda {}

impl Cuda {
    pub fn open(number: Option<usize>) -> Result<Self, DeviceError> {
        let library = Library::load()?;
        let card = library.choose(number)?;
        let mut context = null_mut();
        call!(library, cuDevicePrimaryCtxRetain(&mut context, card.handle));
        library.fault.check()?;
        let limits = Limits {
            api: Api::Cuda,
            name: card.name,
            total_bytes: 0,
            unified: None,
            max_allocation_bytes: usize::MAX,
            can_pin: true,
            bytes_per_second: Some(card.bytes_per_second),
            multiprocessors: card.multiprocessors,
            shared_bytes: card.shared_bytes,
            matvec_bytes: MATVEC_BYTES,
            tensor_cores: card.tensor_cores,
            max_head_dim: MAX_HEAD_DIM,
            // NVIDIA states the figure up to CUDA 12.3, and only that it is less from 12.4 (driver 550) on.
            graph_node_bytes: if library.version < 12040 { 64 << 10 } else { 8 << 10 },
        };
        let mut cuda = Self {
            library,
            limits,
            capability: card.capability,
            device: card.handle,
            context,
            modules: Mutex::default(),
            fences: Mutex::default(),
        };
        let mut total_bytes = 0;
        let library = cuda.enter();
        call!(library, cuMemGetInfo_v2(&mut 0, &mut total_bytes));
        library.fault.check()?;
        cuda.limits.total_bytes = total_bytes;
        Ok(cuda)
    }

    /// Makes this card the one that the thread's calls go to.
    fn enter(&self) -> &Library {
        // SAFETY: the context is alive. This is called after a fault too, for the sake of `unpin`.
        let code = unsafe { (self.library.api.cuCtxSetCurrent)(self.context) };
        self.library.note("cuCtxSetCurrent", code);
        &self.library
    }

    fn launch(&self, queue: QueueId, launch: &Launch) {
        let [x, y, z] = launch.shape.blocks.map(|count| count as u32);
        let threads = launch.shape.threads as u32;
        let shared = launch.shape.shared_bytes as u32;
        let words = launch.arguments.words();
        let mut bytes = size_of_val(words);
        let mut extra = [
            without_provenance_mut(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize),
            words.as_ptr().cast_mut().cast(),
            without_provenance_mut(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize),
            (&raw mut bytes).cast(),
            null_mut(),
        ];
        let function = launch.kernel.handle as CUfunction;
        let extra = extra.as_mut_ptr();
        call!(self.library, cuLaunchKernel(function, x, y, z, threads, 1, 1, shared, stream(queue), null_mut(), extra));
    }
}

impl Driver for Cuda {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn fault(&self) -> &Fault {
        &self.library.fault
    }

    fn free_bytes(&self) -> usize {
        let library = self.enter();
        let mut free = 0;
        call!(library, cuMemGetInfo_v2(&mut free, &mut 0));
        free
    }

    fn allocate(&self, bytes: usize, place: Place) -> Option<Allocation> {
        let library = self.enter();
        let mut address = 0;
        let mut host = null_mut();
        let (function, code) = match place {
            Place::Vram => ("cuMemAlloc", attempt!(library, cuMemAlloc_v2(&mut address, bytes))?),
            Place::Pinned => {
                let code = attempt!(library, cuMemHostAlloc(&mut host, bytes, CU_MEMHOSTALLOC_DEVICEMAP))?;
                // With unified addressing, kernels see it where the host does.
                address = host as Address;
                ("cuMemHostAlloc", code)
            }
        };
        if code != OUT_OF_MEMORY {
            library.note(function, code);
        }
        (code == SUCCESS).then_some(Allocation { address, host: host.cast() })
    }

    unsafe fn free(&self, allocation: &Allocation) {
        let library = self.enter();
        if allocation.host.is_null() {
            call!(library, cuMemFree_v2(allocation.address));
        } else {
            call!(library, cuMemFreeHost(allocation.host.cast()));
        }
    }

    fn pin(&self, host: &Bytes) -> bool {
        let library = self.enter();
        attempt!(library, cuMemHostRegister_v2(host.as_ptr().cast_mut().cast(), host.len(), 0)) == Some(SUCCESS)
    }

    fn unpin(&self, host: &Bytes) {
        // SAFETY: the driver only looks the address up.
        unsafe { (self.enter().api.cuMemHostUnregister)(host.as_ptr().cast_mut().cast()) };
    }

    /// The driver compiles a module for this card when it first sees it, and caches that on disk.
    fn load_kernel(&self, (module_name, name): KernelName) -> Kernel {
        let library = self.enter();
        let module = *lock(&self.modules).entry(module_name).or_insert_with(|| {
            let mut module = null_mut();
            let ptx = c_string(ptx::of(module_name, self.capability));
            call!(library, cuModuleLoadData(&mut module, ptx.as_ptr().cast()));
            module
        });
        let mut function = null_mut();
        let name = c_string(name);
        call!(library, cuModuleGetFunction(&mut function, module, name.as_ptr()));
        let mut shared_bytes = 0;
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
        call!(library, cuFuncGetAttribute(&mut shared_bytes, attribute, function));
        Kernel { handle: function as usize, shared_bytes: shared_bytes as usize }
    }

    fn record_graph(&self, queue: QueueId, launches: &[Launch]) -> Option<GraphId> {
        let library = self.enter();
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        if attempt!(library, cuStreamBeginCapture_v2(stream(queue), mode))? != SUCCESS {
            return None;
        }
        for launch in launches {
            self.launch(queue, launch);
        }
        let mut recorded = null_mut();
        if attempt!(library, cuStreamEndCapture(stream(queue), &mut recorded))? != SUCCESS {
            return None;
        }
        let mut graph = null_mut();
        let code = attempt!(library, cuGraphInstantiateWithFlags(&mut graph, recorded, 0))?;
        call!(library, cuGraphDestroy(recorded));
        (code == SUCCESS).then_some(GraphId(graph as usize))
    }

    fn destroy_graph(&self, graph: GraphId) {
        let library = self.enter();
        call!(library, cuGraphExecDestroy(graph.0 as CUgraphExec));
    }

    fn open_queue(&self, kind: QueueKind) -> QueueId {
        let library = self.enter();
        let mut stream = null_mut();
        call!(library, cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32));
        let queue = QueueId(stream as usize);
        lock(&self.fences).add_queue(queue, kind);
        queue
    }

    fn close_queue(&self, queue: QueueId) {
        let library = self.enter();
        lock(&self.fences).remove_queue(library, queue);
        call!(library, cuStreamDestroy_v2(stream(queue)));
    }

    unsafe fn submit(&self, queue: QueueId, commands: &[Command]) -> Fence {
        let library = self.enter();
        for command in commands {
            match *command {
                Command::Launch(launch) => self.launch(queue, launch),
                Command::Graph(graph) => call!(library, cuGraphLaunch(graph.0 as CUgraphExec, stream(queue))),
                Command::Upload { to, from } => {
                    call!(library, cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream(queue)));
                }
                Command::Download { to, from } => {
                    call!(library, cuMemcpyDtoHAsync_v2(to.cast(), from, to.len(), stream(queue)));
                }
                Command::Wait(fence) => {
                    // The lock keeps the event from being used for a later fence meanwhile.
                    let fences = lock(&self.fences);
                    if let Some(event) = fences.event(fence) {
                        call!(library, cuStreamWaitEvent(stream(queue), event, 0));
                    }
                }
            }
        }
        lock(&self.fences).record(library, queue)
    }

    fn wait(&self, fence: Fence) {
        let Some(event) = lock(&self.fences).event(fence) else { return };
        let library = self.enter();
        call!(library, cuEventSynchronize(event));
        lock(&self.fences).retire(fence);
    }

    fn has_passed(&self, fence: Fence) -> bool {
        let Some(event) = lock(&self.fences).event(fence) else { return true };
        let library = self.enter();
        match attempt!(library, cuEventQuery(event)) {
            Some(NOT_READY) => return false,
            Some(code) => library.note("cuEventQuery", code),
            None => {}
        }
        true
    }

    fn time(&self, queue: QueueId, launches: &[Launch]) -> Vec<f64> {
        let library = self.enter();
        let mut marks = vec![null_mut(); launches.len() + 1];
        for mark in &mut marks {
            call!(library, cuEventCreate(mark, CUevent_flags::CU_EVENT_DEFAULT as u32));
        }
        call!(library, cuEventRecord(marks[0], stream(queue)));
        for (launch, &end) in launches.iter().zip(&marks[1..]) {
            self.launch(queue, launch);
            call!(library, cuEventRecord(end, stream(queue)));
        }
        call!(library, cuEventSynchronize(marks[launches.len()]));
        let mut seconds = Vec::new();
        for pair in marks.windows(2) {
            let mut milliseconds = 0.0;
            call!(library, cuEventElapsedTime(&mut milliseconds, pair[0], pair[1]));
            seconds.push(f64::from(milliseconds) / 1e3);
        }
        for mark in marks {
            call!(library, cuEventDestroy_v2(mark));
        }
        seconds
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and all that used it held this driver. It goes after a fault too.
        unsafe { (self.library.api.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

fn stream(queue: QueueId) -> CUstream {
    queue.0 as CUstream
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("our names and PTX hold no zero byte")
}

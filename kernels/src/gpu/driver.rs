//! What a GPU API has to offer: memory, kernels, queues and fences. All else in this module is shared between APIs.

use std::sync::OnceLock;

use super::launch::Launch;
use crate::{Bytes, DeviceError};

/// An address as kernels see it. 0 is null.
pub type Address = u64;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Api {
    #[default]
    Cuda,
    Vulkan,
}

impl std::fmt::Display for Api {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Cuda => "CUDA",
            Self::Vulkan => "Vulkan",
        })
    }
}

/// One open card. Any thread may call it, but each queue is used by one thread.
///
/// After a [`Fault`] calls do nothing, so callers check once, before they trust a result.
pub trait Driver: Send + Sync {
    fn limits(&self) -> &Limits;
    fn fault(&self) -> &Fault;
    /// The VRAM that no program uses.
    fn free_bytes(&self) -> usize;

    /// `None` if there is no room, which is no fault.
    fn allocate(&self, bytes: usize, place: Place) -> Option<Allocation>;
    /// # Safety
    /// Nothing may use the memory any more.
    unsafe fn free(&self, allocation: &Allocation);
    /// Lets the card read these bytes by itself. False if the system refuses, which is no fault.
    fn pin(&self, host: &Bytes) -> bool;
    /// Is tried after a fault too, because the bytes are unmapped next.
    fn unpin(&self, host: &Bytes);

    fn load_kernel(&self, name: KernelName) -> Kernel;
    /// Records launches, so that they can be sent as one command. `None` if the driver refuses, which is no fault.
    fn record_graph(&self, queue: QueueId, launches: &[Launch]) -> Option<GraphId>;
    fn destroy_graph(&self, graph: GraphId);

    fn open_queue(&self, kind: QueueKind) -> QueueId;
    /// The queue is idle.
    fn close_queue(&self, queue: QueueId);
    /// Starts the commands, which run in order.
    ///
    /// # Safety
    /// The host memory that they name must be left alone until the fence has passed, whether it is pinned or not.
    unsafe fn submit(&self, queue: QueueId, commands: &[Command]) -> Fence;
    fn wait(&self, fence: Fence);
    /// True after a fault too.
    fn has_passed(&self, fence: Fence) -> bool;
    /// Runs the launches to their end, and gives the seconds of each.
    fn time(&self, queue: QueueId, launches: &[Launch]) -> Vec<f64>;
}

#[derive(Debug, Clone, Default)]
pub struct Limits {
    pub api: Api,
    /// With the card's number, if there are several.
    pub name: String,
    pub total_bytes: usize,
    /// If its memory is the host's: how much of that the system does not count as RAM.
    pub unified: Option<usize>,
    pub max_allocation_bytes: usize,
    /// Whether memory that the host already has can be pinned.
    pub can_pin: bool,
    /// The memory's nominal rate, if the driver tells.
    pub bytes_per_second: Option<f64>,
    pub multiprocessors: usize,
    /// The shared memory of a multiprocessor.
    pub shared_bytes: usize,
    /// What a block of `matvec` has of that for its input.
    pub matvec_bytes: usize,
    /// Under Vulkan, cooperative matrices.
    pub tensor_cores: bool,
    pub max_head_dim: usize,
    /// The VRAM that the driver takes for each kernel in a graph.
    pub graph_node_bytes: usize,
}

/// The first failure.
#[derive(Default)]
pub struct Fault(OnceLock<DeviceError>);

impl Fault {
    pub fn set(&self, problem: String) {
        self.0.get_or_init(|| DeviceError(problem));
    }

    pub fn check(&self) -> Result<(), DeviceError> {
        match self.0.get() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Vram,
    /// Host memory that kernels read and write directly.
    Pinned,
}

pub struct Allocation {
    pub address: Address,
    /// Where the host sees it: null for VRAM.
    pub host: *mut u8,
}

/// A module's name, and a kernel's.
pub type KernelName = (&'static str, &'static str);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub handle: usize,
    /// What it declares, beside what a launch asks for.
    pub shared_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct GraphId(pub usize);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct QueueId(pub usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueueKind {
    /// Waiting for it spins, which is the quickest.
    Compute,
    /// Waiting for it leaves the core to others.
    Transfer,
}

/// The end of a submission. The default has passed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Fence(pub u64);

pub enum Command<'a> {
    Launch(&'a Launch),
    Graph(GraphId),
    Upload {
        to: Address,
        from: &'a [u8],
    },
    Download {
        to: *mut [u8],
        from: Address,
    },
    /// For a fence of another queue.
    Wait(Fence),
}

impl<'a> Command<'a> {
    pub fn as_launch(&self) -> Option<&'a Launch> {
        if let Self::Launch(launch) = self { Some(launch) } else { None }
    }
}

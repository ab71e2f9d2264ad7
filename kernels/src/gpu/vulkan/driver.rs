//! The [`Driver`] for Vulkan: a graph is a recorded command buffer, and all queues of a kind share one of the card's.

use std::sync::{Arc, Mutex};

use ash::vk::{self, Handle};

use super::context::{Context, call};
use super::dispatch::{self, ARGUMENT_BYTES, ArgumentMemory};
use super::memory::Memory;
use super::pipelines::Pipelines;
use super::timeline::Timeline;
use super::{Kind, Library};
use crate::gpu::Api;
use crate::gpu::card::lock;
use crate::gpu::driver::{
    Address, Allocation, Command, Driver, Fault, Fence, GraphId, Kernel, KernelName, Limits, Place, QueueId, QueueKind,
};
use crate::gpu::launch::Launch;
use crate::{Bytes, DeviceError};

/// As in flash.glsl: two elements for each of 256 threads.
const MAX_HEAD_DIM: usize = 512;
/// What matvec.comp takes beside its input: the largest codebook, and less than 2 KiB more.
const MATVEC_OWN_BYTES: usize = 10 << 10;
/// The system resets a card whose submission takes seconds. So many blocks keep a multiprocessor busy for well under one.
const SUBMISSION_BLOCKS: usize = 1024;
const BOUNCE_BYTES: usize = 8 << 20;

const COMPUTE: QueueId = QueueId(0);
const TRANSFER: QueueId = QueueId(1);

pub(in crate::gpu) struct Vulkan {
    limits: Limits,
    timelines: Vec<Timeline>,
    pipelines: Pipelines,
    arguments: ArgumentMemory,
    /// Memory that is not pinned is copied through this.
    bounce: Mutex<Allocation>,
    memory: Memory,
    context: Arc<Context>,
}

// SAFETY: the only pointer is that of the bounce buffer, which is locked.
unsafe impl Send for Vulkan {}
// SAFETY: as above.
unsafe impl Sync for Vulkan {}

impl Vulkan {
    pub fn open(number: Option<usize>) -> Result<Self, DeviceError> {
        let library = Library::load()?;
        let card = library.choose(number)?;
        let context = Arc::new(Context::new(library, card)?);
        let driver = Self::new(&context);
        context.fault.check()?;
        driver.ok_or_else(|| DeviceError(format!("{} has no free memory", context.card.name)))
    }

    fn new(context: &Arc<Context>) -> Option<Self> {
        let card = &context.card;
        let memory = Memory::new(context);
        let pipelines = Pipelines::new(context)?;
        let address = memory.allocate(ARGUMENT_BYTES, Place::Vram)?.address;
        let limits = Limits {
            api: Api::Vulkan,
            name: card.name.clone(),
            total_bytes: memory.total_bytes(),
            unified: card.shares_ram().then(|| card.set_aside_bytes().unwrap_or(0)),
            max_allocation_bytes: card.max_allocation_bytes,
            can_pin: card.import_alignment.is_some(),
            bytes_per_second: None,
            multiprocessors: card.multiprocessors,
            shared_bytes: card.shared_bytes,
            matvec_bytes: crate::gpu::matvec::whole_steps(card.shared_bytes.min(48 << 10) - MATVEC_OWN_BYTES),
            tensor_cores: card.matrix_shape.is_some(),
            max_head_dim: MAX_HEAD_DIM,
            // Its commands, and its arguments among them.
            graph_node_bytes: 2 << 10,
        };
        Some(Self {
            limits,
            timelines: context.queues.iter().map(|&place| Timeline::new(context, place)).collect::<Option<_>>()?,
            arguments: ArgumentMemory { address, spot: memory.spot(address), layout: pipelines.layout },
            pipelines,
            bounce: Mutex::new(memory.allocate(BOUNCE_BYTES, Place::Pinned)?),
            memory,
            context: context.clone(),
        })
    }

    fn timeline(&self, queue: QueueId) -> &Timeline {
        self.timelines.get(queue.0).unwrap_or(&self.timelines[0])
    }

    fn launch<'a>(&self, launches: impl IntoIterator<Item = &'a Launch>) -> Option<()> {
        let budget = SUBMISSION_BLOCKS * self.limits.multiprocessors;
        for dispatches in dispatch::cut(launches, &self.pipelines, budget)? {
            self.timeline(COMPUTE).run(|recorder| self.arguments.record(recorder, &dispatches))?;
        }
        Some(())
    }

    /// Each is where to, where from and how many bytes. None depends on another.
    fn copy(&self, timeline: &Timeline, copies: &[(Address, Address, usize)]) -> Option<()> {
        timeline.run(|recorder| {
            for &(to, from, bytes) in copies.iter().filter(|(_, _, bytes)| *bytes > 0) {
                let [to, from] = [to, from].map(|address| self.memory.spot(address));
                let copy = vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size: bytes as u64 };
                // SAFETY: the buffers outlive the work, as the caller of `submit` promises.
                unsafe { recorder.device.cmd_copy_buffer(recorder.buffer, from.buffer, to.buffer, &[copy]) };
            }
        })
    }

    fn upload(&self, timeline: &Timeline, uploads: &[Command]) -> Option<()> {
        let mut pinned = Vec::new();
        for command in uploads {
            let &Command::Upload { to, from } = command else { continue };
            match self.memory.address_of(from) {
                Some(address) => pinned.push((to, address, from.len())),
                None => self.upload_unpinned(timeline, to, from)?,
            }
        }
        if pinned.is_empty() { Some(()) } else { self.copy(timeline, &pinned) }
    }

    fn upload_unpinned(&self, timeline: &Timeline, to: Address, from: &[u8]) -> Option<()> {
        let bounce = lock(&self.bounce);
        for (piece, to) in from.chunks(BOUNCE_BYTES).zip((to..).step_by(BOUNCE_BYTES)) {
            // SAFETY: the buffer is this large, locked and idle.
            unsafe { bounce.host.copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
            self.copy(timeline, &[(to, bounce.address, piece.len())])?;
            timeline.wait(timeline.latest());
        }
        Some(())
    }

    fn download(&self, timeline: &Timeline, to: &mut [u8], from: Address) -> Option<()> {
        let bounce = lock(&self.bounce);
        for (piece, from) in to.chunks_mut(BOUNCE_BYTES).zip((from..).step_by(BOUNCE_BYTES)) {
            self.copy(timeline, &[(bounce.address, from, piece.len())])?;
            timeline.wait(timeline.latest());
            // SAFETY: as in `upload_unpinned`.
            unsafe { bounce.host.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) };
        }
        Some(())
    }

    fn time_into(&self, queries: vk::QueryPool, launches: &[Launch]) -> Option<Vec<f64>> {
        let timeline = self.timeline(COMPUTE);
        for (launch, query) in launches.iter().zip((0..).step_by(2)) {
            let dispatches = dispatch::cut([launch], &self.pipelines, usize::MAX)?.pop()?;
            let stage = vk::PipelineStageFlags2::ALL_COMMANDS;
            // SAFETY: the command buffer is being recorded, and the pool has these queries.
            timeline.run(|recorder| unsafe {
                recorder.device.cmd_reset_query_pool(recorder.buffer, queries, query, 2);
                recorder.device.cmd_write_timestamp2(recorder.buffer, stage, queries, query);
                self.arguments.record(recorder, &dispatches);
                recorder.device.cmd_write_timestamp2(recorder.buffer, stage, queries, query + 1);
            })?;
        }
        timeline.wait(timeline.latest());
        let mut ticks = vec![0u64; 2 * launches.len()];
        call!(self.context, get_query_pool_results(queries, 0, &mut ticks, vk::QueryResultFlags::TYPE_64))?;
        let seconds = |pair: &[u64]| pair[1].saturating_sub(pair[0]) as f64 * self.context.card.tick_seconds;
        Some(ticks.chunks(2).map(seconds).collect())
    }
}

/// A fence is a value of its queue's timeline, with the queue as its last bit.
fn split(fence: Fence) -> (QueueId, u64) {
    (QueueId(fence.0 as usize % 2), fence.0 / 2)
}

impl Driver for Vulkan {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn fault(&self) -> &Fault {
        &self.context.fault
    }

    fn free_bytes(&self) -> usize {
        self.memory.free_bytes()
    }

    fn allocate(&self, bytes: usize, place: Place) -> Option<Allocation> {
        self.memory.allocate(bytes, place)
    }

    unsafe fn free(&self, allocation: &Allocation) {
        // After a fault nobody waits for the work, so the memory stays until the card is closed.
        if self.fault().check().is_ok() {
            // SAFETY: as the caller promises.
            unsafe { self.memory.free(allocation.address) };
        }
    }

    fn pin(&self, host: &Bytes) -> bool {
        self.memory.import(host)
    }

    fn unpin(&self, host: &Bytes) {
        self.timeline(TRANSFER).drain();
        if let Some(address) = self.memory.address_of(&**host) {
            // SAFETY: only uploads read it, and they have ended.
            unsafe { self.memory.free(address) };
        }
    }

    fn load_kernel(&self, name: KernelName) -> Kernel {
        self.pipelines.add(name)
    }

    fn record_graph(&self, _: QueueId, launches: &[Launch]) -> Option<GraphId> {
        let dispatches = dispatch::cut(launches, &self.pipelines, usize::MAX)?.pop()?;
        let buffer = self.timeline(COMPUTE).record(|recorder| self.arguments.record(recorder, &dispatches))?;
        Some(GraphId(buffer.as_raw() as usize))
    }

    fn destroy_graph(&self, graph: GraphId) {
        self.timeline(COMPUTE).forget(vk::CommandBuffer::from_raw(graph.0 as u64));
    }

    fn open_queue(&self, kind: QueueKind) -> QueueId {
        if kind == QueueKind::Compute { COMPUTE } else { TRANSFER }
    }

    fn close_queue(&self, _: QueueId) {}

    unsafe fn submit(&self, queue: QueueId, commands: &[Command]) -> Fence {
        let timeline = self.timeline(queue);
        let go_together = |a: &Command, b: &Command| {
            matches!(
                (a, b),
                (Command::Launch(_), Command::Launch(_)) | (Command::Upload { .. }, Command::Upload { .. })
            )
        };
        for run in commands.chunk_by(go_together) {
            match run[0] {
                Command::Launch(_) => _ = self.launch(run.iter().filter_map(Command::as_launch)),
                Command::Graph(graph) => timeline.replay(vk::CommandBuffer::from_raw(graph.0 as u64)),
                Command::Upload { .. } => _ = self.upload(timeline, run),
                // SAFETY: the caller leaves the bytes alone.
                Command::Download { to, from } => _ = self.download(timeline, unsafe { &mut *to }, from),
                Command::Wait(fence) => {
                    let (other, value) = split(fence);
                    timeline.follow(self.timeline(other), value);
                }
            }
        }
        Fence(2 * timeline.latest() + queue.0 as u64)
    }

    fn wait(&self, fence: Fence) {
        let (queue, value) = split(fence);
        // Software needs the core. And some drivers notice a lost device only in a real wait, so that follows anyway.
        while queue == COMPUTE && self.context.card.kind != Kind::Software && !self.has_passed(fence) {
            std::hint::spin_loop();
        }
        self.timeline(queue).wait(value);
    }

    fn has_passed(&self, fence: Fence) -> bool {
        let (queue, value) = split(fence);
        self.timeline(queue).passed() >= value
    }

    fn time(&self, _: QueueId, launches: &[Launch]) -> Vec<f64> {
        if launches.is_empty() {
            return Vec::new();
        }
        let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP);
        let Some(queries) = call!(self.context, create_query_pool(&info.query_count(2 * launches.len() as u32), None))
        else {
            return Vec::new();
        };
        let seconds = self.time_into(queries, launches);
        self.timeline(COMPUTE).drain();
        // SAFETY: the queue is idle.
        unsafe { self.context.device.destroy_query_pool(queries, None) };
        seconds.unwrap_or_default()
    }
}

impl Drop for Vulkan {
    fn drop(&mut self) {
        for timeline in &self.timelines {
            timeline.drain();
        }
    }
}

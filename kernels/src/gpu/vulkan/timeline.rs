//! One of the card's queues. Its submissions count up a semaphore, whose values are their fences.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use ash::vk;

use super::context::{Context, QueuePlace, call};
use crate::gpu::card::lock;

pub(super) struct Timeline {
    semaphore: vk::Semaphore,
    state: Mutex<State>,
    context: Arc<Context>,
}

struct State {
    queue: vk::Queue,
    pool: vk::CommandPool,
    latest: u64,
    /// Those that were recorded for one submission, with its fence. The oldest first.
    used: VecDeque<(u64, vk::CommandBuffer)>,
}

/// Records commands, each with a barrier after it: hazards through addresses are ones that no tool would find.
pub(super) struct Recorder<'a> {
    pub device: &'a ash::Device,
    pub buffer: vk::CommandBuffer,
}

impl Recorder<'_> {
    pub fn barrier(&self) {
        self.barrier_before(vk::PipelineStageFlags2::empty());
    }

    fn barrier_before(&self, host: vk::PipelineStageFlags2) {
        let barrier = vk::MemoryBarrier2::default()
            .src_stage_mask(vk::PipelineStageFlags2::ALL_COMMANDS)
            .src_access_mask(vk::AccessFlags2::MEMORY_WRITE)
            .dst_stage_mask(vk::PipelineStageFlags2::ALL_COMMANDS | host)
            .dst_access_mask(vk::AccessFlags2::MEMORY_READ | vk::AccessFlags2::MEMORY_WRITE);
        // SAFETY: the buffer is being recorded.
        unsafe {
            self.device.cmd_pipeline_barrier2(self.buffer, &vk::DependencyInfo::default().memory_barriers(&[barrier]))
        };
    }
}

impl Timeline {
    pub fn new(context: &Arc<Context>, place: QueuePlace) -> Option<Self> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let semaphore =
            call!(context, create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None))?;
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(place.family);
        let pool = call!(context, create_command_pool(&info, None))?;
        // SAFETY: the device was made with this queue.
        let queue = unsafe { context.device.get_device_queue(place.family, place.index) };
        let state = State { queue, pool, latest: 0, used: VecDeque::new() };
        Some(Self { semaphore, state: Mutex::new(state), context: context.clone() })
    }

    /// Submits the commands. The last one's barrier is added here.
    pub fn run(&self, commands: impl FnOnce(&Recorder)) -> Option<()> {
        let state = &mut *lock(&self.state);
        let passed = self.passed();
        let buffer = match state.used.pop_front_if(|(fence, _)| *fence <= passed) {
            Some((_, buffer)) => buffer,
            None => self.allocate(state)?,
        };
        self.record_into(buffer, vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT, commands)?;
        state.used.push_back((state.latest + 1, buffer));
        self.submit(state, &[buffer], &[])
    }

    /// As `run`, for [`Timeline::replay`].
    pub fn record(&self, commands: impl FnOnce(&Recorder)) -> Option<vk::CommandBuffer> {
        let state = lock(&self.state);
        let buffer = self.allocate(&state)?;
        self.record_into(buffer, vk::CommandBufferUsageFlags::SIMULTANEOUS_USE, commands)?;
        Some(buffer)
    }

    pub fn replay(&self, buffer: vk::CommandBuffer) {
        self.submit(&mut lock(&self.state), &[buffer], &[]);
    }

    /// It is not running.
    pub fn forget(&self, buffer: vk::CommandBuffer) {
        let state = lock(&self.state);
        // After a fault the buffer may still run, and goes with the pool.
        if self.context.fault.check().is_ok() {
            // SAFETY: the pool is locked.
            unsafe { self.context.device.free_command_buffers(state.pool, &[buffer]) };
        }
    }

    /// Later submissions wait for a fence of the other timeline.
    pub fn follow(&self, other: &Self, fence: u64) {
        if self.semaphore != other.semaphore && fence > 0 {
            self.submit(&mut lock(&self.state), &[], &[other.at(fence)]);
        }
    }

    pub fn latest(&self) -> u64 {
        lock(&self.state).latest
    }

    /// The latest fence that has passed. After a fault, all have.
    pub fn passed(&self) -> u64 {
        call!(self.context, get_semaphore_counter_value(self.semaphore)).unwrap_or(u64::MAX)
    }

    pub fn wait(&self, fence: u64) {
        let semaphores = [self.semaphore];
        let values = [fence];
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        call!(self.context, wait_semaphores(&info, u64::MAX));
    }

    /// Unlike `wait`, this waits after a fault too.
    pub fn drain(&self) {
        let state = lock(&self.state);
        // SAFETY: the queue is locked.
        let _idle_if_lost = unsafe { self.context.device.queue_wait_idle(state.queue) };
    }

    fn at(&self, fence: u64) -> vk::SemaphoreSubmitInfo<'static> {
        let info = vk::SemaphoreSubmitInfo::default().semaphore(self.semaphore).value(fence);
        info.stage_mask(vk::PipelineStageFlags2::ALL_COMMANDS)
    }

    fn allocate(&self, state: &State) -> Option<vk::CommandBuffer> {
        let info = vk::CommandBufferAllocateInfo::default().command_pool(state.pool).command_buffer_count(1);
        call!(self.context, allocate_command_buffers(&info))?.pop()
    }

    fn record_into(
        &self,
        buffer: vk::CommandBuffer,
        usage: vk::CommandBufferUsageFlags,
        commands: impl FnOnce(&Recorder),
    ) -> Option<()> {
        call!(self.context, begin_command_buffer(buffer, &vk::CommandBufferBeginInfo::default().flags(usage)))?;
        let recorder = Recorder { device: &self.context.device, buffer };
        commands(&recorder);
        recorder.barrier_before(vk::PipelineStageFlags2::HOST);
        call!(self.context, end_command_buffer(buffer))
    }

    fn submit(
        &self,
        state: &mut State,
        buffers: &[vk::CommandBuffer],
        after: &[vk::SemaphoreSubmitInfo],
    ) -> Option<()> {
        let buffers =
            Vec::from_iter(buffers.iter().map(|&buffer| vk::CommandBufferSubmitInfo::default().command_buffer(buffer)));
        let signal = [self.at(state.latest + 1)];
        let info = vk::SubmitInfo2::default()
            .wait_semaphore_infos(after)
            .command_buffer_infos(&buffers)
            .signal_semaphore_infos(&signal);
        call!(self.context, queue_submit2(state.queue, &[info], vk::Fence::null()))?;
        state.latest += 1;
        Some(())
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: the driver has waited for its queues.
        unsafe {
            self.context.device.destroy_command_pool(lock(&self.state).pool, None);
            self.context.device.destroy_semaphore(self.semaphore, None);
        }
    }
}

//! Fences as CUDA events. An event is used again once the host has seen it pass.

use std::collections::{HashMap, VecDeque};
use std::ptr::null_mut;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream};

use super::library::{Library, call};
use crate::gpu::driver::{Fence, QueueId, QueueKind};

#[derive(Default)]
pub(super) struct Fences {
    latest: u64,
    queues: HashMap<QueueId, Events>,
}

struct Events {
    flags: u32,
    /// The oldest first.
    pending: VecDeque<(Fence, CUevent)>,
    spare: Vec<CUevent>,
}

impl Fences {
    pub fn add_queue(&mut self, queue: QueueId, kind: QueueKind) {
        let mut flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        if kind == QueueKind::Transfer {
            flags |= CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
        }
        self.queues.insert(queue, Events { flags, pending: VecDeque::new(), spare: Vec::new() });
    }

    pub fn remove_queue(&mut self, library: &Library, queue: QueueId) {
        let Some(events) = self.queues.remove(&queue) else { return };
        for event in events.pending.into_iter().map(|(_, event)| event).chain(events.spare) {
            call!(library, cuEventDestroy_v2(event));
        }
    }

    /// Marks the end of all that the queue has been given.
    pub fn record(&mut self, library: &Library, queue: QueueId) -> Fence {
        let Some(events) = self.queues.get_mut(&queue) else { return Fence::default() };
        let mut event = events.spare.pop().unwrap_or(null_mut());
        if event.is_null() {
            call!(library, cuEventCreate(&mut event, events.flags));
        }
        call!(library, cuEventRecord(event, queue.0 as CUstream));
        self.latest += 1;
        events.pending.push_back((Fence(self.latest), event));
        Fence(self.latest)
    }

    /// `None` if the fence is known to have passed.
    pub fn event(&self, fence: Fence) -> Option<CUevent> {
        let mut pending = self.queues.values().flat_map(|events| &events.pending);
        pending.find(|(other, _)| *other == fence).map(|&(_, event)| event)
    }

    /// The fence has passed, and so have the earlier ones of its queue.
    pub fn retire(&mut self, fence: Fence) {
        for events in self.queues.values_mut() {
            if let Some(last) = events.pending.iter().position(|(other, _)| *other == fence) {
                events.spare.extend(events.pending.drain(..=last).map(|(_, event)| event));
            }
        }
    }
}

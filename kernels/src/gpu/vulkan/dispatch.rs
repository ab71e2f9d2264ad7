//! Launches as dispatches. Their arguments are too large for push constants, so they travel in the command buffer, which
//! first writes them to VRAM.

use std::ops::Range;

use ash::vk;

use super::memory::Spot;
use super::pipelines::{Pipelines, PushConstants};
use super::timeline::Recorder;
use crate::gpu::driver::Address;
use crate::gpu::launch::{Launch, word};

/// The most that one command can write, and so many dispatches have room there.
pub(super) const ARGUMENT_BYTES: usize = 64 << 10;
const BATCH: usize = 32;
/// Every driver takes this many.
const MAX_BLOCKS: usize = 65_535;
/// Over a long context, a block of attention takes as long as this many of any other kernel.
const ATTENTION_COST: usize = 64;

/// Some of a launch's blocks.
pub(super) struct Dispatch<'a> {
    launch: &'a Launch,
    pipeline: vk::Pipeline,
    blocks: Range<usize>,
}

/// In submissions of up to `budget` blocks each. `None` after a fault.
pub(super) fn cut<'a>(
    launches: impl IntoIterator<Item = &'a Launch>,
    pipelines: &Pipelines,
    budget: usize,
) -> Option<Vec<Vec<Dispatch<'a>>>> {
    let mut submissions = Vec::new();
    let mut open = Vec::new();
    let mut left = budget;
    for launch in launches {
        let pipeline = pipelines.of(launch)?;
        let cost = if pipelines.name(launch.kernel).1 == "attend" { ATTENTION_COST } else { 1 };
        let total: usize = launch.shape.blocks.iter().product();
        let step = (budget / cost).min(MAX_BLOCKS);
        for first in (0..total).step_by(step) {
            let blocks = first..total.min(first + step);
            if cost * blocks.len() > left {
                submissions.push(std::mem::take(&mut open));
                left = budget;
            }
            left -= cost * blocks.len();
            open.push(Dispatch { launch, pipeline, blocks });
        }
    }
    submissions.push(open);
    Some(submissions)
}

/// Where the running dispatches have their arguments.
pub(super) struct ArgumentMemory {
    pub address: Address,
    pub spot: Spot,
    pub layout: vk::PipelineLayout,
}

impl ArgumentMemory {
    /// The last dispatch gets no barrier.
    pub fn record(&self, recorder: &Recorder, dispatches: &[Dispatch]) {
        let &Recorder { device, buffer } = recorder;
        for (number, batch) in dispatches.chunks(BATCH).enumerate() {
            let mut words: Vec<u32> = Vec::new();
            let mut addresses = Vec::new();
            for dispatch in batch {
                addresses.push(self.address + 4 * words.len() as Address);
                words.extend(dispatch.launch.arguments.words());
                words.resize(words.len().next_multiple_of(16), 0);
            }
            assert!(4 * words.len() <= ARGUMENT_BYTES);
            if number > 0 {
                recorder.barrier();
            }
            // SAFETY: the command buffer is being recorded, and copies the words.
            unsafe {
                device.cmd_update_buffer(buffer, self.spot.buffer, self.spot.offset, bytemuck::cast_slice(&words))
            };
            for (Dispatch { launch, pipeline, blocks }, arguments) in batch.iter().zip(addresses) {
                let constants =
                    PushConstants { arguments, blocks: launch.shape.blocks.map(word), first_block: word(blocks.start) };
                recorder.barrier();
                // SAFETY: as above. The launch's addresses are those of memory that outlives its work.
                unsafe {
                    device.cmd_bind_pipeline(buffer, vk::PipelineBindPoint::COMPUTE, *pipeline);
                    let stage = vk::ShaderStageFlags::COMPUTE;
                    device.cmd_push_constants(buffer, self.layout, stage, 0, bytemuck::bytes_of(&constants));
                    device.cmd_dispatch(buffer, word(blocks.len()), 1, 1);
                }
            }
        }
    }
}

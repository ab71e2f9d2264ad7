//! In a long pass the experts that are not cached go through two buffers of half a layer each: one half is uploaded
//! while the other is computed.

use std::ops::Range;

use super::driver::{Address, Fence};
use super::memory::{Vram, footprint};
use super::queue::Queue;
use super::slots::{ExpertSlots, Missing, place, slot_bytes};
use super::uploader::{ExpertCopy, Ticket};
use crate::ExpertId;

const HALVES: usize = 2;

/// The VRAM for each of the two buffers, given the bytes of gate, up and down in each layer of `count` experts.
pub fn stream_buffer_bytes(layers: impl IntoIterator<Item = [usize; 3]>, count: usize) -> usize {
    let half_bytes = |matrices: [usize; 3]| slot_bytes([matrices.map(|bytes| bytes * count.div_ceil(HALVES))]);
    layers.into_iter().map(half_bytes).max().unwrap_or(0)
}

pub(super) struct StreamBuffer {
    memory: Vram,
    filled: Ticket,
    emptied: Fence,
}

impl ExpertSlots {
    /// False if there is no room. No pass may be running.
    pub fn take_stream_buffers(&mut self) -> bool {
        let bytes = stream_buffer_bytes((0..self.shapes.len()).map(|layer| self.matrix_bytes(layer)), self.count);
        while self.stream_buffers.len() < HALVES {
            let Some(memory) = Vram::new(&self.card, bytes) else {
                self.stream_buffers.clear();
                return false;
            };
            self.stream_buffers.push(StreamBuffer { memory, filled: Ticket::default(), emptied: Fence::default() });
        }
        true
    }

    /// No pass may be running.
    pub fn free_stream_buffers(&mut self) {
        if !self.stream_buffers.is_empty() {
            self.uploader.wait_for_all();
            self.stream_buffers.clear();
        }
    }

    pub fn stream_buffer_bytes(&self) -> usize {
        self.stream_buffers.iter().map(|buffer| footprint(buffer.memory.bytes)).sum()
    }

    /// Starts to upload these experts of one layer.
    pub(super) fn fill_buffers(&mut self, experts: &[ExpertId]) {
        for half in 0..HALVES {
            self.fill(half, experts);
        }
    }

    /// Lets `work` queue the kernels for each half of a layer's experts. Then that half of the next layer can come.
    pub(super) fn stream_layer(&mut self, queue: &Queue, layer: usize, mut work: impl FnMut(Range<usize>)) {
        for half in 0..HALVES {
            // This also keeps the host within a layer of the GPU, so that it can break off a pass that nobody wants.
            queue.wait(|| self.uploader.wait(self.stream_buffers[half].filled));
            if !self.half(half).is_empty() {
                work(self.half(half));
            }
            self.stream_buffers[half].emptied = queue.flush().fence();
            if matches!(self.missing, Missing::Streamed { layers } if layer + 1 < layers) {
                self.fill(half, &self.lacking(layer + 1));
            }
        }
    }

    fn half(&self, half: usize) -> Range<usize> {
        let size = self.count.div_ceil(HALVES);
        half * size..self.count.min((half + 1) * size)
    }

    /// A buffer has all its gates, then the ups, then the downs, as host memory has.
    pub(super) fn streamed_place(&self, expert: ExpertId) -> [Address; 3] {
        let half = expert.index / self.count.div_ceil(HALVES);
        let experts = self.half(half);
        let bytes = self.matrix_bytes(expert.layer);
        let starts = place(self.stream_buffers[half].memory.address(), bytes.map(|bytes| bytes * experts.len()));
        std::array::from_fn(|matrix| starts[matrix] + ((expert.index - experts.start) * bytes[matrix]) as Address)
    }

    /// Starts when the buffer has been emptied.
    fn fill(&mut self, half: usize, experts: &[ExpertId]) {
        let missing = Vec::from_iter(experts.iter().copied().filter(|expert| self.half(half).contains(&expert.index)));
        let mut copies = Vec::new();
        for (&id, expert) in missing.iter().zip(self.source.fetch(&missing)) {
            copies.push(ExpertCopy { to: self.streamed_place(id), bytes: self.matrix_bytes(id.layer), expert });
        }
        let buffer = &mut self.stream_buffers[half];
        buffer.filled = self.uploader.start(buffer.emptied, copies);
    }
}

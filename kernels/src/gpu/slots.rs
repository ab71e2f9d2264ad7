//! The cache of experts in VRAM, and the table through which kernels find each expert's matrices.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::driver::{Address, Fence};
use super::memory::{ALIGNMENT, Pinned, Vram, padded};
use super::product::Weights;
use super::queue::Queue;
use super::streaming::StreamBuffer;
use super::uploader::{ExpertCopy, Ticket, Uploader};
use super::{Card, Gpu};
use crate::{Bytes, DeviceError, ExpertId, ExpertSource, Matrix};

/// The VRAM that one slot in every layer takes, given the bytes of each layer's gate, up and down.
pub fn slot_bytes(layers: impl IntoIterator<Item = [usize; 3]>) -> usize {
    layers.into_iter().flatten().map(padded).sum()
}

/// An expert, and the slot of its layer that it is to have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Upload {
    pub expert: ExpertId,
    pub slot: usize,
}

/// Who computes a pass's experts that are not cached. The last two need the stream buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    OnCpu,
    /// Once a layer has routed, the popular ones are uploaded while the CPU computes the others.
    Split,
    /// All those of the first `layers` are uploaded, each layer while the one before it runs.
    Streamed {
        layers: usize,
    },
}

pub struct ExpertSlots {
    /// Declared first, so that its work has ended before the memory is freed.
    pub(super) uploader: Uploader,
    pub(super) source: Rc<dyn ExpertSource>,
    /// Each layer's gate, up and down. A gate that is absent has no rows.
    pub(super) shapes: Vec<[Weights; 3]>,
    /// The experts in each layer.
    pub(super) count: usize,
    /// Each is one slot for every layer, so the cache shrinks evenly.
    slots: Vec<Vram>,
    /// `[layer][matrix][expert]`, for the experts whose upload has ended.
    addresses: Vec<Address>,
    /// The oldest first.
    under_way: VecDeque<(Ticket, Vec<Upload>)>,
    /// What kernels see: `addresses`, and the places of those that a pass uploads.
    table: Vram,
    staged_table: Pinned,
    table_is_current: bool,
    pub(super) stream_buffers: Vec<StreamBuffer>,
    pub(super) missing: Missing,
    pub(super) card: Arc<Card>,
}

impl ExpertSlots {
    pub fn new(gpu: &Gpu, source: Rc<dyn ExpertSource>, layers: usize, count: usize) -> Result<Self, DeviceError> {
        let mut shapes = Vec::new();
        let mut largest_matrix_bytes = 0;
        for layer in 0..layers {
            let expert = source.describe(ExpertId { layer, index: 0 });
            let matrices = expert.matrices();
            for matrix in matrices.into_iter().flatten() {
                assert!(!matrix.is_packed());
                gpu.load_format(matrix.format())?;
                largest_matrix_bytes = largest_matrix_bytes.max(matrix.bytes().len());
            }
            let shape = |matrix: &Matrix| Weights {
                address: 0,
                format: matrix.format(),
                rows: matrix.rows(),
                cols: matrix.cols(),
            };
            shapes.push(matrices.map(|matrix| matrix.map_or(Weights { rows: 0, ..shape(&expert.up) }, shape)));
        }
        let addresses = vec![0; layers * 3 * count];
        let staged_table = Pinned::new(&gpu.card, 8 * addresses.len())?;
        Ok(Self {
            uploader: Uploader::new(&gpu.card, largest_matrix_bytes)?,
            source,
            shapes,
            count,
            slots: Vec::new(),
            addresses,
            under_way: VecDeque::new(),
            table: Vram::require(&gpu.card, staged_table.bytes, "expert addresses")?,
            staged_table,
            table_is_current: false,
            stream_buffers: Vec::new(),
            missing: Missing::OnCpu,
            card: gpu.card.clone(),
        })
    }

    /// Pins the experts' arenas as far as the system allows, and returns the bytes that it refused. They may take all
    /// that can be pinned, so this comes after every other buffer. `progress` hears the size of each.
    pub fn pin(&mut self, arenas: &[Bytes], progress: &mut dyn FnMut(usize)) -> usize {
        self.uploader.pin(arenas, progress)
    }

    /// For the cache and for streaming, since the start.
    pub fn uploaded_bytes(&self) -> u64 {
        self.uploader.total_bytes
    }

    pub fn slots_per_layer(&self) -> usize {
        self.slots.len()
    }

    /// Of one slot in every layer.
    pub fn slot_bytes(&self) -> usize {
        self.bytes_before(self.shapes.len())
    }

    /// Adds an empty slot to each layer. False if there is no room.
    pub fn grow(&mut self) -> bool {
        let Some(slot) = Vram::new(&self.card, self.slot_bytes()) else { return false };
        self.slots.push(slot);
        true
    }

    /// Frees each layer's last slot. False if there is none. No pass may be running.
    pub fn shrink(&mut self) -> bool {
        self.wait_for_uploads();
        if self.slots.is_empty() {
            return false;
        }
        for layer in 0..self.shapes.len() {
            self.vacate(layer, self.slots.len() - 1);
        }
        self.slots.pop();
        true
    }

    /// Starts to replace what is in these slots. No pass may be running.
    pub fn upload(&mut self, uploads: &[Upload]) {
        if uploads.is_empty() {
            return;
        }
        let experts = self.source.fetch(&Vec::from_iter(uploads.iter().map(|upload| upload.expert)));
        let mut copies = Vec::new();
        for (&upload, expert) in uploads.iter().zip(experts) {
            let layer = upload.expert.layer;
            self.vacate(layer, upload.slot);
            copies.push(ExpertCopy { to: self.slot(layer, upload.slot), bytes: self.matrix_bytes(layer), expert });
        }
        let ticket = self.uploader.start(Fence::default(), copies);
        self.under_way.push_back((ticket, uploads.into()));
    }

    /// Puts the experts that have arrived to use, and says whether all have.
    pub fn poll_uploads(&mut self) -> bool {
        while let Some((_, uploads)) = self.under_way.pop_front_if(|(ticket, _)| self.uploader.has_ended(*ticket)) {
            for Upload { expert, slot } in uploads {
                self.set(expert, self.slot(expert.layer, slot));
            }
        }
        self.under_way.is_empty()
    }

    pub fn wait_for_uploads(&mut self) {
        if let Some(&(last, _)) = self.under_way.back() {
            self.uploader.wait(last);
        }
        self.poll_uploads();
    }

    pub fn holds(&self, expert: ExpertId) -> bool {
        self.addresses[self.entry(expert, 0)] != 0
    }

    /// How many of the layer's experts are cached.
    pub(super) fn held(&self, layer: usize) -> usize {
        (0..self.count).filter(|&index| self.holds(ExpertId { layer, index })).count()
    }

    pub fn holds_all(&self) -> bool {
        !self.addresses.contains(&0)
    }

    /// Call before each pass.
    pub fn start_pass(&mut self, gpu: &Gpu, missing: Missing) {
        self.missing = missing;
        if missing == Missing::OnCpu {
            self.poll_uploads();
        } else {
            self.wait_for_uploads();
        }
        if let Missing::Streamed { layers } = missing {
            let experts = Vec::from_iter((0..layers).flat_map(|layer| self.lacking(layer)));
            self.send_table(&gpu.queue, 0..self.shapes.len(), &experts);
            self.fill_buffers(&self.lacking(0));
        } else if !self.table_is_current {
            self.send_table(&gpu.queue, 0..self.shapes.len(), &[]);
            self.table_is_current = true;
        }
        // By itself, so that the pass is the same graphs with and without it.
        gpu.queue.flush();
    }

    /// Lets kernels find these layers' cached experts, and the `streamed` ones in the stream buffers.
    pub(super) fn send_table(&mut self, queue: &Queue, layers: Range<usize>, streamed: &[ExpertId]) {
        let entries = 3 * self.count * layers.start..3 * self.count * layers.end;
        self.staged_table.values_mut()[entries.clone()].copy_from_slice(&self.addresses[entries.clone()]);
        for &expert in streamed {
            for (matrix, address) in self.streamed_place(expert).into_iter().enumerate() {
                let entry = self.entry(expert, matrix);
                self.staged_table.values_mut()[entry] = address;
            }
        }
        // A copy takes pairs of entries. The others that it brings along are what the table has already.
        let start = 8 * (entries.start - entries.start % 2);
        let offset = start as Address;
        queue.copy(self.table.address() + offset, self.staged_table.address() + offset, 8 * entries.end - start);
        self.table_is_current = false;
    }

    /// The layer's experts that are not cached.
    pub(super) fn lacking(&self, layer: usize) -> Vec<ExpertId> {
        (0..self.count).map(|index| ExpertId { layer, index }).filter(|&expert| !self.holds(expert)).collect()
    }

    /// Where the table has this matrix of the layer's first expert.
    pub(super) fn table(&self, layer: usize, matrix: usize) -> Address {
        self.table.address() + 8 * self.entry(ExpertId { layer, index: 0 }, matrix) as Address
    }

    pub(super) fn entry(&self, expert: ExpertId, matrix: usize) -> usize {
        (3 * expert.layer + matrix) * self.count + expert.index
    }

    pub(super) fn matrix_bytes(&self, layer: usize) -> [usize; 3] {
        self.shapes[layer].map(|shape| shape.bytes())
    }

    /// What the earlier layers take of a slot.
    fn bytes_before(&self, layer: usize) -> usize {
        slot_bytes((0..layer).map(|earlier| self.matrix_bytes(earlier)))
    }

    fn slot(&self, layer: usize, slot: usize) -> [Address; 3] {
        place(self.slots[slot].address() + self.bytes_before(layer) as Address, self.matrix_bytes(layer))
    }

    fn vacate(&mut self, layer: usize, slot: usize) {
        let [gate, _, _] = self.slot(layer, slot);
        let mut experts = (0..self.count).map(|index| ExpertId { layer, index });
        if let Some(expert) = experts.find(|&expert| self.addresses[self.entry(expert, 0)] == gate) {
            self.set(expert, [0; 3]);
        }
        for (_, uploads) in &mut self.under_way {
            uploads.retain(|upload| upload.expert.layer != layer || upload.slot != slot);
        }
    }

    fn set(&mut self, expert: ExpertId, addresses: [Address; 3]) {
        for (matrix, address) in addresses.into_iter().enumerate() {
            let entry = self.entry(expert, matrix);
            self.addresses[entry] = address;
        }
        self.table_is_current = false;
    }
}

/// Three matrices, one after the other.
pub(super) fn place(start: Address, [gate, up, _]: [usize; 3]) -> [Address; 3] {
    assert!(start.is_multiple_of(ALIGNMENT as Address));
    [0, padded(gate), padded(gate) + padded(up)].map(|offset| start + offset as Address)
}

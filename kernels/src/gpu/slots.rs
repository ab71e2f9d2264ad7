//! The cache of experts in VRAM, and the table through which kernels find each expert's matrices.

use std::rc::Rc;
use std::sync::Arc;

use super::driver::{Address, Fence};
use super::memory::{ALIGNMENT, Pinned, Vram, padded};
use super::streaming::StreamBuffer;
use super::uploader::{Ticket, Uploader};
use super::{Card, Gpu};
use crate::{Bytes, DeviceError, ExpertId, ExpertSource, Format};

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

#[derive(Clone, Copy)]
pub(super) struct MatrixShape {
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
}

pub struct ExpertSlots {
    /// Declared first, so that its work has ended before the memory is freed.
    pub(super) uploader: Uploader,
    pub(super) source: Rc<dyn ExpertSource>,
    /// Each layer's gate, up and down.
    pub(super) shapes: Vec<[MatrixShape; 3]>,
    /// The experts in each layer.
    pub(super) count: usize,
    /// Each is one slot for every layer, so the cache shrinks evenly.
    slots: Vec<Vram>,
    /// `[layer][matrix][expert]`, for the experts whose upload has ended.
    addresses: Vec<Address>,
    under_way: Vec<Upload>,
    uploaded: Ticket,
    /// What kernels see: `addresses`, or while streaming those of every expert.
    table: Vram,
    staged_table: Pinned,
    table_is_current: bool,
    pub(super) stream_buffers: Vec<StreamBuffer>,
    pub(super) streaming: bool,
    pub(super) card: Arc<Card>,
}

impl ExpertSlots {
    pub fn new(gpu: &Gpu, source: Rc<dyn ExpertSource>, layers: usize, count: usize) -> Result<Self, DeviceError> {
        let mut shapes = Vec::new();
        let mut largest_matrix_bytes = 0;
        for expert in source.fetch(&Vec::from_iter((0..layers).map(|layer| ExpertId { layer, index: 0 }))) {
            let matrices = expert.matrices();
            for matrix in matrices {
                assert!(!matrix.is_packed());
                gpu.load_kernels(matrix.format())?;
                largest_matrix_bytes = largest_matrix_bytes.max(matrix.bytes().len());
            }
            shapes.push(matrices.map(|it| MatrixShape { format: it.format(), rows: it.rows(), cols: it.cols() }));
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
            under_way: Vec::new(),
            uploaded: Ticket::default(),
            table: Vram::require(&gpu.card, staged_table.bytes, "expert addresses")?,
            staged_table,
            table_is_current: false,
            stream_buffers: Vec::new(),
            streaming: false,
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
        for (&upload, expert) in uploads.iter().zip(&experts) {
            self.vacate(upload.expert.layer, upload.slot);
            for (address, matrix) in self.slot(upload.expert.layer, upload.slot).into_iter().zip(expert.matrices()) {
                copies.push((address, matrix.bytes().clone()));
            }
            self.under_way.push(upload);
        }
        self.uploaded = self.uploader.start(Fence::default(), copies);
    }

    /// Puts the uploaded experts to use once all have arrived, and says whether they have.
    pub fn poll_uploads(&mut self) -> bool {
        if !self.uploader.has_ended(self.uploaded) {
            return false;
        }
        for Upload { expert, slot } in std::mem::take(&mut self.under_way) {
            self.set(expert, self.slot(expert.layer, slot));
        }
        true
    }

    pub fn wait_for_uploads(&mut self) {
        self.uploader.wait(self.uploaded);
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

    /// Call before each pass. With `stream`, which needs the buffers, the GPU computes the missing experts too.
    pub fn start_pass(&mut self, gpu: &Gpu, stream: bool) {
        if stream {
            self.wait_for_uploads();
        } else {
            self.poll_uploads();
        }
        self.streaming = stream;
        if self.table_is_current && !stream {
            return;
        }
        let mut table = self.addresses.clone();
        if stream {
            self.add_streamed(&mut table);
        }
        self.staged_table.values_mut()[..table.len()].copy_from_slice(&table);
        gpu.queue.copy(self.table.address(), self.staged_table.address(), self.table.bytes);
        // By itself, so that the pass is the same graphs with and without it.
        gpu.queue.flush();
        self.table_is_current = !stream;
        if stream {
            self.start_streaming();
        }
    }

    /// Where the table has this matrix of the layer's first expert.
    pub(super) fn table(&self, layer: usize, matrix: usize) -> Address {
        self.table.address() + 8 * self.entry(ExpertId { layer, index: 0 }, matrix) as Address
    }

    pub(super) fn entry(&self, expert: ExpertId, matrix: usize) -> usize {
        (3 * expert.layer + matrix) * self.count + expert.index
    }

    pub(super) fn matrix_bytes(&self, layer: usize) -> [usize; 3] {
        self.shapes[layer].map(|shape| shape.rows * shape.format.bytes(shape.cols))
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
        self.under_way.retain(|upload| upload.expert.layer != layer || upload.slot != slot);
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

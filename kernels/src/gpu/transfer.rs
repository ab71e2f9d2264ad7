//! What goes between host and GPU in a pass. Kernels carry it, from and to pinned memory, so that it is part of a
//! graph and never waits behind an upload of experts. That memory is taken once, at the load.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use super::memory::{ALIGNMENT, Pinned};
use super::{Buffer, Card, Gpu};
use crate::{Batch, DeviceError};

/// As in common.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    pages: Address,
    state: Address,
    saved_state: Address,
    position: u32,
    first: u32,
    end: u32,
    is_tentative: u32,
}

/// The batch in VRAM.
pub(super) struct DeviceBatch {
    pub host: Batch,
    pub rows: Address,
    /// The first row of each sequence, and the rows whose logits are wanted.
    pub runs: Address,
    pub outputs: Address,
    _memory: Buffer,
}

impl DeviceBatch {
    pub fn row(&self, row: usize) -> Address {
        self.rows + (row * size_of::<Row>()) as Address
    }
}

pub(super) struct Staging {
    memory: Pinned,
    /// What the GPU may not have read yet.
    used_bytes: usize,
}

impl Staging {
    pub fn new(card: &Arc<Card>, bytes: usize) -> Result<Self, DeviceError> {
        Ok(Self { memory: Pinned::new(card, bytes.max(1).next_multiple_of(ALIGNMENT))?, used_bytes: 0 })
    }

    /// Up to this many bytes, which are none if it is full.
    fn take(&mut self, bytes: usize) -> Range<usize> {
        let place = self.used_bytes..self.memory.bytes.min(self.used_bytes + bytes);
        self.used_bytes = place.end.next_multiple_of(ALIGNMENT);
        place
    }

    fn address(&self, place: &Range<usize>) -> Address {
        self.memory.address() + place.start as Address
    }
}

impl Gpu {
    pub(super) fn send(&self, to: Address, bytes: &[u8]) {
        let mut staging = self.staging.borrow_mut();
        let mut sent = 0;
        loop {
            let place = staging.take(bytes.len() - sent);
            staging.memory.values_mut()[place.clone()].copy_from_slice(&bytes[sent..][..place.len()]);
            self.queue.copy(to + sent as Address, staging.address(&place), place.len());
            sent += place.len();
            if sent == bytes.len() {
                return;
            }
            self.queue.synchronize();
            staging.used_bytes = 0;
        }
    }

    /// Waits for all the work, even if there is nothing to fetch.
    fn receive(&self, wanted: &mut [(&Buffer, &mut Vec<f32>)]) {
        let mut staging = self.staging.borrow_mut();
        for (_, values) in &mut *wanted {
            values.clear();
        }
        loop {
            let mut places = Vec::new();
            for (x, values) in &*wanted {
                let received = 4 * values.len();
                let place = staging.take(x.bytes() - received);
                self.queue.copy(staging.address(&place), x.address + received as Address, place.len());
                places.push(place);
            }
            self.queue.synchronize();
            staging.used_bytes = 0;
            for ((_, values), place) in wanted.iter_mut().zip(places) {
                values.extend(&staging.memory.values::<f32>()[place.start / 4..place.end / 4]);
            }
            if wanted.iter().all(|(x, values)| 4 * values.len() == x.bytes()) {
                return;
            }
        }
    }

    pub(super) fn start_pass(&self, batch: &Batch) {
        // The table's size is rounded so that it changes seldom.
        let mut table: Vec<_> = batch.pages.iter().map(|&page| self.address(page)).collect();
        table.resize(table.len().max(512).next_power_of_two(), 0);
        let firsts: Vec<_> = batch.runs.iter().map(|run| run.rows.start as u32).collect();
        let rows_bytes = batch.rows() * size_of::<Row>();
        let memory = self.buffer(1, rows_bytes / 4 + 2 * table.len() + firsts.len() + batch.outputs.len());
        let pages = memory.address + rows_bytes as Address;
        let runs = pages + 8 * table.len() as Address;
        let outputs = runs + 4 * firsts.len() as Address;

        let mut bytes = Vec::with_capacity(memory.bytes());
        for run in &batch.runs {
            for row in run.rows.clone() {
                let save = run.saves.iter().find(|&&(after, _)| after == row);
                bytes.extend(bytemuck::bytes_of(&Row {
                    pages: pages + 8 * run.pages.start as Address,
                    state: run.state.map_or(0, |state| self.address(state)),
                    saved_state: save.map_or(0, |&(_, block)| self.address(block)),
                    position: run.position_of(row) as u32,
                    first: run.rows.start as u32,
                    end: run.rows.end as u32,
                    is_tentative: run.is_tentative.into(),
                }));
            }
        }
        bytes.extend_from_slice(bytemuck::cast_slice(&table));
        bytes.extend_from_slice(bytemuck::cast_slice(&firsts));
        bytes.extend_from_slice(bytemuck::cast_slice(&batch.outputs));
        self.send(memory.address, &bytes);
        self.batch.replace(Some(DeviceBatch {
            host: batch.clone(),
            rows: memory.address,
            runs,
            outputs,
            _memory: memory,
        }));
    }

    pub(super) fn end_pass(&self, wanted: &mut [(&Buffer, &mut Vec<f32>)]) -> Result<(), DeviceError> {
        self.receive(wanted);
        self.queue.end_pass();
        self.batch.take();
        self.card.fault()
    }
}

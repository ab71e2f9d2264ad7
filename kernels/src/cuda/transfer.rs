//! What goes between host and GPU in a pass. Kernels carry it, from and to pinned memory, so that it is part of a
//! graph and never waits behind an upload of experts.

use bytemuck::{Pod, Zeroable};

use super::driver::{Address, Pinned};
use super::{Buffer, Cuda};
use crate::{Batch, DeviceError};

/// As in common.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    pages: Address,
    state: Address,
    position: u32,
    first: u32,
    end: u32,
    unused: u32,
}

/// The batch in VRAM.
pub(super) struct Pass {
    pub batch: Batch,
    pub rows: Address,
    /// The first row of each sequence, and the rows whose logits are wanted.
    pub runs: Address,
    pub outputs: Address,
    _memory: Buffer,
}

/// Pinned memory for each transfer of a pass, in order.
#[derive(Default)]
pub(super) struct Staging {
    places: Vec<Option<Pinned>>,
    used: usize,
}

impl Cuda {
    /// A place that nothing else in this pass uses. `None` after a fault.
    fn stage<R>(&self, bytes: usize, work: impl FnOnce(&mut Pinned) -> R) -> Option<R> {
        let Staging { places, used } = &mut *self.staging.borrow_mut();
        *used += 1;
        places.resize_with(places.len().max(*used), || None);
        let place = &mut places[*used - 1];
        if place.as_ref().is_none_or(|place| place.bytes < bytes) {
            *place = Pinned::new(&self.gpu, bytes.next_power_of_two()).ok();
        }
        place.as_mut().map(work)
    }

    pub(super) fn send<T: Pod>(&self, to: &Buffer, fill: impl FnOnce(&mut [T])) {
        self.stage(to.bytes(), |place| {
            fill(&mut place.values_mut()[..to.bytes() / size_of::<T>()]);
            self.queue.copy(to.address, place.address(), to.bytes());
        });
    }

    pub(super) fn start_pass(&self, batch: &Batch) {
        // The size is rounded so that it changes seldom.
        let addresses = batch.rows() * size_of::<Row>() / 8 + batch.pages.len().max(512).next_power_of_two();
        let memory = self.buffer(1, 2 * addresses + batch.runs.len() + batch.outputs.len());
        let pages = memory.address + (batch.rows() * size_of::<Row>()) as Address;
        let runs = memory.address + 8 * addresses as Address;
        self.send(&memory, |words: &mut [u32]| {
            let (words, numbers) = words.split_at_mut(2 * addresses);
            let (rows, table) = words.split_at_mut(batch.rows() * size_of::<Row>() / 4);
            let rows = bytemuck::cast_slice_mut::<_, Row>(rows);
            for (address, &page) in bytemuck::cast_slice_mut::<_, Address>(table).iter_mut().zip(&batch.pages) {
                *address = self.address(page);
            }
            for (run, row) in batch.runs.iter().flat_map(|run| run.rows.clone().map(move |row| (run, row))) {
                rows[row] = Row {
                    pages: pages + 8 * run.pages.start as Address,
                    state: run.state.map_or(0, |state| self.address(state)),
                    position: run.position_of(row) as u32,
                    first: run.rows.start as u32,
                    end: run.rows.end as u32,
                    unused: 0,
                };
            }
            let firsts = batch.runs.iter().map(|run| run.rows.start as u32);
            numbers.iter_mut().zip(firsts.chain(batch.outputs.iter().copied())).for_each(|(to, number)| *to = number);
        });
        let outputs = runs + 4 * batch.runs.len() as Address;
        self.pass.replace(Some(Pass { batch: batch.clone(), rows: memory.address, runs, outputs, _memory: memory }));
    }

    pub(super) fn end_pass(&self, x: Option<&Buffer>, values: &mut Vec<f32>) -> Result<(), DeviceError> {
        values.clear();
        let bytes = x.map_or(0, Buffer::bytes);
        self.stage(bytes, |place| {
            self.queue.copy(place.address(), x.map_or(0, |x| x.address), bytes);
            self.queue.synchronize(None);
            values.extend(&place.values::<f32>()[..bytes / 4]);
        });
        self.staging.borrow_mut().used = 0;
        self.pass.take();
        self.gpu.fault()
    }
}

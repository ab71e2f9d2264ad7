//! A GPU as a [`Device`](crate::Device), over the [`Driver`](driver::Driver) of its API.

mod api;
mod attention;
mod blocks;
mod card;
pub mod cuda;
mod driver;
mod fusion;
mod graphs;
mod latent;
mod launch;
mod matmul;
mod matvec;
mod memory;
mod moe;
mod ops;
mod product;
mod queue;
mod recurrent;
mod select;
mod slots;
mod step;
mod stream;
mod streaming;
mod transfer;
mod uploader;
pub mod vulkan;
mod weights;
mod workspace;

use std::cell::{Ref, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

pub use card::{Bypass, Card, KernelTimes};
use driver::Address;
pub use driver::{Api, Limits};
use memory::Vram;
pub use memory::{footprint, padded};
pub use moe::{Moe, SHARED_ROWS, SPLIT_ROWS};
use product::Grid;
pub use queue::Calls;
use queue::Queue;
use recurrent::Journal;
pub use slots::{ExpertSlots, Missing, Upload, slot_bytes};
pub use streaming::stream_buffer_bytes;
use transfer::{DeviceBatch, Staging};
use weights::WeightMemory;
pub use workspace::Buffer;
use workspace::Workspace;

use crate::cpu::Cpu;
use crate::slabs::Slabs;
use crate::{DeviceError, Format, PAGE_TOKENS};

/// Every format's codebook.
const GRID_BYTES: usize = 32 << 10;

/// Memory in bytes, all of it VRAM but for `staging`. Pages and states are taken as they are needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct VramBudget {
    /// For every matrix and vector, each [`padded`].
    pub weights: usize,
    /// For a pass's buffers, unless a larger one is borrowed.
    pub workspace: usize,
    /// What the driver may take for graphs.
    pub graphs: usize,
    /// Pinned RAM for a pass's inputs and results. Larger ones go in pieces, with a wait for each.
    pub staging: usize,
}

impl VramBudget {
    /// The VRAM that [`Gpu::new`] takes.
    pub fn fixed_bytes(&self) -> usize {
        footprint(self.weights + GRID_BYTES) + footprint(self.workspace) + self.graphs
    }
}

pub struct Gpu {
    /// Declared first, so that its work has ended before the memory is freed.
    queue: Queue,
    card: Arc<Card>,
    /// Fills inputs, and computes the experts that are not in VRAM.
    cpu: Cpu,
    weights: RefCell<WeightMemory>,
    grids: RefCell<HashMap<Format, Grid>>,
    workspace: Rc<Workspace>,
    own_memory: Vram,
    borrowed_memory: RefCell<Option<Vram>>,
    blocks: RefCell<Slabs<Vram>>,
    /// The most parts that attention cuts a context into.
    pub(crate) max_splits: usize,
    staging: RefCell<Staging>,
    /// Of the running pass.
    batch: RefCell<Option<DeviceBatch>>,
    /// For each sequence of the latest pass.
    journal: RefCell<Vec<Journal>>,
}

impl Gpu {
    /// Its pages and states have the layout of `cpu`'s.
    pub fn new(card: &Arc<Card>, cpu: Cpu, budget: VramBudget) -> Result<Self, DeviceError> {
        Ok(Self {
            queue: Queue::new(card, budget.graphs),
            card: card.clone(),
            cpu,
            weights: RefCell::new(WeightMemory::new(card, budget.weights + GRID_BYTES)?),
            grids: RefCell::default(),
            workspace: Rc::default(),
            own_memory: Vram::require(card, budget.workspace, "buffers")?,
            borrowed_memory: RefCell::default(),
            blocks: RefCell::default(),
            max_splits: attention::MAX_SPLITS,
            staging: RefCell::new(Staging::new(card, budget.staging)?),
            batch: RefCell::default(),
            journal: RefCell::default(),
        })
    }

    /// The workspace that the device needs for itself in a pass, beside the caller's buffers.
    pub fn own_workspace_bytes(rows: usize, sequences: usize, context: usize, experts: usize) -> usize {
        let pages = (context / PAGE_TOKENS + 1).next_power_of_two();
        attention::SCRATCH_BYTES + rows * (64 + 4 * experts) + 16 * sequences * pages + (64 << 10)
    }

    pub fn card(&self) -> &Card {
        &self.card
    }

    pub fn cpu(&self) -> &Cpu {
        &self.cpu
    }

    /// In bytes per second: the memory's nominal rate, or else that of the best of a few copies. No pass may be running.
    pub fn bandwidth(&self) -> f64 {
        let half = self.own_memory.bytes / 2 / 16 * 16;
        let copy = |_| {
            let start = std::time::Instant::now();
            self.queue.copy(self.own_memory.address(), self.own_memory.address() + half as Address, half);
            self.queue.synchronize();
            2.0 * half as f64 / start.elapsed().as_secs_f64()
        };
        self.card.limits().bytes_per_second.unwrap_or_else(|| (0..8).map(copy).fold(0.0, f64::max))
    }

    /// The calls since the last time that this was asked.
    pub fn take_calls(&self) -> Calls {
        self.queue.calls.take()
    }

    /// Makes sure of a larger workspace for long passes. False if there is no room. No pass may be running.
    pub fn borrow_workspace(&self, bytes: usize) -> bool {
        let mut borrowed = self.borrowed_memory.borrow_mut();
        borrowed.take_if(|memory| memory.bytes < bytes);
        if borrowed.is_none() {
            *borrowed = Vram::new(&self.card, bytes);
        }
        borrowed.is_some()
    }

    pub fn borrowed_bytes(&self) -> usize {
        self.borrowed_memory.borrow().as_ref().map_or(0, |memory| footprint(memory.bytes))
    }

    /// No pass may be running.
    pub fn return_workspace(&self) {
        self.borrowed_memory.take();
    }

    fn store(&self, bytes: &[u8]) -> Result<Address, DeviceError> {
        let address = self.weights.borrow_mut().take(bytes.len())?;
        self.queue.flush().upload(address, bytes);
        self.card.fault()?;
        Ok(address)
    }

    fn batch(&self) -> Ref<'_, DeviceBatch> {
        Ref::map(self.batch.borrow(), |batch| batch.as_ref().expect("a pass has begun"))
    }

    fn buffer(&self, rows: usize, width: usize) -> Buffer {
        let buffer = self.workspace.take(rows, width);
        if buffer.address == 0 {
            self.card.fail(format!("the GPU's workspace has no room for {rows} rows of {width} values"));
        }
        buffer
    }
}

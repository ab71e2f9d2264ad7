//! VRAM for the dense weights: one allocation, unless the driver has none so large.

use std::sync::Arc;

use super::Card;
use super::driver::Address;
use super::memory::{Vram, padded};
use crate::DeviceError;

pub(super) struct WeightMemory {
    allocations: Vec<Vram>,
    /// Of the last allocation.
    used_bytes: usize,
    /// Of the weights that have no place yet.
    coming_bytes: usize,
    card: Arc<Card>,
}

impl WeightMemory {
    pub fn new(card: &Arc<Card>, bytes: usize) -> Result<Self, DeviceError> {
        let mut memory = Self { allocations: Vec::new(), used_bytes: 0, coming_bytes: bytes, card: card.clone() };
        memory.allocate(0)?;
        Ok(memory)
    }

    pub fn take(&mut self, bytes: usize) -> Result<Address, DeviceError> {
        let bytes = padded(bytes);
        assert!(bytes <= self.coming_bytes, "the weights were counted in advance");
        if self.used_bytes + bytes > self.last().bytes {
            self.allocate(bytes)?;
        }
        let address = self.last().address() + self.used_bytes as Address;
        self.used_bytes += bytes;
        self.coming_bytes -= bytes;
        Ok(address)
    }

    fn last(&self) -> &Vram {
        self.allocations.last().expect("there is one from the start")
    }

    fn allocate(&mut self, min_bytes: usize) -> Result<(), DeviceError> {
        let bytes = self.coming_bytes.min(self.card.limits().max_allocation_bytes).max(min_bytes);
        self.allocations.push(Vram::require(&self.card, bytes, "dense weights")?);
        self.used_bytes = 0;
        Ok(())
    }
}

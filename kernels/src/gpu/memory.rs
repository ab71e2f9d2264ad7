//! Memory that the GPU can reach: its own, and the host's once that is pinned.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::Card;
use super::driver::{Address, Allocation, Place};
use crate::{Bytes, DeviceError};

pub(super) const ALIGNMENT: usize = 256;

/// What an allocation really takes: drivers hand out large ones in steps of 2 MiB.
pub fn footprint(bytes: usize) -> usize {
    bytes.next_multiple_of(if bytes > 1 << 20 { 2 << 20 } else { 512 })
}

/// The VRAM for a matrix or vector of this size. Kernels may read a few bytes past its end.
pub fn padded(bytes: usize) -> usize {
    (bytes + 4).next_multiple_of(ALIGNMENT)
}

/// Work that uses it must have ended before it is dropped.
pub(super) struct Vram {
    allocation: Allocation,
    pub bytes: usize,
    card: Arc<Card>,
}

impl Vram {
    /// `None` if the budget or the card has no room.
    pub fn new(card: &Arc<Card>, bytes: usize) -> Option<Self> {
        if footprint(bytes) > card.spare_bytes() {
            return None;
        }
        let allocation = card.driver.allocate(bytes.max(1), Place::Vram)?;
        card.charge(footprint(bytes));
        Some(Self { allocation, bytes, card: card.clone() })
    }

    pub fn require(card: &Arc<Card>, bytes: usize, purpose: &str) -> Result<Self, DeviceError> {
        let vram = Self::new(card, bytes);
        card.fault()?;
        vram.ok_or_else(|| DeviceError(format!("the GPU has no room for {} MiB of {purpose}", bytes.div_ceil(1 << 20))))
    }

    pub fn address(&self) -> Address {
        self.allocation.address
    }
}

impl Drop for Vram {
    fn drop(&mut self) {
        self.card.refund(footprint(self.bytes));
        // SAFETY: its work has ended.
        unsafe { self.card.driver.free(&self.allocation) };
    }
}

/// Host memory that kernels read and write directly.
pub(super) struct Pinned {
    allocation: Allocation,
    pub bytes: usize,
    card: Arc<Card>,
}

// SAFETY: the memory is owned, as a `Box`'s is.
unsafe impl Send for Pinned {}

impl Pinned {
    /// Zeroed, and a multiple of 16 bytes. A refusal is no fault of the GPU.
    pub fn new(card: &Arc<Card>, bytes: usize) -> Result<Self, DeviceError> {
        let bytes = bytes.max(1).next_multiple_of(16);
        let Some(allocation) = card.driver.allocate(bytes, Place::Pinned) else {
            card.fault()?;
            return Err(DeviceError(format!(
                "the system refused to pin {} MiB of RAM for transfers to the GPU; end other programs that use the \
                 GPU, or use --device cpu",
                bytes.div_ceil(1 << 20)
            )));
        };
        // SAFETY: the driver has just allocated this much.
        unsafe { allocation.host.write_bytes(0, bytes) };
        Ok(Self { allocation, bytes, card: card.clone() })
    }

    pub fn address(&self) -> Address {
        self.allocation.address
    }

    /// No kernel that is still running may write the part that the caller looks at.
    pub fn values<T: bytemuck::Pod>(&self) -> &[T] {
        // SAFETY: the memory is ours, initialized and aligned for any number.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.allocation.host, self.bytes) })
    }

    /// For words that a running kernel may write.
    pub fn signals(&self) -> &[AtomicU32] {
        // SAFETY: as in `values`.
        unsafe { std::slice::from_raw_parts(self.allocation.host.cast(), self.bytes / 4) }
    }

    pub fn values_mut<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        // SAFETY: as in `values`.
        bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(self.allocation.host, self.bytes) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: its owner has waited for the work that used it.
        unsafe { self.card.driver.free(&self.allocation) };
    }
}

/// An arena that is page-locked until this is dropped, so that the GPU can copy from it by itself.
pub(super) struct PinnedArena {
    bytes: Bytes,
    card: Arc<Card>,
}

impl PinnedArena {
    /// `None` if the system refuses, which is no fault.
    pub fn new(card: &Arc<Card>, bytes: &Bytes) -> Option<Self> {
        card.driver.pin(bytes).then(|| Self { bytes: bytes.clone(), card: card.clone() })
    }

    pub fn contains(&self, part: &[u8]) -> bool {
        self.bytes.as_ptr_range().contains(&part.as_ptr())
    }
}

impl Drop for PinnedArena {
    fn drop(&mut self) {
        self.card.driver.unpin(&self.bytes);
    }
}

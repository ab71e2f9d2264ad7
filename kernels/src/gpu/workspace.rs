//! VRAM for the buffers of a pass. The same pass gets the same addresses, as graphs need.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use super::driver::Address;
use super::launch::{Argument, Arguments};
use super::memory::Vram;

#[derive(Default)]
pub(super) struct Workspace {
    whole: RefCell<Range<Address>>,
    /// In ascending order.
    taken: RefCell<Vec<Range<Address>>>,
}

impl Workspace {
    pub fn move_to(&self, memory: &Vram) {
        assert!(self.taken.borrow().is_empty(), "buffers do not outlive their pass");
        self.whole.replace(memory.address()..memory.address() + memory.bytes as Address);
    }

    /// The first gap that fits. Kernels run in order, so a buffer's memory is free as soon as the host drops it.
    pub fn take(self: &Rc<Self>, rows: usize, width: usize) -> Buffer {
        let bytes = (4 * rows * width).max(1).next_multiple_of(256) as Address;
        let whole = self.whole.borrow();
        let mut taken = self.taken.borrow_mut();
        let mut start = whole.start;
        let mut index = 0;
        while index < taken.len() && taken[index].start - start < bytes {
            start = taken[index].end;
            index += 1;
        }
        if whole.end - start < bytes {
            start = 0;
        } else {
            taken.insert(index, start..start + bytes);
        }
        Buffer { address: start, rows, width, _lease: Rc::new(Lease { address: start, workspace: self.clone() }) }
    }
}

/// Rows of 32-bit values. The address is null if there was no room. Clones share the memory.
#[derive(Clone)]
pub struct Buffer {
    pub(super) address: Address,
    pub(super) rows: usize,
    pub(super) width: usize,
    _lease: Rc<Lease>,
}

struct Lease {
    address: Address,
    workspace: Rc<Workspace>,
}

impl Buffer {
    pub(super) fn bytes(&self) -> usize {
        4 * self.rows * self.width
    }

    pub(super) fn row(&self, row: usize) -> Address {
        self.address + (4 * row * self.width) as Address
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.workspace.taken.borrow_mut().retain(|range| range.start != self.address);
    }
}

impl Argument for &Buffer {
    fn append(self, to: &mut Arguments) {
        self.address.append(to);
    }
}

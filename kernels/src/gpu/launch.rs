//! One launch of a kernel: its parameters and its blocks.

use super::driver::{Address, Kernel};

/// A kernel's parameters, laid out as in C.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Arguments {
    words: [u32; 28],
    len: usize,
}

pub trait Argument {
    fn append(self, to: &mut Arguments);
}

impl Arguments {
    pub const NONE: Self = Self { words: [0; 28], len: 0 };

    pub fn and(mut self, argument: impl Argument) -> Self {
        argument.append(&mut self);
        self
    }

    pub fn words(&self) -> &[u32] {
        &self.words[..self.len]
    }
}

impl Argument for usize {
    fn append(self, to: &mut Arguments) {
        to.words[to.len] = self.try_into().expect("kernels count in 32 bits");
        to.len += 1;
    }
}

impl Argument for bool {
    fn append(self, to: &mut Arguments) {
        usize::from(self).append(to);
    }
}

impl Argument for f32 {
    fn append(self, to: &mut Arguments) {
        (self.to_bits() as usize).append(to);
    }
}

impl Argument for Address {
    fn append(self, to: &mut Arguments) {
        to.len = to.len.next_multiple_of(2);
        (self as u32 as usize).append(to);
        ((self >> 32) as usize).append(to);
    }
}

macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { $crate::gpu::launch::Arguments::NONE$(.and($argument))* };
}
pub(super) use arguments;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The fastest-changing first.
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Shape {
    pub fn new(blocks: [usize; 3], threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// A thread for each column of each row.
    pub fn columns(rows: usize, width: usize) -> Self {
        Self::new([width.div_ceil(256), rows, 1], 256)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Launch {
    pub kernel: Kernel,
    pub shape: Shape,
    pub arguments: Arguments,
}

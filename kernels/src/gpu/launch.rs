//! One launch of a kernel: its parameters and its blocks.

use super::driver::{Address, Kernel};

/// What Vulkan compiles a kernel with, as `CONSTANT` in its source. CUDA's kernels come compiled.
pub type Constants = [u32; 5];

/// A kernel's parameters.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Arguments {
    /// Laid out as in C.
    words: Vec<u32>,
    constants: Constants,
}

pub trait Argument {
    fn append(self, to: &mut Arguments);
}

impl Arguments {
    pub fn and(mut self, argument: impl Argument) -> Self {
        argument.append(&mut self);
        self
    }

    pub fn with_constants(mut self, constants: &[usize]) -> Self {
        for (at, &constant) in constants.iter().enumerate() {
            self.constants[at] = word(constant);
        }
        self
    }

    pub fn words(&self) -> &[u32] {
        &self.words
    }

    pub fn constants(&self) -> Constants {
        self.constants
    }
}

/// Kernels count in 32 bits.
pub(super) fn word(number: usize) -> u32 {
    number.try_into().expect("no size is that large")
}

impl Argument for usize {
    fn append(self, to: &mut Arguments) {
        to.words.push(word(self));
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
        Struct(&self).append(to);
    }
}

/// One that starts with an address.
pub(super) struct Struct<'a, T>(pub &'a T);

impl<T: bytemuck::Pod> Argument for Struct<'_, T> {
    fn append(self, to: &mut Arguments) {
        to.words.resize(to.words.len().next_multiple_of(2), 0);
        to.words.extend_from_slice(bytemuck::cast_slice(std::slice::from_ref(self.0)));
    }
}

macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { $crate::gpu::launch::Arguments::default()$(.and($argument))* };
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

//! What Strata asks of the machine that it runs on.

mod cpu;
pub mod memory;
mod stack;
pub mod terminal;

pub use cpu::physical_cores;
pub(crate) use stack::with_deep_stack;

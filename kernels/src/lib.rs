//! Arithmetic on slices and device buffers. Nothing here knows a model.
#![allow(unsafe_code)]

mod batch;
mod cache;
pub mod check;
pub mod cpu;
mod device;
mod expert;
pub mod gpu;
mod matrix;
mod memory;
mod quant;
mod simd;
mod slabs;

pub use batch::{Batch, PAGE_TOKENS};
pub use cache::{BlockKind, CacheId, CacheLayout, CacheSpec, INDEX_BLOCK, KvType};
pub use device::{Activation, Convolution, DeltaRule, Device, DeviceError, Fill, Gelu, Heads, Norm, Rope};
pub use expert::{Expert, ExpertId, ExpertSource, RoutedExpert, Routing};
pub use matrix::{Matrix, Packing};
pub use memory::{Arena, Bytes};
pub use quant::Format;
pub use simd::Isa;
pub use slabs::BlockId;

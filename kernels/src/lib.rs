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
mod ops;
mod quant;
mod routing;
mod simd;
mod slabs;

pub use batch::{Batch, PAGE_TOKENS};
pub use cache::{BlockKind, CacheId, CacheLayout, CacheSpec, INDEX_BLOCK, KvType};
pub use device::{Device, DeviceError, Fill, Heads, Latents, Norm, RecurrenceInputs, Softmax};
pub use expert::{Expert, ExpertId, ExpertSource, Fetched};
pub use matrix::{Matrix, Packing, Precision};
pub use memory::{Arena, Bytes};
pub use ops::{
    Activation, Convolution, Function, Gelu, MIXED_STREAMS, Pooling, Recurrence, Rope, Rule, STREAM_WEIGHTS, Sinkhorn,
};
pub use quant::Format;
pub use routing::{ChoiceBias, RoutedExpert, Router, Routing, Scoring};
pub use simd::Isa;
pub use slabs::BlockId;

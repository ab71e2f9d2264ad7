//! NVIDIA's cards. Nothing outside this module calls CUDA. The kernels' sources are in kernels/cuda.

mod api;
mod driver;
mod fences;
mod library;
mod probe;
mod ptx;

use std::sync::Arc;

pub use api::has_driver;
pub use library::Library;
pub use probe::PROBES;

use super::{Bypass, Card};
use crate::DeviceError;

/// The card of this number in `nvidia-smi`, or else the one that CUDA ranks first.
pub fn open(number: Option<usize>, bypass: &[Bypass]) -> Result<Arc<Card>, DeviceError> {
    Ok(Card::new(Box::new(driver::Cuda::open(number)?), bypass))
}

/// Those of all cards.
pub fn numbers() -> Result<Vec<usize>, DeviceError> {
    Ok(Library::load()?.cards()?.iter().map(|card| card.number).collect())
}

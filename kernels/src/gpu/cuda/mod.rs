//! NVIDIA's cards. Nothing outside this module calls CUDA. The kernels' sources are in kernels/cuda.

mod api;
mod driver;
mod fences;
mod library;
mod probe;
mod ptx;

pub use api::has_driver;
pub(super) use driver::Cuda;
pub use library::Library;
pub use probe::PROBES;

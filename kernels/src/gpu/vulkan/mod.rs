//! AMD's and Intel's cards, and any other with Vulkan 1.3. Nothing outside this module calls Vulkan. The kernels' sources
//! are in kernels/vulkan.

mod card_info;
mod context;
mod dispatch;
mod driver;
mod library;
mod memory;
mod pipelines;
mod spirv;
mod timeline;

pub use card_info::{CardInfo, Kind};
pub(super) use driver::Vulkan;
pub use library::Library;

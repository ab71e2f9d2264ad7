//! From an image file to the pixels that a vision encoder reads. The daemon measures and the engine resizes, by the same
//! rules.

mod file;
mod processor;
mod resample;

pub use file::{ImageError, ImageFile};
pub use processor::Processor;
pub(crate) use processor::{Family, Layout};

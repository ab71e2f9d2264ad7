//! What Strata's processes say to each other.

pub mod admin;
pub mod engine;
mod flags;
pub mod frame;
mod image;
pub mod runtime;
pub mod values;

pub use flags::EngineFlags;
pub use image::ImageFile;

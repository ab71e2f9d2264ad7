//! From an image file to the embeddings that a text model reads. The daemon measures and the engine resizes, by the
//! same rules.

mod file;
mod import;
mod locate;
mod patches;
mod processor;
mod resample;
mod tower;

pub use file::{ImageError, data_url};
pub(crate) use file::{decode, dimensions};
pub(crate) use import::encoder_part;
pub(crate) use locate::{find_encoder, mmproj_files};
pub(crate) use processor::{Processor, Views};
pub(crate) use tower::Tower;

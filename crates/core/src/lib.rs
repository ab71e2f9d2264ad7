//! From a model on disk to generated text.
//!
//! This library serves `stratad` and `strata`. Their flags, routes and JSON are the stable interface.

mod backend;
pub mod chat;
pub mod engine;
mod experts;
pub mod hub;
mod layers;
pub mod model;
pub mod protocol;
pub mod store;
pub mod system;
pub mod vision;

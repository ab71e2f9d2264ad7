//! From a model on disk to generated text.
//!
//! This library serves `stratad` and `strata`. Their flags, routes and JSON are the stable interface.

#[allow(dead_code)]
mod backend;
pub mod chat;
pub mod engine {
    pub mod grammar;
}
#[allow(dead_code)]
mod layers;
#[allow(dead_code)]
pub mod model;
pub mod memory;
pub mod protocol;
pub mod store;
pub mod terminal;

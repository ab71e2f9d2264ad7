//! From a model on disk to generated text.
//!
//! This library serves `stratad` and `strata`. Their flags, routes and JSON are the stable interface.

pub mod protocol;
pub mod store;

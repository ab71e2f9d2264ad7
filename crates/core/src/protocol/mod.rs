//! What Strata's processes say to each other.

pub mod engine;
pub mod frame;

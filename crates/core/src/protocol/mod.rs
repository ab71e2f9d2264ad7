//! What Strata's processes say to each other.

pub mod admin;
pub mod engine;
pub mod frame;
pub mod runtime;
pub mod values;

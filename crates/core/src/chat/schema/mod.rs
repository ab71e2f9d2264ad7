//! JSON Schema: what a schema means, whether a value follows it, and how much work it may cause.

mod allowance;
mod check;
mod coerce;
pub(super) mod keywords;
mod references;
mod strings;
mod survey;

pub(super) use allowance::{Allowance, MAX_DEPTH, MAX_PATTERN_BYTES};
pub(super) use check::Checker;
pub(super) use coerce::{Schema, parse_json};
pub(super) use survey::survey;

use self::allowance::{MAX_PARTS, MAX_TIME};
use self::references::References;

/// Why no answer can be held to a schema.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("is nested more than {MAX_DEPTH} levels deep, counted through its references; flatten it")]
    TooDeep,
    #[error(
        "is over the limit of {MAX_PARTS} parts for all of a request's schemas, counted through references; simplify it"
    )]
    TooLarge,
    #[error("takes more than the limit of {} s of work; simplify it", MAX_TIME.as_secs())]
    TooSlow,
    #[error("has a `pattern` over the limit of {MAX_PATTERN_BYTES} bytes; shorten it")]
    LongPattern,
    #[error("has a `pattern` that cannot be used ({0}); simplify it")]
    BadPattern(String),
    #[error("has a `$ref` to {0:?}, which is not in the schema")]
    Dangling(String),
    #[error("has a `{keyword}` that is not {expected}")]
    Malformed { keyword: &'static str, expected: &'static str },
    #[error("allows no value at all")]
    Unsatisfiable,
    #[error("cannot be made a grammar ({0}); simplify it")]
    Uncompilable(String),
}

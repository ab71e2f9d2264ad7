//! The one budget for schemas and grammars. docs/api.md states it.

use std::time::{Duration, Instant};

use super::Fault;
use crate::chat::Interest;

pub const MAX_DEPTH: usize = 256;
pub const MAX_PARTS: usize = 50_000;
/// One step of a lexer can take time and memory that grow with the square of this.
pub const MAX_PATTERN_BYTES: usize = 2048;
/// A backstop, for what costs llguidance more than its size shows.
pub const MAX_TIME: Duration = Duration::from_secs(5);
const TEXT_BYTES_PER_PART: usize = 32;
const PATTERN_BYTES_PER_PART: usize = 4;

/// What is left of the budget.
#[derive(Clone)]
pub struct Allowance {
    parts: usize,
    deadline: Instant,
    interest: Interest,
}

impl Allowance {
    pub fn new(interest: &Interest) -> Self {
        Self { parts: MAX_PARTS, deadline: Instant::now() + MAX_TIME, interest: interest.clone() }
    }

    pub fn spend(&mut self, parts: usize) -> Result<(), Fault> {
        self.parts = self.parts.checked_sub(parts).ok_or(Fault::TooLarge)?;
        self.check_time()
    }

    /// For a name or a value.
    pub fn spend_text(&mut self, bytes: usize) -> Result<(), Fault> {
        self.spend(1 + bytes / TEXT_BYTES_PER_PART)
    }

    pub fn spend_pattern(&mut self, bytes: usize) -> Result<(), Fault> {
        self.spend(1 + bytes / PATTERN_BYTES_PER_PART)
    }

    /// Fails once the time is up, or nobody waits for the result.
    pub fn check_time(&self) -> Result<(), Fault> {
        if Instant::now() > self.deadline || self.interest.has_ended() { Err(Fault::TooSlow) } else { Ok(()) }
    }
}

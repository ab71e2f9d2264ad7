//! What a tool syntax tells the parser.

use super::Events;
use crate::chat::Tool;

/// After an opener comes a JSON call, a list of them, or `body_tag`.
#[derive(Clone, Copy)]
pub struct CallMarkup {
    /// The texts that start a call.
    pub openers: &'static [&'static str],
    /// Those of them that are never shown, even if no call follows or there are no tools.
    pub hidden: &'static [&'static str],
    /// What is left of a call's markup after its body.
    pub closers: &'static [&'static str],
    pub untagged: Untagged,
    /// Starts a body that is not JSON, which `body_reader` reads.
    pub body_tag: &'static str,
    pub body_reader: fn() -> Box<dyn CallReader>,
}

/// Whether JSON at the start of an answer may be a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Untagged {
    Never,
    /// An object may.
    Usual,
    /// An object or a list may, except under a grammar, which such a call would escape.
    Tolerated,
}

/// Reads one call, a character at a time.
pub trait CallReader: Send + Sync {
    fn is_named(&self) -> bool;
    fn push(&mut self, character: char, tools: &[Tool], out: &mut Events) -> Progress;
    /// The model has stopped.
    fn finish(&mut self, out: &mut Events);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    More,
    Done,
    /// The character does not belong to a call, which ends before it.
    Broken,
}

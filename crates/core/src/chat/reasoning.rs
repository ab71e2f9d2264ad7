//! The markers that a model puts around its reasoning. Each template has its own.

#[derive(Debug, Clone, Copy)]
pub(super) struct ReasoningMarkers {
    pub start: &'static str,
    pub end: &'static str,
    /// Ends the reasoning as the model would, with the line breaks around `end`.
    pub closing: &'static str,
}

/// The first is the usual one.
pub(super) const KNOWN: &[ReasoningMarkers] =
    &[ReasoningMarkers { start: "<think>", end: "</think>", closing: "\n</think>\n\n" }];

impl ReasoningMarkers {
    pub fn of_template(source: &str) -> Option<Self> {
        KNOWN.iter().find(|markers| source.contains(markers.start) || source.contains(markers.end)).copied()
    }
}

impl Default for ReasoningMarkers {
    fn default() -> Self {
        KNOWN[0]
    }
}

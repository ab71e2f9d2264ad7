//! Finds markers in text that arrives a character at a time.

#[derive(Default)]
pub struct Scanner {
    /// The end of the text so far, while it may be the start of a marker.
    held: String,
}

impl Scanner {
    /// Returns the text that is now known to be no marker, and the marker that follows it, if one is complete.
    pub fn push<'m, M: AsRef<str>>(&mut self, character: char, markers: &'m [M]) -> (String, Option<&'m M>) {
        self.held.push(character);
        let complete = markers.iter().filter(|marker| self.held.ends_with(marker.as_ref()));
        if let Some(found) = complete.max_by_key(|marker| marker.as_ref().len()) {
            self.held.truncate(self.held.len() - found.as_ref().len());
            return (self.take(), Some(found));
        }
        let may_start = |&at: &usize| markers.iter().any(|marker| marker.as_ref().starts_with(&self.held[at..]));
        let keep_from = self.held.char_indices().map(|(at, _)| at).find(may_start).unwrap_or(self.held.len());
        (self.held.drain(..keep_from).collect(), None)
    }

    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

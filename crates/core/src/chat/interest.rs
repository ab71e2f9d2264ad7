//! Lets long work on a request notice that its client has left.

use std::sync::{Arc, Weak};

/// The default never ends.
#[derive(Clone, Default)]
pub struct Interest(Option<Weak<()>>);

impl Interest {
    /// The interest lasts until the first of the two is dropped.
    pub fn new() -> (Arc<()>, Self) {
        let waiter = Arc::new(());
        let interest = Self(Some(Arc::downgrade(&waiter)));
        (waiter, interest)
    }

    pub fn has_ended(&self) -> bool {
        self.0.as_ref().is_some_and(|waiter| waiter.strong_count() == 0)
    }
}

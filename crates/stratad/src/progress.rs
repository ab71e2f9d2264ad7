//! What a load is doing now: one value, shown in the log, the bar, `STATUS=` and the status.

use std::io::{self, IsTerminal};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use strata_core::protocol::engine::Progress;
use strata_core::system::terminal::describe;
use tokio::sync::watch;

const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Shows the latest report of a [`Reporter`] that still exists, so no progress outlives its work.
#[derive(Clone, Default)]
pub struct Meter(watch::Sender<Weak<Progress>>);

pub struct Reporter {
    meter: Meter,
    latest: Option<Arc<Progress>>,
    logged: Instant,
}

impl Meter {
    pub fn reporter(&self) -> Reporter {
        Reporter { meter: self.clone(), latest: None, logged: Instant::now() }
    }

    pub fn read(&self) -> Option<Progress> {
        self.0.borrow().upgrade().as_deref().cloned()
    }
}

impl Reporter {
    pub fn report(&mut self, progress: Progress) {
        let new_stage = self.latest.as_ref().is_none_or(|latest| latest.stage != progress.stage);
        let measured = progress.total_bytes > 0;
        if new_stage || (measured && self.logged.elapsed() > LOG_INTERVAL && !io::stderr().is_terminal()) {
            tracing::info!("{}", describe(&progress));
            self.logged = Instant::now();
        }
        self.meter.0.send_replace(Arc::downgrade(self.latest.insert(Arc::new(progress))));
    }

    /// A step with nothing to count.
    pub fn stage(&mut self, stage: &str) {
        self.report(Progress { stage: stage.into(), done_bytes: 0, total_bytes: 0 });
    }
}

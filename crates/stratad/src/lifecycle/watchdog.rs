//! Telling a hung engine from a slow one.

use std::time::Duration;

use strata_core::protocol::engine::{FromEngine, HEARTBEAT_INTERVAL};

/// Time is counted in the supervisor's ticks, so a daemon that was itself suspended does not blame its engine.
#[derive(Default)]
pub struct Watchdog {
    greeted: bool,
    work_done: u64,
    silent: Duration,
    stalled: Duration,
}

impl Watchdog {
    pub fn heard(&mut self, message: &FromEngine) {
        self.greeted = true;
        self.silent = Duration::ZERO;
        let moved = match message {
            FromEngine::Heartbeat(beat) => std::mem::replace(&mut self.work_done, beat.work_done) != beat.work_done,
            _ => true,
        };
        if moved {
            self.stalled = Duration::ZERO;
        }
    }

    /// How the engine hangs, if it does.
    pub fn tick(&mut self, tick: Duration, has_work: bool, hang_timeout: Duration) -> Option<String> {
        if hang_timeout.is_zero() {
            return None;
        }
        self.silent += tick;
        self.stalled = if has_work { self.stalled + tick } else { Duration::ZERO };
        // Heartbeats come whatever the engine computes, so their absence needs less patience.
        let silence = (hang_timeout / 4).max(3 * HEARTBEAT_INTERVAL);
        let (symptom, limit) = if self.greeted && self.silent > silence {
            ("sent no heartbeat", silence)
        } else if self.stalled > hang_timeout.max(2 * HEARTBEAT_INTERVAL) {
            ("made no progress", self.stalled)
        } else {
            return None;
        };
        let advice = "if this machine is only very slow, raise --hang-timeout";
        Some(format!("the engine hung: it {symptom} for {} s, and was killed; {advice}", limit.as_secs()))
    }
}

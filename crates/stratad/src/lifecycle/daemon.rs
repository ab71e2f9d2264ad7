//! What belongs to the process and not to an engine: signals, the service manager, and the exit.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use strata_core::protocol::admin::{State, Status};
use strata_core::system::terminal::describe;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};

use super::Handle;
use super::announcer::{Announcer, Notice};
use super::notify::Notifier;
use super::supervisor::{Supervisor, TICK};
use crate::setup::Setup;
use crate::welcome;

pub struct Daemon {
    supervisor: Supervisor,
    announcer: Announcer,
    notifier: Notifier,
    address: SocketAddr,
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
    /// From the admin API.
    stops: mpsc::UnboundedReceiver<()>,
}

impl Daemon {
    /// From here on, signals are the daemon's.
    pub fn new(setup: Arc<Setup>, address: SocketAddr) -> io::Result<(Self, Handle)> {
        let (stop, stops) = mpsc::unbounded_channel();
        let (supervisor, handle) = Supervisor::new(setup, address, stop);
        let daemon = Self {
            supervisor,
            announcer: Announcer::default(),
            notifier: Notifier::from_environment(),
            address,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
            stops,
        };
        Ok((daemon, handle))
    }

    /// Returns when no engine exists and none ever will, with whether that was asked for. Run it on the main thread.
    pub async fn run(mut self) -> bool {
        self.supervisor.start();
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let engines = [self.supervisor.summary()];
            let exit = self.announcer.exit(&engines);
            if let Some(status) = self.supervisor.take_status() {
                self.notifier.status(status_line(&status, exit == Some(false)));
            }
            for notice in self.announcer.update(&engines) {
                self.announce(notice);
            }
            if let Some(success) = exit {
                self.notifier.flush();
                return success;
            }
            tokio::select! {
                _ = self.terminate.recv() => self.stop(),
                _ = self.interrupt.recv() => self.stop(),
                Some(()) = self.stops.recv() => self.stop(),
                _ = self.hangup.recv() => self.supervisor.reload(),
                () = self.supervisor.handle_next_event() => {}
                _ = ticks.tick() => {
                    self.supervisor.tick();
                    self.notifier.tick(self.announcer.owes_ready());
                }
            }
        }
    }

    fn stop(&mut self) {
        if let Some(notice) = self.announcer.stop() {
            self.announce(notice);
        }
        self.supervisor.stop();
    }

    fn announce(&self, notice: Notice) {
        match notice {
            Notice::Ready => welcome::greet(self.address, self.supervisor.settings()),
            Notice::Reloading => tracing::info!("reloading"),
            Notice::Stopping => tracing::info!("stopping"),
        }
        self.notifier.notice(notice);
    }
}

/// What `systemctl status` shows.
fn status_line(status: &Status, has_failed_to_start: bool) -> String {
    let state = status.state.name();
    match (&status.progress, &status.last_error) {
        (_, Some(error)) if status.state == State::Failed || has_failed_to_start => format!("failed: {error}"),
        (Some(progress), _) => format!("{state}: {}", describe(progress)),
        (None, _) => format!("{state}: {} on {}", status.model, status.address),
    }
}

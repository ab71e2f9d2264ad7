//! What belongs to the process and not to an engine: the set of models, signals, the service manager, and the exit.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::select_all;
use strata_core::protocol::admin::{State, Status};
use strata_core::system::terminal::describe;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{MissedTickBehavior, interval};

use super::announcer::{Announcer, Notice};
use super::handle::Pending;
use super::machine::Summary;
use super::models::{Models, Roster};
use super::notify::Notifier;
use super::reloads::{Change, Order, Reloads};
use super::supervisor::{Supervisor, TICK};
use crate::error::ApiError;
use crate::setup::{Lineup, Setup};
use crate::welcome;

pub struct Daemon {
    lineup: Lineup,
    /// As at the start.
    lazy: bool,
    /// One for each of the lineup's setups, and those that are leaving, in no order.
    supervisors: Vec<Supervisor>,
    pub models: Models,
    roster: watch::Sender<Roster>,
    reloads: Reloads,
    /// After a stop, or because the first load has failed.
    is_ending: bool,
    announcer: Announcer,
    notifier: Notifier,
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
    stops: mpsc::UnboundedReceiver<()>,
    orders: mpsc::UnboundedReceiver<Order>,
}

impl Daemon {
    /// From here on, signals are the daemon's.
    pub fn new(lineup: Lineup, address: SocketAddr) -> io::Result<Self> {
        let (stop, stops) = mpsc::unbounded_channel();
        let (order, orders) = mpsc::unbounded_channel();
        let settings = lineup.settings.clone();
        let lazy = settings.lazy;
        let (roster, viewer) =
            watch::channel(Roster { settings, served: Vec::new(), default: None, all: Vec::new(), is_stopping: false });
        let models =
            Models { roster: viewer, orders: order, stop, turn: Arc::default(), scanned: Arc::default(), address };
        let mut daemon = Self {
            lineup,
            lazy,
            supervisors: Vec::new(),
            models,
            roster,
            reloads: Reloads::default(),
            is_ending: false,
            announcer: Announcer::default(),
            notifier: Notifier::from_environment(),
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
            stops,
            orders,
        };
        for (index, setup) in daemon.lineup.setups.clone().into_iter().enumerate() {
            daemon.add(setup, daemon.is_lazy(index));
        }
        daemon.publish();
        Ok(daemon)
    }

    /// Returns when no engine exists and none ever will, with whether that was asked for. Run it on the main thread.
    pub async fn run(mut self) -> bool {
        for supervisor in &mut self.supervisors {
            supervisor.start();
        }
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if let Some(success) = self.report() {
                self.notifier.flush();
                return success;
            }
            tokio::select! {
                _ = self.terminate.recv() => self.stop(),
                _ = self.interrupt.recv() => self.stop(),
                Some(()) = self.stops.recv() => self.stop(),
                _ = self.hangup.recv() => {
                    let (reply, _) = oneshot::channel();
                    self.take(Order { change: Change::Reload { switch: None }, force: false, reply });
                }
                Some(order) = self.orders.recv() => self.take(order),
                (order, checked) = self.reloads.next(&self.lineup, self.models.address) => self.carry_out(order, checked),
                () = handle_next_event(&mut self.supervisors) => self.tidy(),
                _ = ticks.tick() => {
                    self.supervisors.iter_mut().for_each(Supervisor::tick);
                    self.notifier.tick(self.announcer.owes_ready());
                }
            }
        }
    }

    /// Tells the service manager what has changed. Returns the exit, if it is time.
    fn report(&mut self) -> Option<bool> {
        let own = Summary { has_started: true, is_reloading: self.reloads.is_reloading(), has_ended: self.is_ending };
        let engines = Vec::from_iter(self.supervisors.iter().map(Supervisor::summary).chain([own]));
        let exit = self.announcer.exit(&engines);
        let mut has_changed = self.supervisors.is_empty();
        for supervisor in &mut self.supervisors {
            has_changed |= supervisor.take_change();
        }
        if has_changed {
            self.notifier.status(status_line(&self.models.status(), exit == Some(false)));
        }
        for notice in self.announcer.update(&engines) {
            self.announce(notice);
        }
        exit
    }

    fn is_lazy(&self, index: usize) -> bool {
        self.lazy || self.lineup.default != Some(index)
    }

    fn add(&mut self, setup: Arc<Setup>, lazy: bool) {
        if lazy {
            tokio::spawn(look_ahead(setup.clone()));
        }
        self.supervisors.push(Supervisor::new(setup, self.models.clone(), lazy));
    }

    fn take(&mut self, order: Order) {
        // One that is dropped tells its asker of the stop.
        if !self.is_ending {
            self.reloads.orders.push_back(order);
        }
    }

    fn carry_out(&mut self, Order { change, force, reply }: Order, checked: Result<Lineup, String>) {
        let answer = match (checked, change) {
            (Ok(lineup), change) => {
                Ok(self.replace(lineup, force, matches!(change, Change::Reload { switch: Some(_) })))
            }
            (Err(_), Change::Rescan) => Ok(Vec::new()),
            (Err(cause), Change::Reload { .. }) => {
                let message = format!("the reload was refused, and nothing has changed: {cause}");
                tracing::error!("{message}");
                let default = self.lineup.default.map(|index| self.lineup.setups[index].clone());
                if let Some(supervisor) = default.and_then(|setup| self.supervisor_for(&setup)) {
                    supervisor.note_refused_reload(message.clone());
                }
                Err(ApiError::Conflict { code: "bad_config", message })
            }
        };
        let _asker_gone = reply.send(answer);
    }

    fn replace(&mut self, lineup: Lineup, force: bool, load: bool) -> Vec<Pending> {
        self.lineup = lineup;
        let setups = self.lineup.setups.clone();
        let mut pending = Vec::new();
        for supervisor in &mut self.supervisors {
            if supervisor.setup().is_some_and(|old| !setups.iter().any(|new| new.replaces(old))) {
                pending.push(supervisor.leave(force));
            }
        }
        for (index, setup) in setups.into_iter().enumerate() {
            let lazy = self.is_lazy(index);
            let is_new = self.supervisor_for(&setup).is_none();
            if is_new {
                // As a lazy one, so that a failure of its first load does not end the daemon.
                self.add(setup.clone(), true);
            }
            let supervisor = self.supervisor_for(&setup).expect("each has one");
            if is_new || supervisor.setup().is_some_and(|old| !Arc::ptr_eq(old, &setup)) {
                pending.push(supervisor.reload(setup, lazy, force, load || (is_new && !lazy)));
            }
        }
        self.tidy();
        self.publish();
        pending
    }

    fn supervisor_for(&mut self, setup: &Setup) -> Option<&mut Supervisor> {
        self.supervisors.iter_mut().find(|supervisor| supervisor.setup().is_some_and(|own| setup.replaces(own)))
    }

    /// Call after a supervisor's event.
    fn tidy(&mut self) {
        if self.supervisors.iter().any(Supervisor::has_left) {
            self.supervisors.retain(|supervisor| !supervisor.has_left());
            self.publish();
        }
        if !self.is_ending && self.supervisors.iter().any(|supervisor| supervisor.summary().has_ended) {
            self.end();
        }
    }

    fn publish(&mut self) {
        let mut served = Vec::new();
        for setup in self.lineup.setups.clone() {
            served.push(self.supervisor_for(&setup).expect("each has one").handle.clone());
        }
        self.roster.send_replace(Roster {
            settings: self.lineup.settings.clone(),
            served,
            default: self.lineup.default,
            all: self.supervisors.iter().map(|supervisor| supervisor.handle.clone()).collect(),
            is_stopping: self.is_ending,
        });
    }

    fn stop(&mut self) {
        if let Some(notice) = self.announcer.stop() {
            self.announce(notice);
        }
        self.end();
    }

    /// A second call kills the engines.
    fn end(&mut self) {
        self.is_ending = true;
        self.reloads = Reloads::default();
        self.supervisors.iter_mut().for_each(Supervisor::stop);
        self.publish();
    }

    fn announce(&self, notice: Notice) {
        match notice {
            Notice::Ready => welcome::greet(self.models.address, &self.lineup),
            Notice::Reloading => tracing::info!("reloading"),
            Notice::Stopping => tracing::info!("stopping"),
        }
        self.notifier.notice(notice);
    }
}

/// Nothing is lost if this is dropped before it resolves.
async fn handle_next_event(supervisors: &mut [Supervisor]) {
    if supervisors.is_empty() {
        return std::future::pending().await;
    }
    // The first that has an event wins, so each is first in turn.
    supervisors.rotate_left(1);
    select_all(supervisors.iter_mut().map(|supervisor| Box::pin(supervisor.handle_next_event()))).await;
}

/// Without an engine, `/health` still wants the model's context length, and its owner an early word of a wrong name.
/// Of several, none is downloaded before it is asked for.
async fn look_ahead(setup: Arc<Setup>) {
    if setup.settings.has_several {
        if setup.outline().await.is_none() {
            tracing::info!("{}not on disk yet, or not a model that can run", setup.settings.label());
        }
    } else if let Err(problem) = setup.model().await {
        tracing::warn!("the model will not load as things are: {problem}");
    }
}

/// What `systemctl status` shows.
fn status_line(status: &Status, has_failed_to_start: bool) -> String {
    let state = status.state.name();
    let address = &status.address;
    match (&status.progress, &status.last_error) {
        (_, Some(error)) if status.state == State::Failed || has_failed_to_start => format!("failed: {error}"),
        (Some(progress), _) => format!("{state}: {}", describe(progress)),
        (None, _) if status.models.is_empty() && !status.model.is_empty() => {
            format!("{state}: {} on {address}", status.model)
        }
        (None, _) => {
            let loaded = status.models.values().filter(|model| model.state == State::Ready).count();
            format!("{state}: {loaded} of {} models loaded, on {address}", status.models.len())
        }
    }
}

//! The rules of one engine's life, as a pure function from events to actions. The supervisor carries the actions out.
//!
//! An event first moves the phase. Then the queue of waiters is read from its front, to see what they need next.
//! Events that cannot happen in a phase are listed all the same, so that a new phase or event forces a decision.

mod events;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

pub use events::{Action, Answer, Event, Id, Reason, Summary, Timer, Want};
use strata_core::protocol::admin::State;

/// A start that took longer than this to fail is not tried again at once.
const SLOW_START: Duration = Duration::from_secs(5);
/// An engine that served this long is not part of a crash loop.
const STEADY_RUN: Duration = Duration::from_secs(60);
/// Backoff stops growing here.
const MAX_SETBACKS: u8 = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Phase {
    Unloaded,
    Admitting,
    Starting,
    Ready,
    /// The engine finishes its jobs and gets no new ones.
    Draining,
    Ending {
        why: End,
        killed: bool,
    },
    /// A signal that ended the engine may be on its way to the daemon too, so nothing starts for a moment.
    Holding {
        mid_load: bool,
    },
    Failed(Pause),
    Stopping {
        killed: bool,
    },
    Stopped,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum End {
    Retired,
    LoadAbandoned,
    GaveUpGpu,
    LoadBroke,
    Crashed,
}

/// What keeps a request from trying another start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Pause {
    None,
    /// Requests wait.
    CrashLoop,
    /// Requests are refused.
    SlowFailure,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Machine {
    phase: Phase,
    lazy: bool,
    /// In order of arrival.
    waiters: VecDeque<(Id, Want)>,
    busy: bool,
    /// It has been ready or unloaded. Until then a failed start is final.
    has_started: bool,
    /// A signal has ended a load since the last one that succeeded.
    interrupted: bool,
    crashes: u8,
    retries: u8,
}

impl Machine {
    pub fn start(lazy: bool) -> (Self, Vec<Action>) {
        let mut machine = Self {
            phase: Phase::Unloaded,
            lazy,
            waiters: VecDeque::new(),
            busy: false,
            has_started: lazy,
            interrupted: false,
            crashes: 0,
            retries: 0,
        };
        let mut actions = Vec::new();
        if !lazy {
            machine.admit(&mut actions);
        }
        (machine, actions)
    }

    pub fn step(&mut self, event: Event) -> Vec<Action> {
        let mut actions = Vec::new();
        let out = &mut actions;
        match event {
            Event::Ask(id, want) => self.ask(id, want, out),
            Event::Withdraw(id) => self.waiters.retain(|&(waiter, want)| waiter != id || is_reload(want)),
            Event::Admitted if self.phase == Phase::Admitting => self.enter(Phase::Starting, Action::Spawn, out),
            Event::StartFailed { after } if self.is_loading() => self.fail_start(after > SLOW_START, out),
            Event::EngineReady if self.phase == Phase::Starting => {
                self.phase = Phase::Ready;
                self.interrupted = false;
                self.retries = 0;
                self.answer(self.waiters.len(), is_reload, Answer::Done, out);
            }
            Event::GaveUpGpu if self.phase == Phase::Starting => {
                self.enter(Phase::Ending { why: End::GaveUpGpu, killed: true }, Action::Kill, out);
            }
            Event::Admitted | Event::StartFailed { .. } | Event::EngineReady | Event::GaveUpGpu => {}
            Event::EngineBroke => self.broke(out),
            Event::EngineExited { signalled, after } => self.exited(signalled, after, out),
            Event::Idle => self.busy = false,
            Event::Timer => self.expired(out),
            Event::Stop => self.stop(out),
        }
        self.advance(out);
        self.has_started |= matches!(self.state(), State::Ready | State::Unloaded);
        actions
    }

    /// Whether only a request brings the engine back after a failure. Call it before an event.
    pub fn set_lazy(&mut self, lazy: bool) {
        self.lazy = lazy;
    }

    pub fn state(&self) -> State {
        match self.phase {
            Phase::Unloaded => State::Unloaded,
            Phase::Ready => State::Ready,
            // On the way from `ready` to `unloaded` a balancer must not see the server as down.
            Phase::Draining | Phase::Ending { why: End::Retired, .. } if !self.any(needs_engine) => State::Ready,
            Phase::Draining | Phase::Ending { why: End::Retired | End::LoadAbandoned, .. } => State::Loading,
            Phase::Admitting | Phase::Starting | Phase::Ending { why: End::GaveUpGpu, .. } => State::Loading,
            Phase::Ending { why: End::LoadBroke | End::Crashed, .. } => State::Failed,
            Phase::Holding { .. } | Phase::Failed(_) => State::Failed,
            Phase::Stopping { .. } | Phase::Stopped => State::Stopping,
        }
    }

    /// Admission has deadlines of its own, and a running engine is watched for hangs.
    pub fn timer(&self) -> Option<Timer> {
        match self.phase {
            Phase::Ready => (!self.busy).then_some(Timer::Idle),
            Phase::Draining => Some(Timer::Drain),
            Phase::Ending { killed: false, .. } | Phase::Stopping { killed: false } => Some(Timer::Terminate),
            Phase::Ending { killed: true, .. } => self.any(|_| true).then_some(Timer::Reap),
            Phase::Holding { .. } => Some(Timer::Hold),
            Phase::Failed(Pause::CrashLoop) => Some(Timer::Backoff { setbacks: self.crashes - 2 }),
            Phase::Failed(Pause::None) if self.lazy => None,
            Phase::Failed(_) => Some(Timer::Backoff { setbacks: self.retries }),
            Phase::Unloaded | Phase::Admitting | Phase::Starting => None,
            Phase::Stopping { killed: true } | Phase::Stopped => None,
        }
    }

    /// A `Serve` was granted, and `Idle` has not followed.
    pub fn is_busy(&self) -> bool {
        self.busy
    }

    pub fn is_backing_off(&self) -> bool {
        self.phase == Phase::Failed(Pause::SlowFailure)
    }

    pub fn summary(&self) -> Summary {
        Summary {
            has_started: self.has_started,
            is_reloading: self.any(is_reload),
            has_ended: self.phase == Phase::Stopped,
        }
    }

    fn is_loading(&self) -> bool {
        matches!(self.phase, Phase::Admitting | Phase::Starting)
    }

    fn ask(&mut self, id: Id, want: Want, out: &mut Vec<Action>) {
        if self.state() == State::Stopping {
            out.push(Action::Answer(id, Answer::Stopping));
        } else if matches!(want, Want::Reload { load: false, .. }) && self.phase == Phase::Unloaded {
            out.push(Action::Answer(id, Answer::Done));
        } else {
            self.waiters.push_back((id, want));
            if is_reload(want) {
                self.abandon_load(out);
            }
        }
    }

    fn broke(&mut self, out: &mut Vec<Action>) {
        match self.phase {
            Phase::Starting => self.enter(Phase::Ending { why: End::LoadBroke, killed: true }, Action::Kill, out),
            Phase::Ready | Phase::Draining => {
                self.end_jobs(Reason::Crash, out);
                self.enter(Phase::Ending { why: End::Crashed, killed: true }, Action::Kill, out);
            }
            Phase::Ending { .. } | Phase::Stopping { .. } => {}
            Phase::Unloaded | Phase::Admitting | Phase::Holding { .. } | Phase::Failed(_) | Phase::Stopped => {}
        }
    }

    fn exited(&mut self, signalled: bool, after: Duration, out: &mut Vec<Action>) {
        match self.phase {
            Phase::Starting if signalled => self.phase = Phase::Holding { mid_load: true },
            Phase::Starting | Phase::Ending { why: End::LoadBroke, .. } => self.fail_start(after > SLOW_START, out),
            Phase::Ready | Phase::Draining | Phase::Ending { why: End::Crashed, .. } => {
                self.end_jobs(Reason::Crash, out);
                self.crashes = if after > STEADY_RUN { 1 } else { MAX_SETBACKS.min(self.crashes + 1) };
                self.phase = Phase::Holding { mid_load: false };
            }
            Phase::Ending { why: End::Retired | End::LoadAbandoned, .. } => {
                self.phase = Phase::Unloaded;
                self.crashes = 0;
            }
            Phase::Ending { why: End::GaveUpGpu, .. } => self.admit(out),
            Phase::Stopping { .. } => self.phase = Phase::Stopped,
            Phase::Unloaded | Phase::Admitting | Phase::Holding { .. } | Phase::Failed(_) | Phase::Stopped => {}
        }
    }

    fn expired(&mut self, out: &mut Vec<Action>) {
        match self.phase {
            Phase::Ready | Phase::Draining => self.retire(out),
            Phase::Ending { why, killed: false } => self.enter(Phase::Ending { why, killed: true }, Action::Kill, out),
            Phase::Ending { killed: true, .. } => self.answer(self.waiters.len(), |_| true, Answer::Stuck, out),
            Phase::Stopping { .. } => self.stop(out),
            // Waiters sit through one interrupted load, not through an OOM kill at every try.
            Phase::Holding { mid_load: true } if self.interrupted || !self.has_started => self.fail_start(true, out),
            Phase::Holding { mid_load: false } if self.crashes > 1 => self.phase = Phase::Failed(Pause::CrashLoop),
            Phase::Holding { mid_load } => {
                self.interrupted = mid_load;
                self.resume(out);
            }
            Phase::Failed(_) => {
                self.retries = MAX_SETBACKS.min(self.retries + 1);
                self.resume(out);
            }
            Phase::Unloaded | Phase::Admitting | Phase::Starting | Phase::Stopped => {}
        }
    }

    fn stop(&mut self, out: &mut Vec<Action>) {
        if self.state() != State::Stopping {
            self.end_jobs(Reason::Stop, out);
            self.answer_everyone(Answer::Stopping, out);
        }
        match self.phase {
            Phase::Unloaded | Phase::Admitting | Phase::Holding { .. } | Phase::Failed(_) => {
                self.abandon_load(out);
                self.phase = Phase::Stopped;
            }
            Phase::Starting | Phase::Ready | Phase::Draining => {
                self.enter(Phase::Stopping { killed: false }, Action::Terminate, out);
            }
            Phase::Ending { killed, .. } => self.phase = Phase::Stopping { killed },
            Phase::Stopping { killed: false } => self.enter(Phase::Stopping { killed: true }, Action::Kill, out),
            Phase::Stopping { killed: true } | Phase::Stopped => {}
        }
    }

    /// Does what the waiters at the front of the queue need.
    fn advance(&mut self, out: &mut Vec<Action>) {
        match self.phase {
            Phase::Ready | Phase::Draining => {
                let ahead = self.waiters.iter().position(|&(_, want)| is_unload(want));
                if !self.any(is_reload) {
                    let ahead = ahead.unwrap_or(self.waiters.len());
                    self.busy |= self.waiters.range(..ahead).any(|&(_, want)| want == Want::Serve);
                    self.answer(ahead, |_| true, Answer::Done, out);
                }
                if self.waiters.is_empty() {
                    self.phase = Phase::Ready;
                } else if self.busy && !self.any(is_forced) {
                    self.phase = Phase::Draining;
                } else {
                    self.retire(out);
                }
            }
            Phase::Unloaded | Phase::Admitting | Phase::Starting | Phase::Failed(_) => {
                if self.is_backing_off() && !self.any(is_order) {
                    self.answer(self.waiters.len(), needs_engine, Answer::StartFailed, out);
                }
                while let Some(ahead) = self.due_unload() {
                    self.answer(ahead, |_| true, Answer::Unloaded, out);
                    self.abandon_load(out);
                    if matches!(self.phase, Phase::Ending { .. }) {
                        return;
                    }
                    self.phase = Phase::Unloaded;
                    self.answer(1, is_unload, Answer::Done, out);
                }
                let paused = self.phase == Phase::Failed(Pause::CrashLoop) && !self.any(is_order);
                if self.any(needs_engine) && !self.is_loading() && !paused {
                    self.admit(out);
                }
            }
            Phase::Ending { .. } | Phase::Holding { .. } | Phase::Stopping { .. } | Phase::Stopped => {}
        }
    }

    /// The place of an unload that need not wait for requests that came before it.
    fn due_unload(&self) -> Option<usize> {
        let mut requests_ahead = false;
        self.waiters.iter().position(|&(_, want)| {
            requests_ahead |= want == Want::Serve;
            is_unload(want) && (is_forced(want) || !requests_ahead)
        })
    }

    fn admit(&mut self, out: &mut Vec<Action>) {
        self.enter(Phase::Admitting, Action::Admit, out);
    }

    /// A pause after a failure is over.
    fn resume(&mut self, out: &mut Vec<Action>) {
        self.phase = Phase::Failed(Pause::None);
        if !self.lazy && self.due_unload().is_none() {
            self.admit(out);
        }
    }

    fn abandon_load(&mut self, out: &mut Vec<Action>) {
        if self.phase == Phase::Admitting {
            self.enter(Phase::Unloaded, Action::AbandonAdmission, out);
        } else if self.phase == Phase::Starting {
            self.enter(Phase::Ending { why: End::LoadAbandoned, killed: false }, Action::Terminate, out);
        }
    }

    fn fail_start(&mut self, slow: bool, out: &mut Vec<Action>) {
        self.answer(self.waiters.len(), needs_engine, Answer::StartFailed, out);
        if self.has_started {
            self.phase = Phase::Failed(if slow { Pause::SlowFailure } else { Pause::None });
        } else {
            self.answer_everyone(Answer::Stopping, out);
            self.phase = Phase::Stopped;
        }
    }

    fn retire(&mut self, out: &mut Vec<Action>) {
        self.end_jobs(Reason::Forced, out);
        self.enter(Phase::Ending { why: End::Retired, killed: false }, Action::Terminate, out);
    }

    fn end_jobs(&mut self, reason: Reason, out: &mut Vec<Action>) {
        if self.busy {
            self.busy = false;
            out.push(Action::EndJobs(reason));
        }
    }

    fn enter(&mut self, phase: Phase, action: Action, out: &mut Vec<Action>) {
        self.phase = phase;
        out.push(action);
    }

    /// Answers those of the `first` waiters who want `which`. No waiter leaves the queue unanswered but by withdrawing.
    fn answer(&mut self, first: usize, which: fn(Want) -> bool, answer: Answer, out: &mut Vec<Action>) {
        let mut place = 0;
        self.waiters.retain(|&(id, want)| {
            place += 1;
            let answered = place <= first && which(want);
            if answered {
                out.push(Action::Answer(id, answer));
            }
            !answered
        });
    }

    fn answer_everyone(&mut self, answer: Answer, out: &mut Vec<Action>) {
        self.answer(self.waiters.len(), |_| true, answer, out);
    }

    fn any(&self, which: fn(Want) -> bool) -> bool {
        self.waiters.iter().any(|&(_, want)| which(want))
    }
}

fn is_reload(want: Want) -> bool {
    matches!(want, Want::Reload { .. })
}

fn is_unload(want: Want) -> bool {
    matches!(want, Want::Unload { .. })
}

fn is_forced(want: Want) -> bool {
    matches!(want, Want::Unload { force: true } | Want::Reload { force: true, .. })
}

fn needs_engine(want: Want) -> bool {
    !is_unload(want)
}

/// An administrator asked for the start.
fn is_order(want: Want) -> bool {
    want == Want::Load || is_reload(want)
}

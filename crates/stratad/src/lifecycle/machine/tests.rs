//! Plays every order of events against a model of the world, which checks each action as it comes.

use std::collections::{BTreeMap, HashSet};

use super::*;
use crate::lifecycle::announcer::{Announcer, Notice};

const QUICK: Duration = Duration::ZERO;
const LONG: Duration = Duration::from_secs(3600);
const WANTS: [Want; 7] = [
    Want::Serve,
    Want::Load,
    Want::Unload { force: false },
    Want::Unload { force: true },
    Want::Reload { force: false, load: false },
    Want::Reload { force: true, load: false },
    Want::Reload { force: false, load: true },
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Engine {
    ready: bool,
    signalled: bool,
    /// Started before the latest reload.
    outdated: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct World {
    machine: Machine,
    announcer: Announcer,
    engine: Option<Engine>,
    admitting: bool,
    jobs: bool,
    unanswered: BTreeMap<Id, Want>,
    /// An engine died of its own accord, and no timer has run out since.
    hold: bool,
    ready_sent: bool,
    reloading_sent: bool,
    stop_asked: bool,
    stopping_sent: bool,
    exited: bool,
}

impl World {
    fn new(lazy: bool) -> Self {
        let (machine, actions) = Machine::start(lazy);
        let mut world = Self {
            machine,
            announcer: Announcer::default(),
            engine: None,
            admitting: false,
            jobs: false,
            unanswered: BTreeMap::new(),
            hold: false,
            ready_sent: false,
            reloading_sent: false,
            stop_asked: false,
            stopping_sent: false,
            exited: false,
        };
        for action in actions {
            world.perform(action);
        }
        world.announce();
        world
    }

    /// All that can happen next, while no more than `crowd` wait at once.
    fn events(&self, crowd: usize) -> Vec<Event> {
        let mut events = vec![Event::Stop];
        if self.unanswered.len() < crowd {
            let id = (0..).find(|id| !self.unanswered.contains_key(id)).unwrap();
            events.extend(WANTS.map(|want| Event::Ask(id, want)));
        }
        events.extend(self.unanswered.keys().map(|&id| Event::Withdraw(id)));
        if self.admitting {
            events.extend([Event::Admitted, Event::StartFailed { after: QUICK }, Event::StartFailed { after: LONG }]);
        }
        if let Some(engine) = self.engine {
            events.push(Event::EngineBroke);
            if !engine.ready {
                events.extend([Event::EngineReady, Event::GaveUpGpu]);
            }
            // The program could not be run.
            events.extend((!engine.ready && !engine.signalled).then_some(Event::StartFailed { after: QUICK }));
            for signalled in [false, true] {
                events.extend([QUICK, LONG].map(|after| Event::EngineExited { signalled, after }));
            }
        }
        events.extend(self.jobs.then_some(Event::Idle));
        events.extend(self.machine.timer().map(|_| Event::Timer));
        events
    }

    fn apply(&mut self, event: Event) -> Vec<Action> {
        match event {
            Event::Ask(id, want) => {
                assert!(self.unanswered.insert(id, want).is_none());
                if let Some(engine) = &mut self.engine {
                    engine.outdated |= is_reload(want);
                }
            }
            Event::Withdraw(id) => self.unanswered.retain(|&waiter, &mut want| waiter != id || is_reload(want)),
            Event::Admitted => self.admitting = false,
            Event::StartFailed { .. } => {
                self.admitting = false;
                self.engine = None;
            }
            Event::EngineReady => self.engine.as_mut().unwrap().ready = true,
            Event::EngineExited { signalled, .. } => {
                let engine = self.engine.take().unwrap();
                self.hold = !engine.signalled && (engine.ready || signalled);
            }
            Event::Idle => self.jobs = false,
            Event::Timer => self.hold = false,
            Event::Stop => {
                self.stop_asked = true;
                if let Some(notice) = self.announcer.stop() {
                    self.hear(notice);
                }
            }
            Event::EngineBroke | Event::GaveUpGpu => {}
        }
        let actions = self.machine.step(event);
        for &action in actions.iter() {
            self.perform(action);
        }
        self.announce();
        self.check_what_others_see();
        actions
    }

    fn serving(&self) -> bool {
        self.engine == Some(Engine { ready: true, signalled: false, outdated: false })
    }

    fn perform(&mut self, action: Action) {
        assert!(!self.exited, "{action:?} after the exit");
        match action {
            Action::Answer(id, answer) => {
                let want = self.unanswered.remove(&id).expect("answered twice");
                assert!(!self.stop_asked || answer == Answer::Stopping);
                match (answer, want) {
                    (Answer::Done, Want::Unload { .. }) => assert!(self.engine.is_none() && !self.admitting),
                    (Answer::Done, Want::Reload { load: false, .. }) => {
                        assert!(self.serving() || self.engine.is_none())
                    }
                    (Answer::Done, _) => assert!(self.serving(), "granted without a ready, current engine"),
                    _ => {}
                }
                self.jobs |= (answer, want) == (Answer::Done, Want::Serve);
            }
            Action::Admit | Action::Spawn => {
                assert!(!self.stop_asked, "a start after the stop");
                assert!(self.engine.is_none() && !self.admitting, "two engines");
                assert!(!self.hold, "a start within the hold");
                self.admitting = action == Action::Admit;
                self.engine = (!self.admitting).then_some(Engine { ready: false, signalled: false, outdated: false });
            }
            Action::AbandonAdmission => assert!(std::mem::take(&mut self.admitting)),
            Action::Terminate | Action::Kill => {
                assert!(!self.jobs, "jobs were left with a doomed engine");
                self.engine.as_mut().expect("no engine to signal").signalled = true;
            }
            Action::EndJobs(_) => assert!(std::mem::take(&mut self.jobs)),
        }
    }

    fn announce(&mut self) {
        let engines = [self.machine.summary()];
        for notice in self.announcer.update(&engines) {
            self.hear(notice);
        }
        if let Some(success) = self.announcer.exit(&engines) {
            assert!(self.engine.is_none() && !self.admitting && !self.jobs, "something outlives the daemon");
            assert!(self.unanswered.is_empty(), "a waiter was never answered");
            assert!(success == self.stop_asked && (success || !self.ready_sent));
            self.exited = true;
        }
    }

    fn hear(&mut self, notice: Notice) {
        assert!(!self.stopping_sent, "{notice:?} after STOPPING=1");
        match notice {
            Notice::Ready if self.ready_sent => assert!(std::mem::take(&mut self.reloading_sent)),
            Notice::Ready => {
                assert!(matches!(self.machine.state(), State::Ready | State::Unloaded));
                self.ready_sent = true;
            }
            Notice::Reloading => assert!(self.ready_sent && !std::mem::replace(&mut self.reloading_sent, true)),
            Notice::Stopping => self.stopping_sent = true,
        }
    }

    fn check_what_others_see(&self) {
        assert_eq!(self.stop_asked, self.stopping_sent);
        assert_eq!(self.machine.state() == State::Stopping, self.stop_asked || self.exited);
        assert_eq!(self.machine.is_busy(), self.jobs);
        match self.machine.state() {
            State::Unloaded => assert!(self.engine.is_none() && !self.admitting),
            State::Ready => assert!(self.engine.is_some_and(|engine| engine.ready)),
            State::Loading => assert!(self.engine.is_some() || self.admitting),
            State::Failed => assert!(self.engine.is_none_or(|engine| engine.signalled) && !self.admitting),
            State::Stopping => assert!(self.unanswered.is_empty() && self.engine.is_none_or(|engine| engine.signalled)),
        }
    }

    /// With nobody asking anything new, every waiter gets an answer, whether engines work or are always killed.
    fn comes_to_rest(mut self, engines_work: bool) {
        for _ in 0..40 {
            let killed = Event::EngineExited { signalled: true, after: QUICK };
            let event = match self.engine {
                _ if self.exited || (self.unanswered.is_empty() && !self.stop_asked) => return,
                _ if self.admitting => Event::Admitted,
                Some(Engine { signalled: true, .. }) => killed,
                Some(Engine { ready: false, .. }) if engines_work => Event::EngineReady,
                Some(Engine { ready: false, .. }) => killed,
                _ => self.machine.timer().map(|_| Event::Timer).expect("waiters, and nothing to wait for"),
            };
            self.apply(event);
        }
        panic!("no rest for {self:?}");
    }
}

/// Visits every state within `depth` events of the start, and returns how many there are.
fn walk(crowd: usize, depth: usize) -> usize {
    let mut frontier = vec![World::new(false), World::new(true)];
    let mut seen: HashSet<_> = frontier.iter().cloned().collect();
    for _ in 0..depth {
        for world in std::mem::take(&mut frontier) {
            for event in world.events(crowd) {
                let mut next = world.clone();
                next.apply(event);
                // Higher counts only lengthen the backoff.
                if !next.exited && next.machine.crashes <= 2 && next.machine.retries <= 1 && seen.insert(next.clone()) {
                    frontier.push(next);
                }
            }
            world.clone().comes_to_rest(true);
            world.comes_to_rest(false);
        }
        if frontier.is_empty() {
            break;
        }
    }
    seen.len()
}

/// The states are finite, so this covers orders of any length.
#[test]
fn every_order_of_events_with_two_waiters_keeps_the_promises() {
    assert!(walk(2, usize::MAX) > 10_000);
}

#[test]
fn every_order_of_five_events_keeps_the_promises() {
    assert!(walk(usize::MAX, 5) > 10_000);
}

#[test]
#[ignore = "takes minutes"]
fn every_order_of_events_with_three_waiters_keeps_the_promises() {
    assert!(walk(3, usize::MAX) > 1_000_000);
}

#[test]
fn long_random_lives_with_crowds_keep_the_promises() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..2000 {
        let mut world = World::new(random.bool());
        for _ in 0..300 {
            let event = random.choice(world.events(12)).unwrap();
            if !world.exited && (event != Event::Stop || random.u8(..20) == 0) {
                world.apply(event);
            }
        }
        world.comes_to_rest(random.bool());
    }
}

fn after(lazy: bool, events: &[Event]) -> World {
    let mut world = World::new(lazy);
    for &event in events {
        world.apply(event);
    }
    world
}

#[test]
fn repeated_crashes_back_off_until_an_engine_lasts() {
    let mut world = after(false, &[]);
    let mut pauses = Vec::new();
    for lasted in [QUICK, QUICK, QUICK, LONG] {
        for event in [Event::Admitted, Event::EngineReady, Event::EngineExited { signalled: true, after: lasted }] {
            world.apply(event);
        }
        assert_eq!(world.machine.timer(), Some(Timer::Hold));
        world.apply(Event::Timer);
        pauses.push(world.machine.timer());
        if !world.admitting {
            world.apply(Event::Timer);
        }
    }
    assert_eq!(pauses, [None, Some(Timer::Backoff { setbacks: 0 }), Some(Timer::Backoff { setbacks: 1 }), None]);
}

#[test]
fn only_a_slow_failure_makes_requests_wait_their_turn_and_a_load_never_does() {
    let failed = |took| after(true, &[Event::Ask(0, Want::Serve), Event::StartFailed { after: took }]);
    assert_eq!(failed(QUICK).apply(Event::Ask(0, Want::Serve)), [Action::Admit]);
    assert_eq!(failed(LONG).apply(Event::Ask(0, Want::Serve)), [Action::Answer(0, Answer::StartFailed)]);
    assert_eq!(failed(LONG).apply(Event::Ask(0, Want::Load)), [Action::Admit]);
}

#[test]
fn a_load_that_gives_up_its_gpu_goes_on_in_a_new_engine_and_never_shows_as_failed() {
    let mut world = after(false, &[Event::Admitted, Event::Ask(0, Want::Serve)]);
    assert_eq!(world.apply(Event::GaveUpGpu), [Action::Kill]);
    assert_eq!(world.machine.state(), State::Loading);
    assert_eq!(world.apply(Event::EngineExited { signalled: true, after: LONG }), [Action::Admit]);
    assert_eq!(world.apply(Event::Admitted), [Action::Spawn]);
    assert_eq!(world.apply(Event::EngineReady), [Action::Answer(0, Answer::Done)]);
    assert!(world.ready_sent);
}

#[test]
fn an_unload_serves_those_who_came_before_it_and_not_those_after() {
    let asks = [Event::Ask(0, Want::Serve), Event::Ask(1, Want::Unload { force: false }), Event::Ask(2, Want::Serve)];
    let mut world = after(true, &asks);
    world.apply(Event::Admitted);
    assert_eq!(world.apply(Event::EngineReady), [Action::Answer(0, Answer::Done)]);
    assert_eq!(world.apply(Event::Idle), [Action::Terminate]);
    let gone = Event::EngineExited { signalled: true, after: QUICK };
    assert_eq!(world.apply(gone), [Action::Answer(1, Answer::Done), Action::Admit]);
}

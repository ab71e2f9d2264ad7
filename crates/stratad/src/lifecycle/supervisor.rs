//! Owns one engine's life: it turns what happens into the machine's events, and carries out its actions.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rustix::process::Signal;
use strata_core::protocol::admin::{State, Status};
use strata_core::protocol::engine::{
    EngineConfig, EngineStats, ExpertUse, FromEngine, JobEvent, NeighbourVram, ToEngine, VERSION,
};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

use super::Models;
use super::admission::{Admission, Turn, admit};
use super::handle::{Grant, Handle, Message, Pending, Reply, Request, View, next_id};
use super::jobs::{Jobs, Submission};
use super::machine::{Action, Answer, Event, Id, Machine, Reason, Summary, Timer, Want};
use super::process::{Process, Report};
use super::room::Share;
use super::watchdog::Watchdog;
use crate::error::ApiError;
use crate::log;
use crate::progress::Reporter;
use crate::setup::{Model, Setup};

pub const TICK: Duration = Duration::from_millis(200);
const HOLD: Duration = Duration::from_secs(1);
const REAP_LIMIT: Duration = Duration::from_secs(60);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

pub struct Supervisor {
    machine: Machine,
    first_actions: Vec<Action>,
    setup: Arc<Setup>,
    models: Models,
    pub handle: Handle,
    messages: mpsc::UnboundedReceiver<Message>,
    view: watch::Sender<View>,
    /// Sees the view as others do.
    viewer: watch::Receiver<View>,
    waiters: HashMap<Id, Waiter>,
    jobs: Jobs,
    /// Work under way. Dropping it calls it off, so no result can arrive late.
    admitting: Option<BoxFuture<'static, Result<Admission, String>>>,
    admission: Option<Admission>,
    engine: Option<Engine>,
    /// Why the present load has given up the GPU. The next load tries it again.
    gpu_failure: Option<String>,
    /// What the present load has found that other engines can keep.
    max_others_vram_bytes: u64,
    /// A reload has taken the model out.
    is_leaving: bool,
    timer: Option<(Timer, Option<Instant>)>,
    /// When the present admission, load or run began.
    since: Instant,
    starts: u64,
    last_error: Option<String>,
    /// Why the latest order changed nothing.
    refusal: Option<String>,
}

struct Waiter {
    want: Want,
    submission: Option<Submission>,
    reply: Reply,
}

struct Engine {
    process: Process,
    model: Arc<Model>,
    /// The load's turn and its progress, which end together.
    loading: Option<(Turn, Reporter)>,
    ram_bytes: u64,
    vram_bytes: u64,
    keep_alive: Option<Duration>,
    /// It has been signalled, so its end is no news.
    doomed: bool,
    watchdog: Watchdog,
    device: Option<String>,
    stats: Option<EngineStats>,
    expert_use: Arc<ExpertUse>,
}

impl Engine {
    fn share(&self) -> Share {
        let cards = self.stats.iter().flat_map(|stats| &stats.gpu).flat_map(|gpu| &gpu.cards);
        let used_bytes = cards.map(|card| card.vram_used_bytes).max().unwrap_or(self.vram_bytes);
        let vram =
            NeighbourVram { claimed_bytes: self.vram_bytes, unused_bytes: self.vram_bytes.saturating_sub(used_bytes) };
        Share { ram_bytes: self.ram_bytes, vram, is_ending: self.doomed }
    }
}

impl Supervisor {
    pub fn new(setup: Arc<Setup>, models: Models, lazy: bool) -> Self {
        let (sender, messages) = mpsc::unbounded_channel();
        let (view, viewer) = watch::channel(View {
            status: Status::default(),
            expert_use: Arc::default(),
            setup: setup.clone(),
            share: None,
            idle_until: None,
        });
        let (machine, first_actions) = Machine::start(lazy);
        let mut supervisor = Self {
            machine,
            first_actions,
            setup,
            models,
            handle: Handle { messages: sender, traffic: Arc::default(), view: viewer.clone() },
            messages,
            view,
            viewer,
            waiters: HashMap::new(),
            jobs: Jobs::default(),
            admitting: None,
            admission: None,
            engine: None,
            gpu_failure: None,
            max_others_vram_bytes: u64::MAX,
            is_leaving: false,
            timer: None,
            since: Instant::now(),
            starts: 0,
            last_error: None,
            refusal: None,
        };
        supervisor.publish();
        supervisor
    }

    pub fn start(&mut self) {
        let first_actions = std::mem::take(&mut self.first_actions);
        self.perform(first_actions);
    }

    /// A second call kills the engine.
    pub fn stop(&mut self) {
        self.step(Event::Stop);
    }

    /// Without `load`, a model that is unloaded stays so.
    pub fn reload(&mut self, setup: Arc<Setup>, lazy: bool, force: bool, load: bool) -> Pending {
        self.setup = setup;
        self.gpu_failure = None;
        self.max_others_vram_bytes = u64::MAX;
        self.machine.set_lazy(lazy);
        self.order(Want::Reload { force, load })
    }

    pub fn note_refused_reload(&mut self, problem: String) {
        if self.machine.state() != State::Failed {
            self.refusal = Some(problem);
            self.publish();
        }
    }

    /// Unloads the model for good.
    pub fn leave(&mut self, force: bool) -> Pending {
        self.is_leaving = true;
        self.order(Want::Unload { force })
    }

    /// `None` once it is leaving.
    pub fn setup(&self) -> Option<&Arc<Setup>> {
        (!self.is_leaving).then_some(&self.setup)
    }

    pub fn has_left(&self) -> bool {
        self.is_leaving && self.machine.state() == State::Unloaded && self.waiters.is_empty()
    }

    pub fn summary(&self) -> Summary {
        self.machine.summary()
    }

    /// Whether a status has been published since the last call.
    pub fn take_change(&mut self) -> bool {
        self.viewer.borrow_and_update().has_changed()
    }

    /// Nothing is lost if this is dropped before it resolves.
    pub async fn handle_next_event(&mut self) {
        let deadline = self.timer.and_then(|(_, deadline)| deadline);
        tokio::select! {
            Some(message) = self.messages.recv() => self.on_message(message),
            report = when(self.engine.as_mut().map(|engine| engine.process.next())) => self.on_report(report),
            result = when(self.admitting.as_mut()) => self.on_admission(result),
            () = when(deadline.map(sleep_until)) => self.on_timer(),
        }
        if self.machine.is_busy() && self.jobs.is_empty() {
            self.step(Event::Idle);
        }
    }

    fn order(&mut self, want: Want) -> Pending {
        let (reply, pending) = oneshot::channel();
        self.ask(next_id(), Waiter { want, submission: None, reply });
        pending
    }

    fn ask(&mut self, id: Id, waiter: Waiter) {
        let want = waiter.want;
        self.waiters.insert(id, waiter);
        self.step(Event::Ask(id, want));
    }

    fn on_timer(&mut self) {
        let label = self.setup.settings.label();
        match self.timer.take() {
            Some((Timer::Idle, _)) => tracing::info!("{label}unloading, because no request has come"),
            Some((Timer::Drain, _)) => tracing::warn!("{label}ending the requests that outlast --drain-timeout"),
            Some((Timer::Terminate, _)) => tracing::warn!("{label}killing the engine, which ignores SIGTERM"),
            _ => {}
        }
        self.step(Event::Timer);
    }

    fn on_message(&mut self, message: Message) {
        match message {
            // An answer that is under way is no new request, so a drain lets it finish.
            Message::Ask(id, Request::Generate(Some(submission)), reply)
                if submission.goes_on() && !self.jobs.is_empty() =>
            {
                let _asker_gone = reply.send(Ok(self.grant(id, Some(submission))));
            }
            Message::ClearDiskCache => self.send(ToEngine::ClearDiskCache),
            Message::KeepAlive(idle_time) => {
                let Some(engine) = &mut self.engine else { return };
                engine.keep_alive = Some(idle_time);
                self.timer.take_if(|(timer, _)| *timer == Timer::Idle);
                self.perform(Vec::new());
            }
            Message::Ask(_, Request::Generate(_) | Request::Load, reply) if self.is_leaving => {
                let _asker_gone = reply.send(Err(ApiError::Unloaded));
            }
            Message::Ask(id, request, reply) => {
                let (want, submission) = match request {
                    Request::Generate(submission) => (Want::Serve, submission),
                    Request::Load => (Want::Load, None),
                    Request::Unload { force } => (Want::Unload { force }, None),
                };
                self.ask(id, Waiter { want, submission, reply });
            }
            Message::Withdraw(id) if self.jobs.remove(id) => {
                self.send(ToEngine::Cancel(id));
                self.publish();
            }
            Message::Withdraw(id) => {
                if self.waiters.remove(&id).is_some() {
                    self.step(Event::Withdraw(id));
                }
            }
        }
    }

    fn on_admission(&mut self, result: Result<Admission, String>) {
        self.admitting = None;
        match result {
            Ok(admission) => {
                self.admission = Some(admission);
                self.step(Event::Admitted);
            }
            Err(cause) => self.fail(cause, Event::StartFailed { after: self.since.elapsed() }),
        }
    }

    fn on_report(&mut self, report: Report) {
        match report {
            Report::Message(message) => self.on_engine_message(message),
            Report::Broke(cause) => self.broke(cause),
            Report::Exited { cause, signalled } => {
                let event = Event::EngineExited { signalled, after: self.since.elapsed() };
                if self.engine.take().is_some_and(|engine| engine.doomed) {
                    tracing::info!("{}the engine has ended", self.setup.settings.label());
                    self.step(event);
                } else {
                    self.fail(cause, event);
                }
            }
        }
    }

    fn on_engine_message(&mut self, message: FromEngine) {
        let Some(engine) = self.engine.as_mut().filter(|engine| !engine.doomed) else { return };
        engine.watchdog.heard(&message);
        match message {
            FromEngine::Hello { version: VERSION } => {
                let config = EngineConfig { gpu_failure: self.gpu_failure.clone(), ..engine.model.engine.clone() };
                engine.process.send(ToEngine::Load(self.models.bound(config, engine.ram_bytes).into()));
            }
            FromEngine::Hello { version } => {
                self.broke(format!("the engine program speaks protocol {version}, but this stratad speaks {VERSION}"));
            }
            FromEngine::Progress(progress) => {
                if let Some((_, reporter)) = &mut engine.loading {
                    reporter.report(progress);
                }
            }
            FromEngine::Ready(info) => {
                for warning in &info.warnings {
                    tracing::warn!("{}{warning}", self.setup.settings.label());
                }
                let name = &engine.model.name;
                let seconds = self.since.elapsed().as_secs_f32();
                tracing::info!("loaded {name} in {seconds:.1} s, on {}", info.device);
                engine.model.set_max_context(info.max_context);
                engine.loading = None;
                engine.vram_bytes = info.vram_bytes;
                self.handle.traffic.touch();
                engine.device = Some(info.device);
                self.since = Instant::now();
                self.step(Event::EngineReady);
            }
            FromEngine::GaveUpGpu(cause) if self.gpu_failure.is_none() => {
                tracing::info!("{}loading again, for the CPU, because of {cause}", self.setup.settings.label());
                self.gpu_failure = Some(cause);
                self.step(Event::GaveUpGpu);
            }
            FromEngine::Crowded { missing_bytes } => {
                tracing::info!("{}loading again, once other models have freed VRAM", self.setup.settings.label());
                self.max_others_vram_bytes = self.models.vram().claimed_bytes.saturating_sub(missing_bytes);
                self.step(Event::GaveUpGpu);
            }
            FromEngine::Failed(cause) | FromEngine::GaveUpGpu(cause) => self.broke(cause),
            FromEngine::Heartbeat(beat) => engine.stats = Some(beat.stats),
            FromEngine::ExpertUse(counts) => engine.expert_use = counts.into(),
            FromEngine::Job(id, event) => {
                let routine = !matches!(event, JobEvent::Started { .. } | JobEvent::Finished(_) | JobEvent::Failed(_));
                if self.jobs.deliver(id, event) {
                    engine.process.send(ToEngine::Cancel(id));
                }
                if !routine {
                    self.publish();
                }
            }
        }
    }

    /// Call every [`TICK`].
    pub fn tick(&mut self) {
        if let Some(engine) = self.engine.as_mut().filter(|engine| !engine.doomed) {
            let has_work = engine.loading.is_some() || !self.jobs.is_empty();
            if let Some(hang) = engine.watchdog.tick(TICK, has_work, self.setup.settings.hang_timeout) {
                self.broke(hang);
            }
        }
        self.publish();
    }

    fn broke(&mut self, cause: String) {
        if self.engine.as_ref().is_some_and(|engine| !engine.doomed) {
            self.fail(cause, Event::EngineBroke);
        }
    }

    fn fail(&mut self, cause: String, event: Event) {
        tracing::error!("{}{cause}", self.setup.settings.label());
        self.last_error = Some(cause);
        self.refusal = None;
        self.step(event);
    }

    fn step(&mut self, event: Event) {
        let actions = self.machine.step(event);
        if self.machine.state() != State::Loading {
            self.gpu_failure = None;
            self.max_others_vram_bytes = u64::MAX;
        }
        self.perform(actions);
    }

    fn perform(&mut self, actions: Vec<Action>) {
        if self.machine.timer() != self.timer.map(|(timer, _)| timer) {
            self.timer = self
                .machine
                .timer()
                .map(|timer| (timer, self.duration(timer).and_then(|wait| Instant::now().checked_add(wait))));
            if let Some((Timer::Drain, _)) = self.timer {
                let label = self.setup.settings.label();
                tracing::info!("{label}waiting for running requests to finish before the engine is ended");
            }
        }
        // Whoever gets an answer must already see the state that explains it.
        self.publish();
        let mut spawn = false;
        for action in actions {
            match action {
                Action::Answer(id, answer) => self.answer(id, answer),
                Action::Admit => {
                    self.admitting =
                        Some(admit(self.setup.clone(), self.models.clone(), self.max_others_vram_bytes).boxed());
                    self.since = Instant::now();
                }
                Action::AbandonAdmission => self.admitting = None,
                Action::Spawn => spawn = true,
                Action::Terminate => self.signal(Signal::TERM),
                Action::Kill => self.signal(Signal::KILL),
                Action::EndJobs(reason) => self.end_jobs(reason),
            }
        }
        // Last, because a failure is an event of its own.
        if spawn {
            self.spawn();
        }
        self.publish();
    }

    fn duration(&self, timer: Timer) -> Option<Duration> {
        let settings = &self.setup.settings;
        match timer {
            Timer::Idle => {
                let asked = self.engine.as_ref().and_then(|engine| engine.keep_alive);
                asked.or(settings.idle_unload.filter(|wait| !wait.is_zero()))
            }
            Timer::Drain => Some(settings.drain_timeout),
            Timer::Terminate => Some(settings.stop_timeout),
            Timer::Reap => Some(REAP_LIMIT),
            Timer::Hold => Some(HOLD),
            Timer::Backoff { setbacks } => Some(Duration::from_secs(2 << setbacks).min(MAX_BACKOFF)),
        }
    }

    fn spawn(&mut self) {
        let Admission { model, turn, reservation, ram_bytes } =
            self.admission.take().expect("`Spawn` follows `Admitted`");
        self.since = Instant::now();
        let weights = model.engine.quantize.as_ref().map_or(&model.engine.model, |converted| &converted.file);
        match Process::spawn(&self.setup.settings, weights, reservation) {
            Ok(process) => {
                let mut reporter = self.setup.meter.reporter();
                reporter.stage("starting the engine");
                let loading = Some((turn, reporter));
                let watchdog = Watchdog::default();
                self.engine = Some(Engine {
                    process,
                    model,
                    loading,
                    ram_bytes,
                    vram_bytes: 0,
                    keep_alive: None,
                    doomed: false,
                    watchdog,
                    device: None,
                    stats: None,
                    expert_use: Arc::default(),
                });
                self.starts += 1;
            }
            Err(cause) => self.fail(cause, Event::StartFailed { after: Duration::ZERO }),
        }
    }

    fn answer(&mut self, id: Id, answer: Answer) {
        let Some(Waiter { want, submission, reply }) = self.waiters.remove(&id) else { return };
        if matches!((&answer, want), (Answer::Done, Want::Load | Want::Reload { .. })) {
            self.refusal = None;
            self.last_error.take_if(|_| self.machine.state() == State::Ready);
            self.publish();
        }
        let _asker_gone = reply.send(match answer {
            Answer::Done if want == Want::Serve => Ok(self.grant(id, submission)),
            Answer::Done => Ok(Grant::Done),
            Answer::Stopping => Err(ApiError::Stopping),
            Answer::Unloaded => Err(ApiError::Unloaded),
            Answer::StartFailed => {
                let retry_at = match self.timer {
                    Some((_, deadline)) if self.machine.is_backing_off() => deadline,
                    _ => None,
                };
                let cause = self.last_error.clone().unwrap_or_default();
                Err(ApiError::EngineStartFailed { cause, retry_after: retry_at.map(|at| at - Instant::now()) })
            }
            Answer::Stuck => {
                let cause = "the old engine has not exited after SIGKILL; a driver or a disk is probably stuck".into();
                Err(ApiError::EngineStartFailed { cause, retry_after: Some(REAP_LIMIT) })
            }
        });
    }

    fn grant(&mut self, id: Id, submission: Option<Submission>) -> Grant {
        let engine = self.engine.as_ref().expect("only a ready engine serves");
        match submission.filter(|submission| Arc::ptr_eq(&submission.model, &engine.model) && !submission.is_too_long())
        {
            Some(submission) => engine.process.send(self.jobs.add(id, submission)),
            None => return Grant::OtherModel(engine.model.clone()),
        }
        Grant::Done
    }

    fn end_jobs(&mut self, reason: Reason) {
        let died = ApiError::EngineDied(match reason {
            Reason::Crash => self.last_error.clone().unwrap_or_default(),
            Reason::Forced => "the engine was ended for an unload or a reload".into(),
            Reason::Stop => "the engine was ended because the server is stopping".into(),
        });
        self.jobs.end_all(&died, if reason == Reason::Stop { &ApiError::Stopping } else { &died });
    }

    fn send(&self, message: ToEngine) {
        if let Some(engine) = &self.engine {
            engine.process.send(message);
        }
    }

    fn signal(&mut self, signal: Signal) {
        if let Some(engine) = &mut self.engine {
            engine.doomed = true;
            engine.process.signal(signal);
        }
    }

    fn publish(&mut self) {
        let settings = &self.setup.settings;
        let engine = self.engine.as_ref();
        let state = self.machine.state();
        let waiting = self.waiters.values().filter(|waiter| waiter.want == Want::Serve).count();
        let status = Status {
            state,
            model: settings.served_name().into(),
            aliases: settings.aliases.clone(),
            max_context: None,
            purpose: None,
            images: settings.vision || settings.mmproj.is_some(),
            reasoning: false,
            advice: None,
            address: self.models.address.to_string(),
            api_key: !settings.api_key.is_empty(),
            pid: std::process::id(),
            engine_pid: engine.map(|engine| engine.process.pid),
            starts: self.starts,
            last_error: self.refusal.clone().or(self.last_error.clone()),
            progress: if state == State::Stopping { None } else { self.setup.meter.read() },
            device: engine.and_then(|engine| engine.device.clone()),
            parallel: settings.parallel.into(),
            running: self.jobs.running(),
            queued: self.jobs.queued() + waiting,
            engine: engine.and_then(|engine| engine.stats.clone()),
            totals: self.jobs.totals,
            version: env!("CARGO_PKG_VERSION").into(),
            models: BTreeMap::new(),
        };
        if status.progress != self.view.borrow().status.progress {
            log::show_progress(status.progress.clone());
        }
        let expert_use = self.engine.as_ref().map(|engine| engine.expert_use.clone()).unwrap_or_default();
        let share = self.engine.as_ref().map(Engine::share);
        let idle_until = self.timer.filter(|(timer, _)| *timer == Timer::Idle).and_then(|(_, deadline)| deadline);
        let idle_until = idle_until.map(Instant::into_std);
        self.view.send_replace(View { status, expert_use, setup: self.setup.clone(), share, idle_until });
    }
}

/// Never resolves without a future.
async fn when<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}

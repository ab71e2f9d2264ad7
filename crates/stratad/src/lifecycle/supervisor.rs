//! Owns one engine's life: it turns what happens into the machine's events, and carries out its actions.

use std::collections::HashMap;
use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rustix::process::Signal;
use strata_core::protocol::admin::{State, Status};
use strata_core::protocol::engine::{EngineConfig, EngineStats, ExpertUse, FromEngine, JobEvent, ToEngine, VERSION};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

use super::admission::{Admission, admit};
use super::handle::{Grant, Handle, Message, Reply, Request, View, next_id};
use super::jobs::Jobs;
use super::machine::{Action, Answer, Event, Id, Machine, Reason, Summary, Timer, Want};
use super::process::{Process, Report};
use super::watchdog::Watchdog;
use crate::config::Settings;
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
    address: SocketAddr,
    messages: mpsc::UnboundedReceiver<Message>,
    view: watch::Sender<View>,
    /// Sees the view as others do.
    viewer: watch::Receiver<View>,
    waiters: HashMap<Id, (Request, Reply)>,
    jobs: Jobs,
    /// Work under way. Dropping it calls it off, so no result can arrive late.
    check: Option<BoxFuture<'static, Result<Arc<Setup>, String>>>,
    admitting: Option<BoxFuture<'static, Result<Admission, String>>>,
    admission: Option<Admission>,
    engine: Option<Engine>,
    /// Why the present load has given up the GPU. The next load tries it again.
    gpu_failure: Option<String>,
    timer: Option<(Timer, Option<Instant>)>,
    /// When the present admission, load or run began.
    since: Instant,
    starts: u64,
    last_error: Option<String>,
    reload_error: String,
}

struct Engine {
    process: Process,
    model: Arc<Model>,
    /// The load lock and the load's progress, which end together.
    loading: Option<(File, Reporter)>,
    /// It has been signalled, so its end is no news.
    doomed: bool,
    watchdog: Watchdog,
    device: Option<String>,
    stats: Option<EngineStats>,
    expert_use: Arc<ExpertUse>,
}

impl Supervisor {
    /// The handle passes requests to stop on to `stop`.
    pub fn new(setup: Arc<Setup>, address: SocketAddr, stop: mpsc::UnboundedSender<()>) -> (Self, Handle) {
        let (sender, messages) = mpsc::unbounded_channel();
        let (view, viewer) =
            watch::channel(View { status: Status::default(), expert_use: Arc::default(), setup: setup.clone() });
        let (machine, first_actions) = Machine::start(setup.settings.lazy);
        let mut supervisor = Self {
            machine,
            first_actions,
            setup,
            address,
            messages,
            view,
            viewer: viewer.clone(),
            waiters: HashMap::new(),
            jobs: Jobs::default(),
            check: None,
            admitting: None,
            admission: None,
            engine: None,
            gpu_failure: None,
            timer: None,
            since: Instant::now(),
            starts: 0,
            last_error: None,
            reload_error: String::new(),
        };
        supervisor.publish();
        (supervisor, Handle { messages: sender, stop, view: viewer })
    }

    pub fn start(&mut self) {
        let first_actions = std::mem::take(&mut self.first_actions);
        self.perform(first_actions);
    }

    /// A second call kills the engine.
    pub fn stop(&mut self) {
        self.step(Event::Stop);
    }

    /// With nobody to answer.
    pub fn reload(&mut self) {
        let (reply, _) = oneshot::channel();
        self.on_message(Message::Ask(next_id(), Request::Reload { force: false }, reply));
    }

    pub fn summary(&self) -> Summary {
        self.machine.summary()
    }

    pub fn settings(&self) -> &Settings {
        &self.setup.settings
    }

    /// `None` unless one has been published since the last call.
    pub fn take_status(&mut self) -> Option<Status> {
        let view = self.viewer.borrow_and_update();
        view.has_changed().then(|| view.status.clone())
    }

    /// Nothing is lost if this is dropped before it resolves.
    pub async fn handle_next_event(&mut self) {
        let deadline = self.timer.and_then(|(_, deadline)| deadline);
        tokio::select! {
            Some(message) = self.messages.recv() => self.on_message(message),
            report = when(self.engine.as_mut().map(|engine| engine.process.next())) => self.on_report(report),
            result = when(self.admitting.as_mut()) => self.on_admission(result),
            result = when(self.check.as_mut()) => self.on_check(result),
            () = when(deadline.map(sleep_until)) => self.on_timer(),
        }
        if self.machine.is_busy() && self.jobs.is_empty() {
            self.step(Event::Idle);
        }
    }

    fn on_timer(&mut self) {
        match self.timer.take() {
            Some((Timer::Idle, _)) => tracing::info!("unloading, because no request has come"),
            Some((Timer::Drain, _)) => tracing::warn!("ending the requests that outlast --drain-timeout"),
            Some((Timer::Terminate, _)) => tracing::warn!("killing the engine, which ignores SIGTERM"),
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
                let _asker_gone = reply.send(Ok(self.grant(id, Request::Generate(Some(submission)))));
            }
            Message::ClearDiskCache => self.send(ToEngine::ClearDiskCache),
            Message::Ask(id, request, reply) => {
                let want = match request {
                    Request::Generate(_) => Want::Serve,
                    Request::Load => Want::Load,
                    Request::Switch { force, .. } => Want::Reload { force, load: true },
                    Request::Unload { force } => Want::Unload { force },
                    Request::Reload { force } => Want::Reload { force, load: false },
                };
                self.waiters.insert(id, (request, reply));
                self.step(Event::Ask(id, want));
            }
            Message::Withdraw(id) if self.jobs.remove(id) => {
                self.send(ToEngine::Cancel(id));
                self.publish();
            }
            Message::Withdraw(id) => {
                if let Some((Request::Generate(_) | Request::Load | Request::Unload { .. }, _)) = self.waiters.get(&id)
                {
                    self.waiters.remove(&id);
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

    fn on_check(&mut self, result: Result<Arc<Setup>, String>) {
        self.check = None;
        let good = result.is_ok();
        match result {
            Ok(setup) => {
                self.setup = setup;
                self.gpu_failure = None;
            }
            Err(cause) => {
                self.reload_error = format!("the reload was refused, and nothing has changed: {cause}");
                tracing::error!("{}", self.reload_error);
                if self.machine.state() != State::Failed {
                    self.last_error = Some(self.reload_error.clone());
                }
            }
        }
        self.step(Event::Checked { good });
    }

    fn on_report(&mut self, report: Report) {
        match report {
            Report::Message(message) => self.on_engine_message(message),
            Report::Broke(cause) => self.broke(cause),
            Report::Exited { cause, signalled } => {
                let event = Event::EngineExited { signalled, after: self.since.elapsed() };
                if self.engine.take().is_some_and(|engine| engine.doomed) {
                    tracing::info!("the engine has ended");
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
                engine.process.send(ToEngine::Load(config.into()));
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
                    tracing::warn!("{warning}");
                }
                let name = &engine.model.name;
                let seconds = self.since.elapsed().as_secs_f32();
                tracing::info!("loaded {name} in {seconds:.1} s, on {}", info.device);
                engine.model.set_max_context(info.max_context);
                engine.loading = None;
                engine.device = Some(info.device);
                self.since = Instant::now();
                self.step(Event::EngineReady);
            }
            FromEngine::GaveUpGpu(cause) if self.gpu_failure.is_none() => {
                tracing::info!("loading again, for the CPU, because of {cause}");
                self.gpu_failure = Some(cause);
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
        tracing::error!("{cause}");
        self.last_error = Some(cause);
        self.step(event);
    }

    fn step(&mut self, event: Event) {
        let actions = self.machine.step(event);
        if self.machine.state() != State::Loading {
            self.gpu_failure = None;
        }
        self.perform(actions);
    }

    fn perform(&mut self, actions: Vec<Action>) {
        if self.machine.timer() != self.timer.map(|(timer, _)| timer) {
            self.timer =
                self.machine.timer().map(|timer| (timer, self.duration(timer).map(|wait| Instant::now() + wait)));
            if let Some((Timer::Drain, _)) = self.timer {
                tracing::info!("waiting for running requests to finish before the engine is ended");
            }
        }
        // Whoever gets an answer must already see the state that explains it.
        self.publish();
        let mut spawn = false;
        for action in actions {
            match action {
                Action::Answer(id, answer) => self.answer(id, answer),
                Action::Check(id) => {
                    let switch = match &self.waiters[&id].0 {
                        Request::Switch { model, .. } => Some(model.clone()),
                        _ => None,
                    };
                    self.check = Some(self.setup.clone().reread(switch, self.address).boxed());
                }
                Action::Admit => {
                    self.admitting = Some(admit(self.setup.clone()).boxed());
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
            Timer::Idle => settings.idle_unload.filter(|wait| !wait.is_zero()),
            Timer::Drain => Some(settings.drain_timeout),
            Timer::Terminate => Some(settings.stop_timeout),
            Timer::Reap => Some(REAP_LIMIT),
            Timer::Hold => Some(HOLD),
            Timer::Backoff { setbacks } => Some(Duration::from_secs(2 << setbacks).min(MAX_BACKOFF)),
        }
    }

    fn spawn(&mut self) {
        let Admission { model, load_lock, reservation } = self.admission.take().expect("`Spawn` follows `Admitted`");
        self.since = Instant::now();
        let weights = model.engine.quantize.as_ref().map_or(&model.engine.model, |converted| &converted.file);
        match Process::spawn(&self.setup.settings, weights, reservation) {
            Ok(process) => {
                let mut reporter = self.setup.meter.reporter();
                reporter.stage("starting the engine");
                let loading = Some((load_lock, reporter));
                let watchdog = Watchdog::default();
                self.engine = Some(Engine {
                    process,
                    model,
                    loading,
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
        let Some((request, reply)) = self.waiters.remove(&id) else { return };
        let _asker_gone = reply.send(match answer {
            Answer::Done => Ok(self.grant(id, request)),
            Answer::Stopping => Err(ApiError::Stopping),
            Answer::Unloaded => Err(ApiError::Unloaded),
            Answer::BadReload => Err(ApiError::Conflict { code: "bad_config", message: self.reload_error.clone() }),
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

    fn grant(&mut self, id: Id, request: Request) -> Grant {
        let (Request::Generate(submission), Some(engine)) = (request, &self.engine) else { return Grant::Done };
        match submission.filter(|submission| Arc::ptr_eq(&submission.model, &engine.model) && !submission.is_too_long())
        {
            Some(submission) => engine.process.send(ToEngine::Generate(id, self.jobs.add(id, submission))),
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
        let waiting = self.waiters.values().filter(|(request, _)| matches!(request, Request::Generate(_))).count();
        let status = Status {
            state,
            model: settings.served_name().into(),
            aliases: settings.aliases.clone(),
            max_context: None,
            images: settings.vision || settings.mmproj.is_some(),
            reasoning: false,
            advice: None,
            address: self.address.to_string(),
            api_key: !settings.api_key.is_empty(),
            pid: std::process::id(),
            engine_pid: engine.map(|engine| engine.process.pid),
            starts: self.starts,
            last_error: self.last_error.clone(),
            progress: if state == State::Stopping { None } else { self.setup.meter.read() },
            device: engine.and_then(|engine| engine.device.clone()),
            parallel: settings.parallel.into(),
            running: self.jobs.running(),
            queued: self.jobs.queued() + waiting,
            engine: engine.and_then(|engine| engine.stats.clone()),
            totals: self.jobs.totals,
            version: env!("CARGO_PKG_VERSION").into(),
        };
        if status.progress != self.view.borrow().status.progress {
            log::show_progress(status.progress.clone());
        }
        let expert_use = self.engine.as_ref().map(|engine| engine.expert_use.clone()).unwrap_or_default();
        self.view.send_replace(View { status, expert_use, setup: self.setup.clone() });
    }
}

/// Never resolves without a future.
async fn when<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}

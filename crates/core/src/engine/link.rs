//! The engine's end of the socket to the daemon.

use std::collections::VecDeque;
use std::io::BufReader;
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;

use super::grammar::Constraint;
use super::scheduler::Client;
use crate::protocol::engine::{
    EngineStats, FromEngine, HEARTBEAT_INTERVAL, Heartbeat, JobError, JobEvent, JobId, Progress, ToEngine, VERSION,
};
use crate::protocol::frame;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// What the compute thread shares with the one that sends heartbeats.
struct Outbox {
    socket: UnixStream,
    heartbeat: Heartbeat,
}

impl Outbox {
    fn send(&mut self, message: &FromEngine) {
        frame::write(&mut self.socket, message).unwrap_or_else(|error| leave(Some(error)));
    }
}

/// What the compute thread waits for.
pub enum Incoming {
    Message(ToEngine),
    Built(JobId, Result<Box<Constraint>, JobError>),
    /// The engine has a moment to save its cache.
    Stop,
}

pub struct Link {
    pub inbox: Sender<Incoming>,
    outbox: Arc<Mutex<Outbox>>,
    incoming: Receiver<Incoming>,
    /// Messages that came during a pass.
    held: VecDeque<Incoming>,
    last_progress: Option<Instant>,
}

/// Without its daemon the engine has no use, whatever it is doing.
#[allow(clippy::exit)]
fn leave(error: Option<std::io::Error>) -> ! {
    if let Some(error) = &error {
        tracing::error!("lost the connection to the daemon: {error}");
    }
    std::process::exit(error.is_some().into())
}

/// Ends the process as SIGTERM does, so that the daemon can say why it ended.
pub fn terminate() -> ! {
    leave(signal_hook::low_level::emulate_default_handler(SIGTERM).err())
}

fn lock(outbox: &Mutex<Outbox>) -> MutexGuard<'_, Outbox> {
    outbox.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Link {
    pub fn open(socket: UnixStream) -> std::io::Result<Self> {
        let mut input = BufReader::new(socket.try_clone()?);
        let (inbox, incoming) = mpsc::channel();
        let sender = inbox.clone();
        let outbox = Arc::new(Mutex::new(Outbox { socket, heartbeat: Heartbeat::default() }));
        lock(&outbox).send(&FromEngine::Hello { version: VERSION });
        std::thread::Builder::new().name("listen".into()).spawn(move || {
            loop {
                match frame::read(&mut input) {
                    Ok(Some(message)) => drop(sender.send(Incoming::Message(message))),
                    end => leave(end.err()),
                }
            }
        })?;
        let shared = outbox.clone();
        std::thread::Builder::new().name("heartbeat".into()).spawn(move || {
            loop {
                std::thread::sleep(HEARTBEAT_INTERVAL);
                let mut outbox = lock(&shared);
                let heartbeat = FromEngine::Heartbeat(outbox.heartbeat.clone().into());
                outbox.send(&heartbeat);
            }
        })?;
        Ok(Self { inbox, outbox, incoming, held: VecDeque::new(), last_progress: None })
    }

    pub fn tell(&self, message: &FromEngine) {
        lock(&self.outbox).send(message);
    }

    pub fn receive(&mut self, patience: Duration) -> Option<Incoming> {
        self.held.pop_front().or_else(|| self.incoming.recv_timeout(patience).ok())
    }

    /// From now on SIGTERM brings `Incoming::Stop`, and only ends the process after the delay.
    pub fn delay_termination(&self, delay: Duration) -> std::io::Result<()> {
        let mut signals = Signals::new([SIGTERM])?;
        let inbox = self.inbox.clone();
        std::thread::Builder::new().name("stop".into()).spawn(move || {
            signals.forever().next();
            let _already_ending = inbox.send(Incoming::Stop);
            std::thread::sleep(delay);
            terminate();
        })?;
        Ok(())
    }

    pub fn progress(&mut self, stage: &str, done_bytes: u64, total_bytes: u64) {
        lock(&self.outbox).heartbeat.work_done += 1;
        if done_bytes == total_bytes || self.last_progress.is_none_or(|last| last.elapsed() >= PROGRESS_INTERVAL) {
            self.last_progress = Some(Instant::now());
            self.tell(&FromEngine::Progress(Progress { stage: stage.into(), done_bytes, total_bytes }));
        }
    }

    /// The next heartbeat carries these, or one at once if `now`.
    pub fn publish(&self, stats: EngineStats, now: bool) {
        let mut outbox = lock(&self.outbox);
        outbox.heartbeat.stats = stats;
        if now {
            let heartbeat = FromEngine::Heartbeat(outbox.heartbeat.clone().into());
            outbox.send(&heartbeat);
        }
    }
}

impl Client for Link {
    fn send(&mut self, job: JobId, event: JobEvent) {
        self.tell(&FromEngine::Job(job, event));
    }

    fn should_continue(&mut self, jobs: &[JobId]) -> ControlFlow<()> {
        lock(&self.outbox).heartbeat.work_done += 1;
        self.held.extend(self.incoming.try_iter());
        let cancelled = |job: &JobId| {
            self.held.iter().any(|held| match held {
                Incoming::Message(ToEngine::Cancel(id)) => id == job,
                Incoming::Stop => true,
                _ => false,
            })
        };
        if jobs.iter().all(cancelled) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

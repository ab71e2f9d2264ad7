//! The engine's process, from fork to reaping. Its stdin is its end of the socket pair.

use std::collections::VecDeque;
use std::io::{self, BufReader, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid, getppid, kill_process_group, set_parent_process_death_signal};
use strata_core::protocol::engine::{FromEngine, JobError, JobEvent, ToEngine};
use strata_core::protocol::frame;
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use super::child::helper_command;
use super::reservation::{self, Reservation};
use crate::config::Settings;
use crate::log;

/// Followed by the path of the reservation, this makes stratad act as the engine.
pub const ENGINE_FLAG: &str = "--run-engine";
/// The running program, even after an upgrade has replaced its file.
const THIS_PROGRAM: &str = "/proc/self/exe";
const LAST_LINES: usize = 5;
const LINE_BYTES: u64 = 1000;
/// How long an engine may live on after closing its socket.
const EXIT_GRACE: Duration = Duration::from_secs(2);
/// How long output is read after the exit. A stray descendant can keep the pipe open for ever.
const OUTPUT_GRACE: Duration = Duration::from_millis(50);
/// How long the engine proper may outlive a wrapper script.
const RELEASE_LIMIT: Duration = Duration::from_secs(60);

pub enum Report {
    Message(FromEngine),
    Broke(String),
    /// Always the last report. The process is reaped and its memory is free.
    Exited {
        cause: String,
        signalled: bool,
    },
}

pub struct Process {
    pub pid: u32,
    messages: std::sync::mpsc::Sender<ToEngine>,
    signals: mpsc::UnboundedSender<Signal>,
    reports: mpsc::Receiver<Report>,
}

/// The engine's `main`.
pub fn run_as_engine(reservation: &Path) -> ExitCode {
    log::start_engine();
    let _cosmetic = rustix::thread::set_name(c"strata-engine");
    match reservation::hold_for_life(reservation).and_then(|()| io::stdin().as_fd().try_clone_to_owned()) {
        Ok(socket) => strata_core::engine::run(socket.into()),
        Err(error) => {
            tracing::error!("cannot lock {}: {error}", reservation.display());
            ExitCode::FAILURE
        }
    }
}

impl Process {
    /// Call this on the main thread: the parent-death signal fires when the thread that forked ends.
    pub fn spawn(settings: &Settings, model: &Path, reservation: Reservation) -> Result<Self, String> {
        let program = settings.engine_program.as_deref().unwrap_or(Path::new(THIS_PROGRAM));
        Self::start(program, settings, model.into(), reservation).map_err(|error| {
            let hint = match error.kind() {
                ErrorKind::NotFound if program.exists() => "; the file exists, so its interpreter is missing",
                ErrorKind::PermissionDenied => "; check that it is executable and that no policy blocks it",
                _ => "",
            };
            format!("cannot run {}: {error}{hint}", program.display())
        })
    }

    fn start(program: &Path, settings: &Settings, model: PathBuf, reservation: Reservation) -> io::Result<Self> {
        let (socket, engine_socket) = UnixStream::pair()?;
        let (output, engine_output) = io::pipe()?;
        let output = pipe::Receiver::from_owned_fd(output.into())?;
        let (messages, outgoing) = std::sync::mpsc::channel();
        let (incoming, frames) = mpsc::channel(256);
        let writer = socket.try_clone()?;
        let reader = socket.try_clone()?;
        let failures = incoming.downgrade();
        std::thread::Builder::new().spawn(move || write_frames(writer, &outgoing, &failures))?;
        std::thread::Builder::new().spawn(move || read_frames(reader, &incoming))?;

        let mut command = helper_command(program);
        command.arg(ENGINE_FLAG).arg(reservation.path()).envs(settings.engine_env.iter().cloned()).process_group(0);
        command.stdin(OwnedFd::from(engine_socket)).stdout(engine_output.try_clone()?).stderr(engine_output);
        if settings.engine_program.is_none() {
            command.arg0("stratad");
        }
        die_with_this_process(&mut command);
        let child = command.spawn()?;
        let pid = child.id().expect("the child has not been waited for");
        // Out of memory, the kernel should take the engine and leave the daemon to say so.
        if let Err(error) = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "1000") {
            tracing::debug!("cannot make the engine the first victim of an OOM kill: {error}");
        }

        let (signals, signalled) = mpsc::unbounded_channel();
        let (reporter, reports) = mpsc::channel(256);
        let group = Pid::from_raw(pid as i32).expect("a child's pid is positive");
        tokio::spawn(Watch { child, group, socket, frames, signalled, reporter, reservation, model }.run(output));
        Ok(Self { pid, messages, signals, reports })
    }

    /// A message to an engine that has died is lost; its exit is reported all the same.
    pub fn send(&self, message: ToEngine) {
        let _dead = self.messages.send(message);
    }

    pub fn signal(&self, signal: Signal) {
        let _dead = self.signals.send(signal);
    }

    pub async fn next(&mut self) -> Report {
        self.reports.recv().await.expect("nobody asks for a report after `Exited`")
    }
}

#[expect(unsafe_code, reason = "set before exec, the signal covers a wrapper script too")]
fn die_with_this_process(command: &mut Command) {
    let parent = getpid();
    // SAFETY: the closure makes two system calls and does not allocate, so it may run between fork and exec.
    unsafe {
        command.pre_exec(move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(ErrorKind::BrokenPipe.into()) }
        });
    }
}

/// A message that cannot be framed costs its own job, and no other.
fn write_frames(
    mut socket: UnixStream,
    outgoing: &std::sync::mpsc::Receiver<ToEngine>,
    failures: &mpsc::WeakSender<Report>,
) {
    for message in outgoing {
        let error = match frame::write(&mut socket, &message) {
            Ok(()) => continue,
            Err(error) if error.kind() == ErrorKind::InvalidData => error,
            Err(_engine_gone) => return,
        };
        let report = match message {
            ToEngine::Generate(id, _) | ToEngine::Embed(id, _) => {
                Report::Message(FromEngine::Job(id, JobEvent::Failed(JobError::TooLarge(error.to_string()))))
            }
            _ => Report::Broke(format!("cannot write to the engine: {error}")),
        };
        let Some(failures) = failures.upgrade() else { return };
        let _stopped = failures.blocking_send(report);
    }
}

fn read_frames(socket: UnixStream, incoming: &mpsc::Sender<Report>) {
    let mut socket = BufReader::new(socket);
    loop {
        let report = match frame::read(&mut socket) {
            Ok(Some(message)) => Report::Message(message),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                Report::Broke(format!("the engine sent a message that this stratad cannot read: {error}"))
            }
            Ok(None) | Err(_) => return,
        };
        let broke = matches!(report, Report::Broke(_));
        if incoming.blocking_send(report).is_err() || broke {
            return;
        }
    }
}

/// Owns the child, so that no signal is sent after it is reaped.
struct Watch {
    child: Child,
    group: Pid,
    socket: UnixStream,
    frames: mpsc::Receiver<Report>,
    signalled: mpsc::UnboundedReceiver<Signal>,
    reporter: mpsc::Sender<Report>,
    reservation: Reservation,
    model: PathBuf,
}

impl Watch {
    async fn run(mut self, output: pipe::Receiver) {
        let (exited, exit) = oneshot::channel();
        let last_lines = tokio::spawn(relay_output(output, exit));
        let status = self.until_exit().await;
        let _none_left = kill_process_group(self.group, Signal::KILL);
        let _already_done = exited.send(());
        // This ends both threads, once the reader has passed on what the engine had sent.
        let _already_closed = self.socket.shutdown(Shutdown::Both);
        while let Some(report) = self.frames.recv().await {
            self.report(report).await;
        }
        let deadline = Instant::now() + RELEASE_LIMIT;
        while self.reservation.is_held() && Instant::now() < deadline {
            sleep(Duration::from_millis(5)).await;
        }
        let mut cause = match &status {
            Ok(status) => explain(status, &self.model),
            Err(error) => format!("the engine was lost: {error}"),
        };
        if let Some(lines) = last_lines.await.ok().filter(|lines| !lines.is_empty()) {
            cause += &format!("; its last output: {}", Vec::from(lines).join(" | "));
        }
        drop(self.reservation);
        let signalled = status.is_ok_and(|status| fatal_signal(&status).is_some());
        let _stopped = self.reporter.send(Report::Exited { cause, signalled }).await;
    }

    async fn until_exit(&mut self) -> io::Result<ExitStatus> {
        let mut open = true;
        let mut overdue = None;
        loop {
            tokio::select! {
                status = self.child.wait() => return status,
                Some(signal) = self.signalled.recv() => {
                    let _about_to_be_reaped = kill_process_group(self.group, signal);
                }
                report = self.frames.recv(), if open => match report {
                    Some(report) => self.report(report).await,
                    None => (open, overdue) = (false, Some(Instant::now() + EXIT_GRACE)),
                },
                () = sleep_until(overdue.unwrap_or_else(Instant::now)), if overdue.is_some() => {
                    overdue = None;
                    self.report(Report::Broke("the engine closed its connection but did not exit".into())).await;
                }
            }
        }
    }

    async fn report(&self, report: Report) {
        let _stopped = self.reporter.send(report).await;
    }
}

/// Logs what the engine prints, and returns the end of it.
async fn relay_output(output: pipe::Receiver, exit: oneshot::Receiver<()>) -> VecDeque<String> {
    let mut output = tokio::io::BufReader::new(output);
    let mut last_lines = VecDeque::new();
    let relay = async {
        let mut line = Vec::new();
        while let Ok(1..) = (&mut output).take(LINE_BYTES).read_until(b'\n', &mut line).await {
            if let text = String::from_utf8_lossy(&line).trim_end()
                && !text.is_empty()
            {
                last_lines.push_back(log::relay(text).to_owned());
                last_lines.drain(..last_lines.len().saturating_sub(LAST_LINES));
            }
            line.clear();
        }
    };
    let overdue = async {
        let _either_way = exit.await;
        sleep(OUTPUT_GRACE).await;
    };
    tokio::select! {
        () = relay => {}
        () = overdue => {}
    }
    last_lines
}

/// A wrapper script that outlives the engine proper reports its signal as a shell does.
fn fatal_signal(status: &ExitStatus) -> Option<Signal> {
    status.signal().or_else(|| status.code().map(|code| code - 128)).and_then(Signal::from_named_raw)
}

fn explain(status: &ExitStatus, model: &Path) -> String {
    match fatal_signal(status) {
        Some(Signal::KILL) => "the engine was killed by SIGKILL, most likely because memory ran out".into(),
        Some(Signal::BUS) => {
            format!("the engine died of SIGBUS, most likely because a file of {} was cut short", model.display())
        }
        _ => format!("the engine ended with {status}"),
    }
}

#[cfg(test)]
mod tests {
    use strata_core::protocol::engine::Job;

    use super::*;

    #[test]
    fn a_job_that_no_frame_holds_fails_alone() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let (messages, outgoing) = std::sync::mpsc::channel();
        let (failures, mut reports) = mpsc::channel(1);
        let job = Job { cache_scope: " ".repeat(128 << 20), ..Job::default() };
        messages.send(ToEngine::Generate(1, job.into())).unwrap();
        messages.send(ToEngine::Cancel(2)).unwrap();
        drop(messages);
        write_frames(ours, &outgoing, &failures.downgrade());
        let Ok(Report::Message(FromEngine::Job(1, event))) = reports.try_recv() else { panic!("no word of the job") };
        assert!(matches!(event, JobEvent::Failed(JobError::TooLarge(_))));
        assert_eq!(frame::read(&mut theirs).unwrap(), Some(ToEngine::Cancel(2)));
    }
}

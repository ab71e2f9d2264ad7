//! All that must hold before an engine may start: its model is on disk, no other load runs, and the memory is there.

use std::fs::{File, TryLockError};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use strata_core::protocol::runtime;
use strata_core::system::memory::{self, Promise};
use strata_core::system::terminal::size;
use tokio::time::{Instant, sleep, timeout};

use super::child::users_command;
use super::reservation::{Neighbour, Reservation, neighbours};
use crate::progress::Reporter;
use crate::setup::{Model, Setup};

const LOCK_LIMIT: Duration = Duration::from_secs(30 * 60);
const NEIGHBOUR_LIMIT: Duration = Duration::from_secs(2 * 60);
const POLL: Duration = Duration::from_millis(20);

/// The right to start one engine. There is no other way to get one started.
pub struct Admission {
    pub model: Arc<Model>,
    pub load_lock: File,
    pub reservation: Reservation,
}

pub async fn admit(setup: Arc<Setup>) -> Result<Admission, String> {
    let model = setup.refresh_model().await?;
    let mut reporter = setup.meter.reporter();
    let folder = runtime::folder().map_err(|error| error.to_string())?;
    let unusable = |error| format!("cannot use the lock files in {}: {error}", folder.display());

    let load_lock = File::create(folder.join("load.lock")).map_err(unusable)?;
    wait(&mut reporter, "another stratad to finish loading", LOCK_LIMIT, || match load_lock.try_lock() {
        Ok(()) => Ok(Some(())),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(unusable(error)),
    })
    .await?;
    if let Some(command) = &setup.settings.before_load {
        reporter.stage("running the before-load command");
        let outcome = run_hook(command, setup.settings.before_load_timeout).await;
        match outcome.map_err(|problem| format!("the before-load command {problem}")) {
            Err(problem) if setup.settings.before_load_ignore_failure => tracing::warn!("{problem}; loading anyway"),
            outcome => outcome?,
        }
    }
    let promises = wait(&mut reporter, "an earlier engine to free its memory", NEIGHBOUR_LIMIT, || {
        let promise = |neighbour| match neighbour {
            Neighbour::Running { pid, unused_bytes } => Some(Promise::new(pid, unused_bytes)),
            Neighbour::Dying => None,
        };
        Ok(neighbours(&folder).map_err(unusable)?.into_iter().map(promise).collect::<Option<Vec<_>>>())
    })
    .await?;
    let budget_bytes = budget(&model, &promises, !setup.settings.no_memory_check)?;
    let reservation = Reservation::create(&folder, budget_bytes).map_err(unusable)?;
    Ok(Admission { model, load_lock, reservation })
}

/// The memory that the engine is going to take.
fn budget(model: &Model, promises: &[Promise], enforced: bool) -> Result<u64, String> {
    let required_bytes = model.need.required_bytes;
    let wanted_bytes = model.need.wanted_bytes;
    let Some(available) = memory::available(promises) else { return Ok(wanted_bytes) };
    if enforced && required_bytes > available.bytes {
        let promised = match available.promised_bytes {
            0 => String::new(),
            bytes => format!(", after {} that other engines have reserved", size(bytes)),
        };
        return Err(format!(
            "{} needs {} of memory, but only {} is available {}{promised}; free some, or pass --no-memory-check",
            model.name,
            size(required_bytes),
            size(available.bytes),
            available.place,
        ));
    }
    Ok(if wanted_bytes <= available.bytes { wanted_bytes } else { required_bytes })
}

async fn wait<T>(
    reporter: &mut Reporter,
    what: &str,
    limit: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>, String>,
) -> Result<T, String> {
    let deadline = Instant::now() + limit;
    while Instant::now() < deadline {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        reporter.stage(&format!("waiting for {what}"));
        sleep(POLL).await;
    }
    Err(format!("waited {} s in vain for {what}", limit.as_secs()))
}

async fn run_hook(command: &str, limit: Duration) -> Result<(), String> {
    let mut shell = users_command("/bin/sh");
    shell.args(["-c", command]).stdin(Stdio::null()).kill_on_drop(true);
    match timeout(limit, shell.status()).await {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(format!("failed with {status}")),
        Ok(Err(error)) => Err(format!("could not be run: {error}")),
        Err(_) => Err(format!("did not end within {} s", limit.as_secs())),
    }
}

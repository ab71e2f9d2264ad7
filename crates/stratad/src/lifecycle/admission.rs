//! All that must hold before an engine may start: its model is on disk, no other load runs, and the memory is there.

use std::fs::{File, TryLockError};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use strata_core::protocol::runtime;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep, timeout};

use super::Models;
use super::child::users_command;
use super::reservation::{Neighbour, Reservation, neighbours, remove_stale};
use crate::progress::Reporter;
use crate::setup::{Model, Setup};

const LOCK_LIMIT: Duration = Duration::from_secs(30 * 60);
const NEIGHBOUR_LIMIT: Duration = Duration::from_secs(2 * 60);
const POLL: Duration = Duration::from_millis(20);

/// The right to start one engine. There is no other way to get one started.
pub struct Admission {
    pub model: Arc<Model>,
    pub turn: Turn,
    pub reservation: Reservation,
    pub ram_bytes: u64,
}

/// Keeps any other load from starting, in this daemon and in the user's others.
pub struct Turn {
    _load_lock: File,
    _own: OwnedMutexGuard<()>,
}

/// The daemon's other engines may keep `max_vram_bytes`.
pub async fn admit(setup: Arc<Setup>, models: Models, max_vram_bytes: u64) -> Result<Admission, String> {
    let model = setup.refresh_model().await?;
    let mut reporter = setup.meter.reporter();
    let own = match models.turn.clone().try_lock_owned() {
        Ok(own) => own,
        Err(_) => {
            reporter.stage("waiting for another model to load");
            models.turn.clone().lock_owned().await
        }
    };
    models.make_room(&model, max_vram_bytes, &mut reporter).await?;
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
        Ok(neighbours(&folder).map_err(unusable)?.into_iter().map(Neighbour::promise).collect::<Option<Vec<_>>>())
    })
    .await?;
    remove_stale(&folder).map_err(unusable)?;
    let ram_bytes = models.ram_share(&model, &promises, !setup.settings.no_memory_check)?;
    let reservation = Reservation::create(&folder, ram_bytes).map_err(unusable)?;
    Ok(Admission { model, turn: Turn { _load_lock: load_lock, _own: own }, reservation, ram_bytes })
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

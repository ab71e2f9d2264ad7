//! What the commands that work on a model's files share. They need no daemon.

use std::ops::ControlFlow;

use strata_core::hub::name::{Located, Network, locate};
use strata_core::hub::spelling::in_full;
use strata_core::protocol::engine::Progress;
use strata_core::system::terminal::Bar;

use crate::error::Error;

pub fn failed(error: impl ToString) -> Error {
    Error::Failed(error.to_string())
}

/// Downloads what is missing.
pub fn fetch(name: &str) -> Result<Located, Error> {
    find(name, Network::IfMissing)
}

pub fn find(name: &str, network: Network) -> Result<Located, Error> {
    locate(&in_full(name), network, &mut watcher()).map_err(failed)
}

/// For downloads.
pub fn watcher() -> impl FnMut(Progress) -> ControlFlow<()> {
    let mut bar = Bar::default();
    move |progress| {
        bar.show(Some(&progress));
        ControlFlow::Continue(())
    }
}

/// Shows a bar until it is dropped.
pub fn progress() -> impl FnMut(&str, u64, u64) {
    let mut bar = Bar::default();
    move |stage, done_bytes, total_bytes| bar.show(Some(&Progress { stage: stage.into(), done_bytes, total_bytes }))
}

/// Downloads block, which the runtime's own thread must not.
pub async fn off_runtime(work: impl FnOnce() -> Result<(), Error> + Send + 'static) -> Result<(), Error> {
    tokio::task::spawn_blocking(work).await.map_err(failed)?
}

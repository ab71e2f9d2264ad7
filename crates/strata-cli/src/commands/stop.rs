use std::time::Duration;

use strata_core::protocol::admin::Order;

use super::say;
use crate::daemon::Daemon;
use crate::error::Error;

pub async fn run(daemon: &Daemon) -> Result<(), Error> {
    stop(daemon).await?;
    say("stopped")
}

pub async fn stop(daemon: &Daemon) -> Result<(), Error> {
    let pid = daemon.order("stop", &Order::default()).await?.pid;
    // The socket is the last thing to go. A supervisor may put a new daemon behind it at once.
    while daemon.status().await.is_ok_and(|status| status.pid == pid) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

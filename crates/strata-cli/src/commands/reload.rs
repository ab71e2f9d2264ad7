use strata_core::protocol::admin::Order;

use super::Ending;
use crate::daemon::Daemon;
use crate::error::Error;

pub async fn run(daemon: &Daemon, Ending { force, output }: Ending) -> Result<(), Error> {
    let status = daemon.order("reload", &Order { model: None, force }).await?;
    output.show(&status, [format!("reloaded, with {}", status.model)])
}

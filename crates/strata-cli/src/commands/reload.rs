use strata_core::protocol::admin::Order;

use super::Ending;
use crate::daemon::Daemon;
use crate::error::Error;

pub async fn run(daemon: &Daemon, Ending { force, output }: Ending) -> Result<(), Error> {
    let status = daemon.order("reload", &Order { model: None, force }).await?;
    let names = Vec::from_iter(status.models.keys().cloned()).join(", ");
    output.show(&status, [format!("reloaded, with {}", if names.is_empty() { &status.model } else { &names })])
}

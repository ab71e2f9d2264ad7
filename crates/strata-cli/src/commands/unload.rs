use strata_core::protocol::admin::Order;

use super::say;
use crate::daemon::Daemon;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// End running requests instead of waiting for them
    #[arg(long)]
    force: bool,
}

pub async fn run(daemon: &Daemon, Arguments { force }: Arguments) -> Result<(), Error> {
    say(format!("unloaded {}", daemon.order("unload", &Order { model: None, force }).await?.model))
}

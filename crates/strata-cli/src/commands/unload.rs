use strata_core::protocol::admin::Order;

use super::Output;
use crate::daemon::Daemon;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// End running requests instead of waiting for them
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    output: Output,
}

pub async fn run(daemon: &Daemon, Arguments { force, output }: Arguments) -> Result<(), Error> {
    let status = daemon.order("unload", &Order { model: None, force }).await?;
    output.show(&status, [format!("unloaded {}", status.model)])
}

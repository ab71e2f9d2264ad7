use strata_core::protocol::admin::Order;

use super::Ending;
use crate::daemon::Daemon;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// One of several, by its name [default: all]
    model: Option<String>,
    #[command(flatten)]
    ending: Ending,
}

pub async fn run(daemon: &Daemon, Arguments { model, ending }: Arguments) -> Result<(), Error> {
    let status = daemon.order("unload", &Order { model: model.clone(), force: ending.force }).await?;
    let all = if status.models.is_empty() { &status.model } else { "all models" };
    ending.output.show(&status, [format!("unloaded {}", model.as_deref().unwrap_or(all))])
}

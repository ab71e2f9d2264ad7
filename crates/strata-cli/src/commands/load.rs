use strata_core::hub::name::anchor;
use strata_core::protocol::admin::Order;

use super::Output;
use crate::daemon::Daemon;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// A .gguf file, a Hugging Face folder, or owner/repo[:QUANT] [default: the daemon's model]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    model: Option<String>,
    /// End running requests instead of waiting for them
    #[arg(long, requires = "model")]
    force: bool,
    #[command(flatten)]
    output: Output,
}

pub async fn run(daemon: &Daemon, Arguments { model, force, output }: Arguments) -> Result<(), Error> {
    let served = daemon.status().await?.model;
    let here = std::env::current_dir()?;
    let model = model.filter(|model| *model != served).map(|model| anchor(&model, &here));
    let status = daemon.order("load", &Order { model, force }).await?;
    output.show(&status, [format!("loaded {}", status.model)])
}

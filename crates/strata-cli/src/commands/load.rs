use strata_core::hub::name::anchor;
use strata_core::protocol::admin::Order;

use super::Output;
use crate::daemon::Daemon;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// One of several by its name, or else a .gguf file, a folder or owner/repo[:QUANT] [default: the daemon's model]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    model: Option<String>,
    /// End running requests instead of waiting for them
    #[arg(long, requires = "model")]
    force: bool,
    #[command(flatten)]
    output: Output,
}

pub async fn run(daemon: &Daemon, Arguments { model, force, output }: Arguments) -> Result<(), Error> {
    let before = daemon.status().await?;
    let has_several = !before.models.is_empty() || before.model.is_empty();
    let here = std::env::current_dir()?;
    let model = if has_several {
        model
    } else {
        model.filter(|model| *model != before.model).map(|model| anchor(&model, &here))
    };
    let status = daemon.order("load", &Order { model: model.clone(), force }).await?;
    let name = model.filter(|_| has_several).unwrap_or_else(|| status.model.clone());
    output.show(&status, [format!("loaded {name}")])
}

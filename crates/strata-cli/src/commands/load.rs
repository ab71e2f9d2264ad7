use strata_core::hub::name::anchor;
use strata_core::hub::spelling::in_full;
use strata_core::protocol::admin::{Order, Status};

use super::Output;
use crate::daemon::Daemon;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// One of several by its name, or else any model that stratad's --model takes [default: the daemon's model]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    model: Option<String>,
    /// End running requests instead of waiting for them
    #[arg(long, requires = "model")]
    force: bool,
    #[command(flatten)]
    output: Output,
}

pub async fn run(daemon: &Daemon, Arguments { model, force, output }: Arguments) -> Result<(), Error> {
    let (name, status) = load(daemon, model, force).await?;
    output.show(&status, [format!("loaded {name}")])
}

/// Returns the name that the model is served under.
pub async fn load(daemon: &Daemon, model: Option<String>, force: bool) -> Result<(String, Status), Error> {
    let before = daemon.status().await?;
    let has_several = !before.models.is_empty() || before.model.is_empty();
    let here = std::env::current_dir()?;
    let model = if has_several {
        model.map(|model| served_name(&before, model))
    } else {
        model.map(|model| if model == before.model { model } else { anchor(&model, &here) })
    };
    let is_loaded = |model: &String| !has_several && [model, &in_full(model)].contains(&&before.model);
    let status = daemon.order("load", &Order { model: model.clone().filter(|model| !is_loaded(model)), force }).await?;
    Ok((model.filter(|_| has_several).unwrap_or_else(|| status.model.clone()), status))
}

/// The full name, if only that is among the daemon's several.
fn served_name(status: &Status, name: String) -> String {
    let full = in_full(&name);
    if !status.models.contains_key(&name) && status.models.contains_key(&full) { full } else { name }
}

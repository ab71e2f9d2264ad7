use std::path::PathBuf;

use strata_core::hub;
use strata_core::protocol::admin::CachedPrompts;
use strata_core::store::prompts::PromptFolder;
use strata_core::system::terminal::size;

use super::Output;
use super::model::failed;
use crate::daemon::Target;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_enum, default_value_t = Action::Show)]
    action: Action,
    /// The folder [default: the running daemon's, or else ~/.cache/strata/prompts]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Action {
    Show,
    Clear,
}

pub async fn run(target: &Target, Arguments { action, cache_dir, output }: Arguments) -> Result<(), Error> {
    // A system service's folder is closed to everyone but the daemon.
    let daemon = if cache_dir.is_some() { None } else { target.connect_if_running().await? };
    let found = match (daemon, action) {
        (Some(daemon), Action::Show) => daemon.cached_prompts().await?,
        (Some(daemon), Action::Clear) => daemon.clear_cached_prompts().await?,
        (None, _) => without_daemon(cache_dir, action)?,
    };
    let CachedPrompts { folder, files, bytes } = &found;
    let bytes = size(*bytes);
    let line = match action {
        Action::Show => format!("{folder} holds {bytes} of cached prompts, in {files} files"),
        Action::Clear => format!("removed {bytes} of cached prompts from {folder}"),
    };
    output.show(&found, [line])
}

fn without_daemon(cache_dir: Option<PathBuf>, action: Action) -> Result<CachedPrompts, Error> {
    let folder = PromptFolder::new(cache_dir.map_or_else(hub::prompt_folder, Ok).map_err(failed)?);
    let found = match action {
        Action::Show => folder.summary(),
        Action::Clear => folder.clear(),
    };
    found.map_err(|error| Error::Failed(format!("{}: {error}", folder.path().display())))
}

//! One file per command.

mod bench;
mod cache;
mod chat;
mod completions;
mod connect;
mod convert;
mod doctor;
mod inspect;
mod list;
mod load;
mod model;
mod monitor;
mod pull;
mod reload;
mod requests;
mod rm;
mod run;
mod status;
mod stop;
mod unload;

use std::io::{Write, stdout};

use strata_core::protocol::admin::Status;
use strata_core::system::terminal::printable;

use crate::daemon::Target;
use crate::error::Error;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the daemon's state
    #[command(visible_alias = "ps")]
    Status(Output),
    /// Watch the state, the speed and the requests, until Ctrl+C
    #[command(visible_alias = "top")]
    Monitor(Output),
    /// Talk to the model
    Chat(chat::Arguments),
    /// Load a model and talk to it, starting a daemon if none runs
    Run(run::Arguments),
    /// Print the settings that point a client at this daemon
    Connect(connect::Arguments),
    /// Load a model, or switch to another
    Load(load::Arguments),
    /// End a model's engine and free its memory
    Unload(unload::Arguments),
    /// Read the config again and replace the engines
    Reload(Ending),
    /// Stop the daemon, and wait until it is gone
    Stop,
    /// List recent requests, newest first
    Requests(Output),
    /// Show or clear the prompts that are cached on disk
    Cache(cache::Arguments),
    /// Download a model, or verify and update it
    Pull(pull::Arguments),
    /// List the models on disk
    #[command(alias = "ls")]
    List(Output),
    /// Delete a model from disk
    #[command(aliases = ["remove", "delete"])]
    Rm(rm::Arguments),
    /// Show a model's architecture, sizes and the memory that it needs, without loading it
    #[command(visible_alias = "show")]
    Inspect(inspect::Arguments),
    /// Write a model as a GGUF
    Convert(convert::Arguments),
    /// Measure prefill and decode on this machine
    Bench(bench::Arguments),
    /// Check this machine, and say how to mend what is wrong
    Doctor(doctor::Arguments),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(hide = true, alias = "start")]
    Serve {
        #[arg(allow_hyphen_values = true)]
        flags: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct Output {
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Ending {
    /// End running requests instead of waiting for them
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    output: Output,
}

impl Command {
    pub async fn run(self, target: &Target) -> Result<(), Error> {
        match self {
            Self::Status(arguments) => status::run(&target.connect().await?, arguments).await,
            Self::Chat(arguments) => chat::run(&target.connect().await?, arguments).await,
            Self::Run(arguments) => run::run(target, arguments).await,
            Self::Serve { .. } => Err(Error::Usage("the server is `stratad`; `strata run MODEL` starts it too".into())),
            Self::Connect(arguments) => connect::run(target, arguments).await,
            Self::Load(arguments) => load::run(&target.connect().await?, arguments).await,
            Self::Unload(arguments) => unload::run(&target.connect().await?, arguments).await,
            Self::Reload(arguments) => reload::run(&target.connect().await?, arguments).await,
            Self::Stop => stop::run(&target.connect().await?).await,
            Self::Requests(arguments) => requests::run(&target.connect().await?, arguments).await,
            Self::Inspect(arguments) => model::off_runtime(|| inspect::run(arguments)).await,
            Self::Convert(arguments) => model::off_runtime(|| convert::run(arguments)).await,
            Self::Bench(arguments) => model::off_runtime(|| bench::run(arguments)).await,
            Self::Monitor(output) => monitor::run(&target.connect().await?, output).await,
            Self::Pull(arguments) => model::off_runtime(|| pull::run(arguments)).await,
            Self::Cache(arguments) => cache::run(target, arguments).await,
            Self::List(output) => list::run(output),
            Self::Rm(arguments) => rm::run(arguments),
            Self::Doctor(arguments) => doctor::run(target, arguments).await,
            Self::Completions { shell } => completions::run(shell),
        }
    }
}

impl Output {
    fn show(&self, value: &impl serde::Serialize, lines: impl IntoIterator<Item = String>) -> Result<(), Error> {
        if self.json { say_json(value) } else { say_lines(lines) }
    }
}

/// The status of one model, of a daemon that may have several. Its default takes any other name.
fn pick(mut status: Status, name: Option<&str>) -> Result<Status, Error> {
    let is_named = |model: &Status| {
        name.is_some_and(|name| model.model == name || model.aliases.iter().any(|alias| alias == name))
    };
    let models = std::mem::take(&mut status.models);
    if let Some(named) = models.values().find(|model| is_named(model)) {
        return Ok(named.clone());
    }
    if !status.model.is_empty() {
        return Ok(status);
    }
    let names = Vec::from_iter(models.into_keys()).join(", ");
    Err(Error::Usage(format!("the daemon has no default model; pass --model with one of: {names}")))
}

/// `time` is in RFC 3339.
fn local_time(time: &str, format: &str) -> String {
    let local = time.parse().map(|time: jiff::Timestamp| time.to_zoned(jiff::tz::TimeZone::system()));
    local.map_or(time.into(), |local| local.strftime(format).to_string())
}

/// Prints one line. Unlike `println!`, a closed pipe is no panic.
fn say(line: impl AsRef<str>) -> Result<(), Error> {
    Ok(writeln!(stdout(), "{}", printable(line.as_ref(), &[]))?)
}

fn say_lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<(), Error> {
    for line in lines {
        say(line)?;
    }
    Ok(())
}

fn say_json(value: &impl serde::Serialize) -> Result<(), Error> {
    Ok(writeln!(stdout(), "{}", serde_json::to_string_pretty(value).map_err(std::io::Error::from)?)?)
}

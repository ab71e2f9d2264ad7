use std::fs::{self, File};
use std::io::{Write, stderr};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Stdio;
use std::time::Duration;

use strata_core::hub::name::anchor;
use strata_core::system::user_folder;

use super::{chat, load, stop};
use crate::daemon::{Daemon, Target};
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// As for `strata load`
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    model: String,
    #[command(flatten)]
    options: chat::Options,
}

pub async fn run(target: &Target, Arguments { model, options }: Arguments) -> Result<(), Error> {
    let (daemon, is_ours) = match target.connect().await {
        Err(Error::NoDaemon(_)) => (start(target, &model).await?, true),
        running => (running?, false),
    };
    let loaded = load::load(&daemon, Some(model), false).await;
    if is_ours && loaded.is_err() {
        stop::stop(&daemon).await?;
    } else if is_ours {
        writeln!(stderr(), "Started stratad at http://{}; `strata stop` ends it.", daemon.status().await?.address)?;
    }
    chat::run(&daemon, chat::Arguments { model: Some(loaded?.0), options }).await
}

/// It is lazy, so that it outlives a load that fails, and can say why.
async fn start(target: &Target, model: &str) -> Result<Daemon, Error> {
    let folder = user_folder("XDG_STATE_HOME", ".local/state");
    let folder = folder.ok_or(Error::Failed("there is no folder for stratad's log; set HOME".into()))?.join("strata");
    fs::create_dir_all(&folder)?;
    let log = folder.join("stratad.log");
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&log)?;
    let beside = std::env::current_exe()?.with_file_name("stratad");
    let mut command = tokio::process::Command::new(if beside.exists() { beside } else { "stratad".into() });
    command.arg("--lazy").arg(format!("--model={}", anchor(model, &std::env::current_dir()?)));
    if let Some(socket) = &target.socket {
        command.arg("--socket").arg(socket);
    }
    // In a group of its own, which neither Ctrl+C nor the closing of the terminal reaches.
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(file).process_group(0);
    let mut child = command.spawn().map_err(|error| Error::Failed(format!("cannot start stratad: {error}")))?;
    loop {
        tokio::time::sleep(Duration::from_millis(20)).await;
        match target.connect().await {
            Err(Error::NoDaemon(_)) if child.try_wait()?.is_none() => {}
            Err(Error::NoDaemon(_)) => {
                let text = fs::read_to_string(&log)?;
                return Err(Error::Failed(format!("stratad did not start:\n{}", text.trim_end())));
            }
            connected => return connected,
        }
    }
}

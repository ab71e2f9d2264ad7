//! `strata`: talks to a running stratad over its admin socket, and manages the model cache.

mod commands;
mod daemon;
mod error;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;
use strata_core::system::terminal::printable;

use crate::commands::Command;
use crate::daemon::Target;
use crate::error::Error;

/// Controls stratad, and manages its models.
#[derive(Parser)]
#[command(name = "strata", version)]
#[command(after_help = "Exit status: 0 done, 1 refused or failed, 2 wrong usage, 3 no daemon is running.")]
struct Arguments {
    #[command(flatten)]
    target: Target,
    #[command(subcommand)]
    command: Command,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Arguments { target, command } = Arguments::parse();
    match command.run(&target).await {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has all that it wants.
        Err(Error::Io(error)) if error.kind() == ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            let _nobody_reads = writeln!(std::io::stderr(), "strata: {}", printable(&error.to_string(), &['\n']));
            error.exit_code()
        }
    }
}

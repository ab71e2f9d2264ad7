use std::io::{Write, stdout};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::error::Error;

pub fn run(shell: Shell) -> Result<(), Error> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Arguments::command(), "strata", &mut script);
    Ok(stdout().write_all(&script)?)
}

use std::io::{IsTerminal, Write, stderr, stdin};

use serde_json::json;
use strata_core::hub::inventory::{self, Removal};
use strata_core::hub::spelling::from_address;
use strata_core::system::terminal::{printable, size};

use super::Output;
use super::model::failed;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// A name from `strata list`. Without a :QUANT, all of the repository and its conversions
    model: String,
    /// Keep the conversions, which go on working
    #[arg(long)]
    originals: bool,
    /// Do not ask, even in a terminal
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(Arguments { model, originals, yes, output }: Arguments) -> Result<(), Error> {
    let model = from_address(&model).unwrap_or(model);
    if originals && model.contains(':') {
        return Err(Error::Usage("--originals takes a repository, without a :QUANT".into()));
    }
    let mut removal = inventory::removal(&model).map_err(failed)?;
    if originals {
        removal.conversions.clear();
    }
    if !yes && stdin().is_terminal() && stderr().is_terminal() {
        confirm(&mut removal)?;
    }
    let freed_bytes = removal.carry_out().map_err(failed)?;
    let report = json!({"name": model, "freed_bytes": freed_bytes});
    output.show(&report, [format!("removed {model}, which frees {}", size(freed_bytes))])
}

/// Only where more would go than the one row of `strata list` that was named.
fn confirm(removal: &mut Removal) -> Result<(), Error> {
    if removal.downloads.len() + removal.conversions.len() < 2 {
        return Ok(());
    }
    writeln!(stderr(), "This deletes:")?;
    for (kind, entries) in [("downloaded", &removal.downloads), ("converted", &removal.conversions)] {
        for entry in entries {
            writeln!(stderr(), "  {}  {}, {kind}", printable(&entry.name, &[]), size(entry.bytes))?;
        }
    }
    let has_both = !removal.downloads.is_empty() && !removal.conversions.is_empty();
    write!(stderr(), "Delete all (y), {}or nothing (N)? ", if has_both { "only the originals (o), " } else { "" })?;
    match stdin().lines().next().transpose()?.unwrap_or_default().trim().to_lowercase().as_str() {
        "y" | "yes" => {}
        "o" | "originals" if has_both => removal.conversions.clear(),
        _ => return Err(Error::Failed("nothing was deleted".into())),
    }
    Ok(())
}

use std::path::PathBuf;

use serde_json::json;
use strata_core::hub::conversions;
use strata_core::hub::name::{Located, Network, locate_mtp};
use strata_core::hub::spelling::in_full;
use strata_core::model;
use strata_core::store;

use super::Output;
use super::model::{failed, find, progress, watcher};
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// owner/repo[:QUANT]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    model: String,
    #[command(flatten)]
    output: Output,
}

pub fn run(Arguments { model, output }: Arguments) -> Result<(), Error> {
    let model = in_full(&model);
    let files = find(&model, Network::Always)?;
    let header = model::open_runnable(&files.path).map_err(failed)?;
    locate_mtp(&model, &files.path, &header, Network::Always, &mut watcher()).map_err(failed)?;
    let path = prepare(files).map_err(failed)?;
    let path = path.to_string_lossy();
    output.show(&json!({"name": model, "path": path}), [format!("{model} is ready, in {path}")])
}

/// Converts the model now, so that its first start need not.
fn prepare(files: Located) -> Result<PathBuf, store::Error> {
    conversions::open(&files.path, files.quantize.as_ref(), &mut progress())?;
    Ok(files.quantize.map_or(files.path, |quantize| quantize.file))
}

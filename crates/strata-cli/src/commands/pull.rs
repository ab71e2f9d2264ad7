use std::path::PathBuf;

use serde_json::json;
use strata_core::model::Spec;
use strata_core::store::name::{Located, Network};
use strata_core::store::{self, Header, conversions};

use super::Output;
use super::model::{failed, find, progress};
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
    let files = find(&model, Network::Always)?;
    let path = prepare(files).map_err(failed)?;
    let path = path.to_string_lossy();
    output.show(&json!({"name": model, "path": path}), [format!("{model} is ready, in {path}")])
}

/// Checks that the model can run, and converts it now so that its first start need not.
fn prepare(files: Located) -> Result<PathBuf, store::Error> {
    Spec::read(&Header::read(&files.path)?)?;
    let Some(quantize) = files.quantize else { return Ok(files.path) };
    let mut show = progress();
    let stage = format!("quantizing to {}", quantize.format);
    conversions::open(&files.path, &quantize, &mut |done, total| show(&stage, done, total))?;
    Ok(quantize.file)
}

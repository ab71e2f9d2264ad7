use std::path::PathBuf;

use strata_core::model::{self, convert, target_format};
use strata_core::system::terminal::size;

use super::model::{failed, fetch, progress};
use super::say;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face folder, owner/repo[:QUANT], or a .gguf file
    model: String,
    /// The GGUF file to write
    output: PathBuf,
    /// Q8_0, Q4_0, F16, BF16 or F32 [default: Q8_0]
    #[arg(long = "type", visible_alias = "quant", value_name = "TYPE")]
    format: Option<String>,
    /// Replace the output if it exists
    #[arg(long)]
    force: bool,
}

pub fn run(Arguments { model, output, format, force }: Arguments) -> Result<(), Error> {
    if output.exists() && !force {
        return Err(failed(format!("{} exists; choose another name, or pass --force", output.display())));
    }
    let format = format.as_deref().map(target_format).transpose().map_err(|error| Error::Usage(error.to_string()))?;
    let files = fetch(&model)?;
    let named = target_format(files.quantize.as_ref().map_or("Q8_0", |quantize| &quantize.format)).map_err(failed)?;
    if let Some(format) = format.filter(|&format| files.quantize.is_some() && format != named) {
        return Err(Error::Usage(format!("the model's name says {named} and --type says {format}; give only one")));
    }
    let header = model::open(&files.path).map_err(failed)?;
    let format = format.unwrap_or(named);
    let mut show = progress();
    convert(&header, format, &output, &mut move |done, total| show("converting", done, total)).map_err(failed)?;
    say(format!("wrote {}: {format}, {}", output.display(), size(output.metadata()?.len())))
}

use serde_json::json;
use strata_core::hub::inventory;
use strata_core::system::terminal::size;

use super::Output;
use super::model::failed;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// A name from `strata list`. Without a :QUANT, all of the repository and its conversions
    model: String,
    #[command(flatten)]
    output: Output,
}

pub fn run(Arguments { model, output }: Arguments) -> Result<(), Error> {
    let freed_bytes = inventory::remove(&model).map_err(failed)?;
    let report = json!({"name": model, "freed_bytes": freed_bytes});
    output.show(&report, [format!("removed {model}, which frees {}", size(freed_bytes))])
}

use serde::Serialize;
use strata_core::hub::inventory;
use strata_core::model;
use strata_core::store::Header;
use strata_core::system::terminal::size;

use super::model::failed;
use super::{Output, local_time};
use crate::error::Error;

#[derive(Serialize)]
pub struct Listed {
    pub name: String,
    /// This and the path are `None` for what is unfinished.
    architecture: Option<String>,
    pub path: Option<String>,
    bytes: u64,
    modified: String,
    #[serde(skip)]
    pub header: Option<Header>,
}

/// What Strata can run, and what it has begun to fetch. The cache also holds other programs' models.
pub fn models() -> Result<Vec<Listed>, Error> {
    let listed = |entry: inventory::Entry| {
        let header = match &entry.path {
            Some(path) => Some(model::open_runnable(path).ok()?),
            None => None,
        };
        let architecture =
            header.as_ref().and_then(|header| header.metadata.require::<&str>("general.architecture").ok());
        Some(Listed {
            name: entry.name,
            architecture: architecture.map(String::from),
            path: entry.path.map(|path| path.to_string_lossy().into()),
            bytes: entry.bytes,
            modified: format!("{:.0}", jiff::Timestamp::try_from(entry.modified).unwrap_or_default()),
            header,
        })
    };
    Ok(inventory::list().map_err(failed)?.into_iter().filter_map(listed).collect())
}

pub fn run(output: Output) -> Result<(), Error> {
    let models = models()?;
    let Some(width) = models.iter().map(|model| model.name.chars().count()).max() else {
        return output.show(&models, ["no models yet; `strata pull OWNER/REPO` downloads one".into()]);
    };
    let cells = |model: &Listed| {
        let architecture = model.architecture.clone().unwrap_or_else(|| "(unfinished)".into());
        [model.name.clone(), architecture, size(model.bytes), local_time(&model.modified, "%F")]
    };
    let rows =
        [["NAME", "ARCHITECTURE", "SIZE", "MODIFIED"].map(String::from)].into_iter().chain(models.iter().map(cells));
    output.show(&models, rows.map(|[name, kind, size, day]| format!("{name:<width$}  {kind:<12}{size:>12}  {day}")))
}

//! A Hugging Face folder, seen as the GGUF that it would convert to. What all families share is done here.

mod config;
mod pooling;
mod quantized;
mod settings;
mod tensors;
mod unread;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use config::Config;
pub use pooling::POOLING_CONFIG;

use super::Family;
use crate::store::{Checkpoint, Error, Header, Metadata, Tensor};

/// Hugging Face's names, each with GGUF's.
pub type Names = &'static [(&'static str, &'static str)];

pub struct Import {
    pub config: Config,
    /// Until [`Import::rename`], the tensors under their own names.
    pub stored: Checkpoint,
    family: &'static Family,
    metadata: Metadata,
    /// By layer and GGUF's stem.
    tensors: BTreeMap<(Option<usize>, &'static str), Tensor>,
    /// For errors.
    path: PathBuf,
}

pub fn read(folder: &Path) -> Result<Header, Error> {
    let mut config = Config::read(folder)?;
    let family = config.family()?;
    (family.complete_config)(&mut config)?;
    let mut import = Import {
        family,
        config,
        stored: Checkpoint::read(folder)?,
        metadata: Metadata::default(),
        tensors: BTreeMap::new(),
        path: folder.into(),
    };
    import.import_settings()?;
    import.import_pooling()?;
    let tensors = import.import_tensors()?;
    unread::refuse_unread(&import.config)?;
    Ok(Header { metadata: import.metadata, tensors, folder: Some(folder.into()) })
}

/// The `mtp.*` tensors of one safetensors file, for this model.
pub fn read_mtp(path: &Path, model: &Header) -> Result<BTreeMap<String, Tensor>, Error> {
    let mut stored = Checkpoint::default();
    stored.add(path)?;
    stored.tensors.retain(|name, _| name.starts_with("mtp."));
    stored.raw.retain(|name, _| name.starts_with("mtp."));
    let family = Family::of(model)?;
    let config = settings::config_of(family, &model.metadata);
    let metadata = model.metadata.clone();
    Import { config, stored, family, metadata, tensors: BTreeMap::new(), path: path.into() }.import_tensors()
}

/// Needs only the folder's config.json.
pub fn check_family(folder: &Path) -> Result<(), Error> {
    Config::read(folder)?.family()?;
    Ok(())
}

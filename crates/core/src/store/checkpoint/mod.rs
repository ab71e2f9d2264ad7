//! A Hugging Face folder, seen as the GGUF that it would convert to.

mod config;
mod encoder;
mod safetensors;
mod tensors;

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;

pub use self::encoder::{has_encoder, read_encoder};
use super::{Error, Header, Metadata, Tensor};

pub fn read(folder: &Path) -> Result<Header, Error> {
    let config = config::Config::read(&folder.join("config.json"))?;
    let stored = safetensors::Checkpoint::read(folder)?;
    let mut header = Header { metadata: config.metadata(&stored)?, folder: Some(folder.into()), ..Header::default() };
    header.tensors = tensors::rename(&config, stored.tensors, folder)?;
    Ok(header)
}

/// The `mtp.*` tensors of one safetensors file, for the model with these settings.
pub fn read_mtp(path: &Path, model: &Metadata) -> Result<BTreeMap<String, Tensor>, Error> {
    let mut stored = safetensors::Checkpoint::default();
    stored.add(path)?;
    stored.tensors.retain(|name, _| name.starts_with("mtp."));
    tensors::rename(&config::Config::of_model(model)?, stored.tensors, path)
}

pub fn check_architecture(folder: &Path) -> Result<(), Error> {
    config::Config::read(&folder.join("config.json")).map(drop)
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let text = std::fs::read_to_string(path).map_err(Error::io(path))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::Corrupt { path: path.into(), problem: error.to_string() })
}

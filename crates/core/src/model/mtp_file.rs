//! An MTP layer from a file of its own, for models that were published without theirs.

use std::path::Path;

use super::import;
use crate::store::{Error, Header};

const MARKER: &str = ".nextn.eh_proj.weight";

/// The number of the layer that drafts tokens, if there is one.
pub fn mtp_layer(header: &Header) -> Option<usize> {
    header.tensors.keys().filter_map(|name| name.strip_prefix("blk.")?.strip_suffix(MARKER)?.parse().ok()).min()
}

/// The same model, with the MTP layer of a GGUF or safetensors file in the place of any that it has.
pub fn with_mtp_from(model: &Header, path: &Path) -> Result<Header, Error> {
    let other = if path.extension().is_some_and(|extension| extension == "safetensors") {
        Header { tensors: import::read_mtp(path, model)?, ..Header::default() }
    } else {
        super::open(path)?
    };
    let Some(their_layer) = mtp_layer(&other) else {
        let path = path.display();
        return Err(Error::Unsupported(format!("--mtp {path} holds no MTP layer (no mtp.* or nextn.* tensors)")));
    };

    let architecture: &str = model.metadata.require("general.architecture")?;
    let blocks_key = format!("{architecture}.block_count");
    let mtp_key = format!("{architecture}.nextn_predict_layers");
    let depth = model.metadata.require::<u32>(&blocks_key)?.saturating_sub(model.metadata.get(&mtp_key)?.unwrap_or(0));
    let mut header = model.clone();
    header.metadata.set(blocks_key, depth.saturating_add(1));
    header.metadata.set(mtp_key, 1u32);

    let theirs = format!("blk.{their_layer}.");
    let ours = format!("blk.{depth}.");
    header.tensors.retain(|name, _| !name.starts_with(&ours));
    for (name, tensor) in other.tensors {
        if let Some(stem) = name.strip_prefix(&theirs) {
            header.tensors.insert(format!("{ours}{stem}"), tensor);
        }
    }
    Ok(header)
}

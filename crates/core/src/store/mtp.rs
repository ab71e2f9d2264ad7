//! An MTP layer from a file of its own, for models that were published without theirs.

use std::path::Path;

use super::{Error, Header, checkpoint};

const MARKER: &str = ".nextn.eh_proj.weight";

impl Header {
    /// The number of the layer that drafts tokens, if there is one.
    pub(crate) fn mtp_layer(&self) -> Option<usize> {
        self.tensors.keys().filter_map(|name| name.strip_prefix("blk.")?.strip_suffix(MARKER)?.parse().ok()).min()
    }

    /// The same model, with the MTP layer of a GGUF or safetensors file in the place of any that it has.
    pub(crate) fn with_mtp_from(&self, path: &Path) -> Result<Self, Error> {
        let other = match path.extension().is_some_and(|extension| extension == "safetensors") {
            true => Self { tensors: checkpoint::read_mtp(path, &self.metadata)?, ..Self::default() },
            false => Self::read(path)?,
        };
        let absent =
            || Error::Unsupported(format!("--mtp {} holds no MTP layer (no mtp.* or nextn.* tensors)", path.display()));
        let theirs = format!("blk.{}.", other.mtp_layer().ok_or_else(absent)?);

        let (mut header, architecture) = (self.clone(), self.metadata.require::<&str>("general.architecture")?);
        let [blocks, drafting] = ["block_count", "nextn_predict_layers"].map(|key| format!("{architecture}.{key}"));
        let depth = self.metadata.require::<u32>(&blocks)?.saturating_sub(self.metadata.get(&drafting)?.unwrap_or(0));
        header.metadata.set(blocks, depth.saturating_add(1));
        header.metadata.set(drafting, 1u32);
        let ours = format!("blk.{depth}.");
        header.tensors.retain(|name, _| !name.starts_with(&ours));
        let layer = other
            .tensors
            .into_iter()
            .filter_map(|(name, tensor)| Some((ours.clone() + name.strip_prefix(&theirs)?, tensor)));
        header.tensors.extend(layer);
        Ok(header)
    }
}

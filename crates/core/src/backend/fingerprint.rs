//! A digest of all that decides what a page holds, beside its tokens. Cached prompts serve only under the same one.

use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};
use strata_kernels::CacheLayout;

use crate::protocol::engine::EngineConfig;
use crate::store::prompts::Key;
use crate::store::{Error, Sources, identity};

const THIS_PROGRAM: &str = "/proc/self/exe";
/// A GGUF holds these settings itself.
const SETTINGS: [&str; 3] = ["config.json", "preprocessor_config.json", "processor_config.json"];

/// Files count by their identity, since reading 60 GB again would take longer than the load. `arithmetic` names the
/// kernels, because each kind rounds and orders a page in its own way.
pub fn fingerprint(
    config: &EngineConfig,
    weights: &Sources,
    layout: CacheLayout,
    arithmetic: &str,
) -> Result<Key, Error> {
    let build = fs::metadata(THIS_PROGRAM).map_err(Error::io(Path::new(THIS_PROGRAM)))?;
    let mut settings = Vec::new();
    for folder in [&config.model].into_iter().chain(config.vision.as_ref().map(|vision| &vision.encoder)) {
        settings.extend(SETTINGS.map(|name| fs::read(folder.join(name)).ok()));
    }
    let image_tokens = config.vision.as_ref().map(|vision| vision.image_tokens);
    let arithmetic = (arithmetic, config.exact_activations);
    let all =
        (identity(&build), weights.identities()?, settings, image_tokens, config.rope_scaling, layout, arithmetic);
    Ok(Sha256::digest(format!("{all:?}")).into())
}

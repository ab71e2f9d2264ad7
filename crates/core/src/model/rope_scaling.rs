//! A longer context than the model's files allow, by the user's choice.

use crate::protocol::engine::{RopeKind, RopeScaling};
use crate::store::{Error, Header};

/// Puts this scaling in the place of the model's own.
pub fn scale_rope(header: &mut Header, scaling: RopeScaling) -> Result<(), Error> {
    let metadata = &mut header.metadata;
    let architecture = metadata.require::<&str>("general.architecture")?.to_string();
    let key = |name: &str| format!("{architecture}.{name}");
    let own_original = metadata.get(&key("rope.scaling.original_context_length"))?;
    let original = scaling.original_context.or(own_original).unwrap_or(metadata.require(&key("context_length"))?);
    let to_reach = scaling.wanted_context.map(|wanted| (wanted as f32 / original as f32).max(1.0));
    let factor = scaling.factor.or(to_reach).or(metadata.get(&key("rope.scaling.factor"))?);
    let (kind, factor) = match (scaling.kind, factor) {
        (RopeKind::None, _) => ("none", 1.0),
        (RopeKind::Linear, Some(factor)) => ("linear", factor),
        (RopeKind::Yarn, Some(factor)) => ("yarn", factor),
        (_, None) => return Err(Error::Unsupported("--rope-scaling needs --rope-scale or --max-context".into())),
    };
    metadata.set(key("rope.scaling.type"), kind);
    metadata.set(key("rope.scaling.factor"), factor);
    metadata.set(key("rope.scaling.original_context_length"), original);
    metadata.set(key("context_length"), (original as f32 * factor).ceil() as u32);
    Ok(())
}

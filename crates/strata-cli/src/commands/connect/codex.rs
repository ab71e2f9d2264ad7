//! Codex offers `apply_patch` only to a model that its catalog describes.

use serde_json::{Value, json};
use strata_core::protocol::admin::Status;

use super::{EFFORTS, KEY_VARIABLE, inputs, keep};
use crate::error::Error;

/// TOML, whose strings are written as JSON's.
pub fn config(status: &Status, base: &str) -> Result<Vec<String>, Error> {
    let catalog = keep("codex", status, base, &json!({ "models": [model(status)] }))?;
    let mut lines = vec![format!("model = {}", json!(status.model)), "model_provider = \"strata\"".into()];
    lines.push(format!("model_catalog_json = {}", json!(catalog)));
    lines.extend(status.max_context.map(|tokens| format!("model_context_window = {tokens}")));
    lines.extend(["", "[model_providers.strata]", "name = \"Strata\"", "wire_api = \"responses\""].map(String::from));
    lines.push(format!("base_url = {}", json!(base)));
    lines.extend(status.api_key.then(|| format!("env_key = \"{KEY_VARIABLE}\"")));
    Ok(lines)
}

fn model(status: &Status) -> Value {
    let efforts = if status.reasoning { &EFFORTS[..] } else { &[] };
    json!({
        "slug": status.model,
        "display_name": status.model,
        // An entry must have its own.
        "base_instructions": include_str!("codex_instructions.md"),
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        "context_window": status.max_context,
        "input_modalities": inputs(status),
        "supported_reasoning_levels": Vec::from_iter(efforts.iter().map(|effort| json!({ "effort": effort, "description": effort }))),
        "truncation_policy": { "mode": "tokens", "limit": 10_000 },
        "support_verbosity": false,
        "experimental_supported_tools": [],
        "visibility": "list",
        "supported_in_api": true,
        "priority": 0,
    })
}

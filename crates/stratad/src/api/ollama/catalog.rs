//! `/api/tags`, `/api/ps` and `/api/show`.

use std::time::{Duration, Instant};

use axum::extract::State;
use axum::{Extension, Json};
use serde_json::{Value, json};
use strata_core::protocol::admin::Purpose;
use strata_core::system::memory;

use crate::api::Api;
use crate::api::field::read_body;
use crate::api::reply::merged;
use crate::error::ApiError;
use crate::http::Received;
use crate::requests::Record;
use crate::setup::Outline;

/// Ollama's word for never is a date this far off.
const FOR_EVER: Duration = Duration::from_secs(200 * 365 * 24 * 3600);

pub async fn tags(State(api): State<Api>) -> Json<Value> {
    api.models.rescan().await;
    let mut models = Vec::new();
    for model in api.models.served() {
        let setup = model.setup();
        let outline = setup.outline().await;
        models.extend(setup.settings.names().map(|name| entry(name, outline.as_deref())));
    }
    Json(json!({ "models": models }))
}

pub async fn ps(State(api): State<Api>) -> Json<Value> {
    let mut models = Vec::new();
    for model in api.models.served() {
        let status = model.status();
        let Some(resident) = status.engine_pid.and_then(memory::resident) else { continue };
        let vram_bytes = status.engine.and_then(|stats| stats.gpu).map_or(0, |gpu| gpu.vram_used_bytes);
        let left = model.idle_until().map_or(FOR_EVER, |time| time.saturating_duration_since(Instant::now()));
        let running = json!({
            "size": resident.anonymous + resident.shared + vram_bytes,
            "size_vram": vram_bytes,
            "expires_at": (jiff::Timestamp::now() + left.min(FOR_EVER)).to_string(),
            "context_length": status.max_context,
        });
        models.push(merged(entry(&status.model, model.setup().known_outline().as_deref()), running));
    }
    Json(json!({ "models": models }))
}

pub async fn show(
    State(api): State<Api>,
    Extension(record): Extension<Record>,
    body: Received,
) -> Result<Json<Value>, ApiError> {
    let lease = body.lease.clone();
    let name = lease.run(move |_| read_body(&body, |request| request.any(&["model", "name"]).string())).await?;
    let model = api.service(Some(&name), &record).await?.model().await?;
    let outline = &model.outline;
    let template = model.chat.template().filter(|_| outline.purpose == Purpose::Generation);
    let capabilities = [
        ("completion", outline.purpose == Purpose::Generation),
        ("tools", template.is_some()),
        ("thinking", template.is_some_and(|(_, reasons)| reasons)),
        ("insert", template.is_some() && model.chat.can_infill()),
        ("vision", model.engine.vision.is_some()),
        ("embedding", outline.purpose == Purpose::Embedding),
    ];
    let architecture = &outline.architecture;
    Ok(Json(json!({
        "modified_at": outline.modified.to_string(),
        "template": template.map_or("", |(source, _)| source),
        "system": model.defaults.system,
        "details": details(outline),
        "capabilities": Vec::from_iter(capabilities.iter().filter(|(_, has)| *has).map(|(name, _)| name)),
        "model_info": {
            "general.architecture": architecture,
            "general.basename": model.name,
            "general.parameter_count": outline.parameters,
            format!("{architecture}.context_length"): model.max_context(),
            format!("{architecture}.embedding_length"): outline.hidden,
        },
    })))
}

/// A model that is not on disk yet has no outline.
fn entry(name: &str, outline: Option<&Outline>) -> Value {
    json!({
        "name": name,
        "model": name,
        "modified_at": outline.map_or(jiff::Timestamp::UNIX_EPOCH, |outline| outline.modified).to_string(),
        "size": outline.map_or(0, |outline| outline.bytes),
        "digest": outline.map_or("", |outline| &outline.digest),
        "details": outline.map_or(json!({}), details),
    })
}

fn details(outline: &Outline) -> Value {
    let millions = outline.parameters as f64 / 1e6;
    json!({
        "parent_model": "",
        "format": if outline.is_gguf { "gguf" } else { "safetensors" },
        "family": outline.architecture,
        "families": [outline.architecture],
        "parameter_size": if millions < 1e3 { format!("{millions:.1}M") } else { format!("{:.1}B", millions / 1e3) },
        "quantization_level": outline.weight_type,
    })
}

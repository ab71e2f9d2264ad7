//! What clients can learn about the models: the model list, and llama.cpp's `/props` and `/slots`.

use axum::Json;
use axum::extract::{Path, State};
use serde_json::{Value, json};
use strata_core::protocol::admin::{self, Purpose, Status};

use super::Api;
use crate::error::ApiError;
use crate::http::Named;
use crate::service::Service;

/// A list that the SDKs of both OpenAI and Anthropic read. Model pickers show only ids, so each alias has an entry.
pub async fn list(State(api): State<Api>) -> Json<Value> {
    api.models.rescan().await;
    let mut data = Vec::new();
    for status in api.models.served().iter().map(|model| model.status()) {
        data.extend([&status.model].into_iter().chain(&status.aliases).map(|id| entry(id, &status)));
    }
    let [first_id, last_id] = [data.first(), data.last()].map(|entry| entry.map(|entry| &entry["id"]));
    Json(json!({ "object": "list", "data": data, "has_more": false, "first_id": first_id, "last_id": last_id }))
}

/// A name means what it does in a request.
pub async fn one(State(api): State<Api>, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    let status = api.models.pick(Some(&name)).await?.status();
    Ok(Json(entry(if status.aliases.contains(&name) { &name } else { &status.model }, &status)))
}

pub async fn props(State(api): State<Api>, Named(name): Named) -> Result<Json<Value>, ApiError> {
    let service = Service { lifecycle: api.models.pick(name.as_deref()).await? };
    let model = service.model().await?;
    let status = service.lifecycle.status();
    let mut sampling = model.chat.sampling.clone();
    model.defaults.sampling.apply(&mut sampling);
    let template = model.chat.template();
    Ok(Json(json!({
        "model_alias": model.name,
        "total_slots": status.parallel,
        "is_sleeping": status.state == admin::State::Unloaded,
        "modalities": { "vision": model.engine.vision.is_some(), "audio": false },
        "chat_template": template.map(|(source, _)| source),
        // What a template cannot render is written into plain messages, so every template has these.
        "chat_template_caps": {
            "supports_system_role": template.is_some(),
            "supports_tools": template.is_some(),
            "supports_tool_calls": template.is_some(),
            "supports_parallel_tool_calls": template.is_some(),
            "supports_reasoning": template.is_some_and(|(_, reasons)| reasons),
        },
        "default_generation_settings": {
            "n_ctx": model.max_context(),
            "params": {
                "temperature": sampling.temperature,
                "top_k": sampling.top_k.unwrap_or(0),
                "top_p": sampling.top_p,
                "min_p": sampling.min_p,
                "repeat_penalty": sampling.repetition_penalty,
                "presence_penalty": sampling.presence_penalty,
                "frequency_penalty": sampling.frequency_penalty,
            },
        },
    })))
}

pub async fn slots(State(api): State<Api>, Named(name): Named) -> Result<Json<Value>, ApiError> {
    let status = api.models.pick(name.as_deref()).await?.status();
    let slot = |id| {
        let job = status.running.get::<usize>(id);
        json!({
            "id": id,
            "n_ctx": status.max_context,
            "is_processing": job.is_some(),
            "n_prompt_tokens": job.map_or(0, |job| job.prompt_tokens),
            "n_decoded": job.map_or(0, |job| job.generated_tokens),
        })
    };
    Ok(Json((0..status.parallel).map(slot).collect()))
}

fn entry(id: &str, status: &Status) -> Value {
    let inputs = if status.images { &["text", "image"][..] } else { &["text"] };
    let output = match status.purpose {
        None | Some(Purpose::Generation) => "text",
        Some(Purpose::Embedding) => "embeddings",
        Some(Purpose::Reranking) => "scores",
    };
    let state = match status.state {
        admin::State::Ready => "loaded",
        admin::State::Loading => "loading",
        admin::State::Unloaded | admin::State::Failed | admin::State::Stopping => "unloaded",
    };
    json!({
        "id": id,
        "object": "model",
        "created": 0,
        "owned_by": "strata",
        "aliases": status.aliases,
        "status": { "value": state },
        "meta": { "n_ctx": status.max_context },
        "architecture": { "input_modalities": inputs, "output_modalities": [output] },
        "type": "model",
        "display_name": id,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": status.max_context,
    })
}

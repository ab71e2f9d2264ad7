//! What clients can learn about the model: the model list, and llama.cpp's `/props` and `/slots`.

use axum::Json;
use axum::extract::{Path, State};
use serde_json::{Value, json};
use strata_core::protocol::admin::{self, Status};

use crate::error::ApiError;
use crate::service::Service;

/// A list that the SDKs of both OpenAI and Anthropic read. Model pickers show only ids, so each alias has an entry.
pub async fn list(State(service): State<Service>) -> Json<Value> {
    let status = service.status();
    let ids: Vec<_> = [&status.model].into_iter().chain(&status.aliases).collect();
    let data: Vec<_> = ids.iter().map(|id| entry(id, &status)).collect();
    Json(json!({ "object": "list", "data": data, "has_more": false, "first_id": ids.first(), "last_id": ids.last() }))
}

/// Every name is this model's, as it is in a request.
pub async fn one(State(service): State<Service>, Path(name): Path<String>) -> Json<Value> {
    let status = service.status();
    Json(entry(if status.aliases.contains(&name) { &name } else { &status.model }, &status))
}

pub async fn props(State(service): State<Service>) -> Result<Json<Value>, ApiError> {
    let model = service.model().await?;
    let status = service.status();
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

pub async fn slots(State(service): State<Service>) -> Json<Value> {
    let status = service.status();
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
    Json((0..status.parallel).map(slot).collect())
}

fn entry(id: &str, status: &Status) -> Value {
    let inputs = if status.images { &["text", "image"][..] } else { &["text"] };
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
        "architecture": { "input_modalities": inputs, "output_modalities": ["text"] },
        "type": "model",
        "display_name": id,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": status.max_context,
    })
}

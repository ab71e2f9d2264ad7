//! Anthropic's Messages.

mod deferred;
mod request;

use axum::extract::State;
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::Api;
use super::field::{Field, read_body};
use super::generation::GenerationRequest;
use super::reply::{Dialect, Frames, Kind, Moment, Part, Reply, Status, merged};
use super::responses::Shelf;
use super::run::{Cut, End};
use crate::error::ApiError;
use crate::http::Received;
use crate::requests::Record;

pub struct Messages;

pub async fn count_tokens(
    State(api): State<Api>,
    Extension(record): Extension<Record>,
    body: Received,
) -> Result<Json<Value>, ApiError> {
    let model = api.service_for(&body, &record).await?.model().await?;
    let lease = body.lease.clone();
    let count = lease.run(move |interest| {
        let generation = read_body(&body, |request| GenerationRequest::of(request, request::conversation(request)?))?;
        generation.count(&model, interest)
    });
    Ok(Json(json!({ "input_tokens": count.await? })))
}

pub fn error_body(error: &ApiError) -> Value {
    let mut body = error.body();
    body["error"]["type"] = match error.status().as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    }
    .into();
    // Claude Code compacts its history when it reads these words. The answer needs a place too.
    if let ApiError::ContextLength { tokens, limit } = *error {
        body["error"]["message"] =
            format!("prompt is too long: {tokens} tokens > {} maximum", limit.min(tokens - 1)).into();
    }
    body
}

impl Dialect for Messages {
    fn read(request: &Field, _: Shelf) -> Result<(GenerationRequest, Self), ApiError> {
        let mut generation = GenerationRequest::of(request, request::conversation(request)?)?;
        // In this API, 0 asks only for the prompt to be cached.
        if request.get("max_tokens").integer()? == Some(0) {
            generation.max_tokens = Some(0);
        }
        Ok((generation, Self))
    }

    fn whole(&self, replies: &[Reply]) -> String {
        merged(message(&replies[0]), json!({ "timings": replies[0].timings() })).to_string()
    }

    fn stream(&mut self, moment: Moment, reply: &Reply, out: &mut Frames) {
        let mut delta = |index, delta| out.named("content_block_delta", json!({ "index": index, "delta": delta }));
        match moment {
            Moment::Open => out.named("message_start", json!({ "message": message(reply) })),
            Moment::PartStart(index, part) => {
                out.named("content_block_start", json!({ "index": index, "content_block": block(part) }));
            }
            Moment::Delta(index, part, text) => match part.kind {
                Kind::Reasoning => delta(index, json!({ "type": "thinking_delta", "thinking": text })),
                Kind::Text => delta(index, json!({ "type": "text_delta", "text": text })),
                Kind::Call(_) => delta(index, json!({ "type": "input_json_delta", "partial_json": text })),
            },
            Moment::PartEnd(index, part) => {
                if part.kind == Kind::Reasoning {
                    delta(index, json!({ "type": "signature_delta", "signature": signature(part) }));
                }
                out.named("content_block_stop", json!({ "index": index }));
            }
            Moment::KeepAlive => out.named("ping", json!({})),
            Moment::End => {
                let timings = reply.timings();
                out.named("message_delta", json!({ "delta": stop(reply), "usage": usage(reply), "timings": timings }));
                out.named("message_stop", json!({ "timings": timings }));
            }
            Moment::Failed(error) => out.named("error", error_body(error)),
            Moment::Progress(_) | Moment::AllEnded(_) => {}
        }
    }
}

fn message(reply: &Reply) -> Value {
    let head = json!({
        "id": format!("msg_{}", reply.id),
        "type": "message",
        "role": "assistant",
        "model": reply.model.name,
        "content": Vec::from_iter(reply.parts.iter().map(block)),
        "usage": usage(reply),
    });
    merged(head, stop(reply))
}

fn block(part: &Part) -> Value {
    match &part.kind {
        Kind::Reasoning => json!({ "type": "thinking", "thinking": part.text, "signature": signature(part) }),
        Kind::Text => json!({ "type": "text", "text": part.text }),
        Kind::Call(name) => {
            let input = serde_json::from_str(&part.text).unwrap_or_else(|_| json!({}));
            json!({ "type": "tool_use", "id": format!("toolu_{}", part.id), "name": name, "input": input })
        }
    }
}

/// Clients drop a thinking block that has no signature. Nothing checks this one.
fn signature(part: &Part) -> &str {
    if part.status == Status::Growing { "" } else { &part.id }
}

fn stop(reply: &Reply) -> Value {
    let (reason, sequence) = match &reply.end {
        None => (None, None),
        Some(End::Stop) => (Some("end_turn"), None),
        Some(End::StopString(string)) => (Some("stop_sequence"), Some(string)),
        Some(End::Cut(Cut::MaxTokens | Cut::Loop)) => (Some("max_tokens"), None),
        Some(End::Cut(Cut::Context)) => (Some("model_context_window_exceeded"), None),
        Some(End::Calls) => (Some("tool_use"), None),
    };
    json!({ "stop_reason": reason, "stop_sequence": sequence })
}

/// The three input counts add up to the prompt.
fn usage(reply: &Reply) -> Value {
    let usage = reply.usage;
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
    })
}

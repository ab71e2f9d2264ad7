//! Anthropic's Messages.

mod request;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::field::{Field, read_body};
use super::generation::{GenerationRequest, Input};
use super::hints::with_defaults;
use super::reply::{Dialect, Frames, Kind, Moment, Part, Reply, Status, merged};
use super::run::End;
use crate::error::ApiError;
use crate::http::Received;
use crate::service::Service;

pub struct Messages;

pub async fn count_tokens(State(service): State<Service>, body: Received) -> Result<Json<Value>, Response> {
    let model = service.model().await.map_err(Messages::refuse)?;
    let lease = body.lease.clone();
    let count = lease.run(move |interest| {
        let conversation = with_defaults(&read_body(&body, request::conversation)?, &model);
        Ok(model.chat.count(&conversation, model.max_context(), interest)?)
    });
    Ok(Json(json!({ "input_tokens": count.await.map_err(Messages::refuse)? })))
}

impl Dialect for Messages {
    fn read(request: &Field) -> Result<(GenerationRequest, Self), ApiError> {
        let mut generation =
            GenerationRequest::read(request, Input::Conversation(request::conversation(request)?.into()))?;
        // In this API, 0 asks only for the prompt to be cached.
        if request.get("max_tokens").integer()? == Some(0) {
            generation.max_tokens = Some(0);
        }
        Ok((generation, Self))
    }

    fn whole(&self, reply: &Reply) -> String {
        merged(message(reply), json!({ "timings": reply.timings() })).to_string()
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
            Moment::Failed(error) => out.named("error", error.body()),
        }
    }

    fn refuse(error: ApiError) -> Response {
        let ApiError::ContextLength { tokens, limit } = error else { return error.into_response() };
        let mut body = error.body();
        // Claude Code compacts its history when it reads these words. The answer needs a place too.
        body["error"]["message"] =
            format!("prompt is too long: {tokens} tokens > {} maximum", limit.min(tokens - 1)).into();
        error.respond(body)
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
        Some(End::Length) => (Some("max_tokens"), None),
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

//! `/api/chat` and `/api/generate`, which differ only in where an answer's text goes.

use std::time::{Duration, Instant};

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};
use strata_core::protocol::admin;

use super::{error_body, nanoseconds, request};
use crate::api::answer::respond;
use crate::api::field::{Field, read_body};
use crate::api::generation::GenerationRequest;
use crate::api::reply::{Dialect, Frames, Kind, Moment, Part, Reply, Status, merged};
use crate::api::responses::Shelf;
use crate::api::{Api, model_name};
use crate::error::ApiError;
use crate::http::{Caller, Received};
use crate::lifecycle::{Handle, Request};
use crate::requests::Record;

struct Ollama<const IS_CHAT: bool> {
    arrival: Instant,
}

/// A request without a prompt only loads or unloads the model.
enum Asked<D> {
    Answer(Box<GenerationRequest>, D),
    KeepAlive(Option<Duration>),
}

pub async fn answer<const IS_CHAT: bool>(
    State(api): State<Api>,
    Extension(record): Extension<Record>,
    Extension(caller): Extension<Caller>,
    body: Received,
) -> Result<Response, ApiError> {
    let lease = body.lease.clone();
    let shelf = api.responses.shelf(&caller);
    let read = move |request: &Field| {
        let is_empty = |key| request.get(key).refuse((), "").is_ok();
        if ["messages", "prompt", "suffix", "images"].into_iter().all(is_empty) {
            return Ok((model_name(request), Asked::KeepAlive(request::keep_alive(request)?)));
        }
        let (mut generation, dialect) = Ollama::<IS_CHAT>::read(request, shelf)?;
        generation.scope_cache(&caller);
        Ok((model_name(request), Asked::Answer(generation.into(), dialect)))
    };
    let (name, asked) = lease.run(move |_| read_body(&body, read)).await?;
    let service = api.service(name.as_deref(), &record).await?;
    match asked {
        Asked::Answer(generation, dialect) => respond(service, record, lease, *generation, dialect).await,
        Asked::KeepAlive(idle_time) => {
            let reason = keep_alive(&service.lifecycle, idle_time).await?;
            let piece = Ollama::<IS_CHAT>::piece(&service.lifecycle.status().model, "", "", Vec::new());
            Ok(Json(merged(piece, json!({ "done": true, "done_reason": reason }))).into_response())
        }
    }
}

/// An unload ends no other request: a model that has some goes after the last.
async fn keep_alive(model: &Handle, idle_time: Option<Duration>) -> Result<&'static str, ApiError> {
    if idle_time == Some(Duration::ZERO) {
        model.keep_alive(Duration::ZERO);
        model
            .until(|status| status.state != admin::State::Ready || !status.running.is_empty() || status.queued > 0)
            .await;
        return Ok("unload");
    }
    let _place = model.take_place().await?;
    model.ask(Request::Load).await?;
    if let Some(idle_time) = idle_time {
        model.keep_alive(idle_time);
    }
    Ok("load")
}

impl<const IS_CHAT: bool> Dialect for Ollama<IS_CHAT> {
    const STREAM_TYPE: &str = "application/x-ndjson";

    fn read(request: &Field, _: Shelf) -> Result<(GenerationRequest, Self), ApiError> {
        let (other, route) = if IS_CHAT { ("prompt", "/api/generate") } else { ("messages", "/api/chat") };
        request.get(other).refuse((), &format!("it is a field of {route}"))?;
        let generation = if IS_CHAT { request::chat(request)? } else { request::generate(request)? };
        Ok((generation, Self { arrival: Instant::now() }))
    }

    fn whole(&self, replies: &[Reply]) -> String {
        let reply = &replies[0];
        let calls = reply.parts.iter().filter_map(call).collect();
        let piece = Self::piece(&reply.model.name, &reply.text(&Kind::Text), &reply.text(&Kind::Reasoning), calls);
        merged(piece, self.ending(reply)).to_string()
    }

    fn stream(&mut self, moment: Moment, reply: &Reply, out: &mut Frames) {
        let piece = |text, thinking, calls| Self::piece(&reply.model.name, text, thinking, calls);
        match moment {
            Moment::Delta(_, part, text) if part.kind == Kind::Text => out.line(&piece(text, "", Vec::new())),
            Moment::Delta(_, part, text) if part.kind == Kind::Reasoning => out.line(&piece("", text, Vec::new())),
            Moment::PartEnd(_, part) => {
                if let Some(call) = call(part) {
                    out.line(&piece("", "", vec![call]));
                }
            }
            Moment::KeepAlive => out.line(&piece("", "", Vec::new())),
            Moment::End => out.line(&merged(piece("", "", Vec::new()), self.ending(reply))),
            Moment::Failed(error) => out.line(&error_body(error)),
            Moment::Open | Moment::Progress(_) | Moment::PartStart(..) | Moment::Delta(..) | Moment::AllEnded(_) => {}
        }
    }
}

impl<const IS_CHAT: bool> Ollama<IS_CHAT> {
    fn piece(model: &str, text: &str, thinking: &str, calls: Vec<Value>) -> Value {
        let mut said =
            if IS_CHAT { json!({ "role": "assistant", "content": text }) } else { json!({ "response": text }) };
        if !thinking.is_empty() {
            said["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            said["tool_calls"] = calls.into();
        }
        let head = json!({ "model": model, "created_at": jiff::Timestamp::now().to_string(), "done": false });
        merged(head, if IS_CHAT { json!({ "message": said }) } else { said })
    }

    fn ending(&self, reply: &Reply) -> Value {
        let usage = reply.usage;
        let total = self.arrival.elapsed();
        let [prompt, answer] = [usage.prompt_ms, usage.generation_ms].map(|ms| Duration::from_secs_f64(ms / 1e3));
        json!({
            "done": true,
            "done_reason": if reply.end.as_ref().is_some_and(|end| end.is_cut()) { "length" } else { "stop" },
            "total_duration": nanoseconds(total),
            "load_duration": nanoseconds(total.saturating_sub(prompt + answer)),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(prompt),
            "eval_count": usage.generated_tokens,
            "eval_duration": nanoseconds(answer),
        })
    }
}

/// This API has no way to show a call that was cut off.
fn call(part: &Part) -> Option<Value> {
    let (Kind::Call(name), Status::Whole) = (&part.kind, part.status) else { return None };
    let arguments: Value = serde_json::from_str(&part.text).ok()?;
    Some(json!({ "id": format!("call_{}", part.id), "function": { "name": name, "arguments": arguments } }))
}

//! `/api/embed`, and the older `/api/embeddings`.

use std::time::Instant;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde::Serialize;

use super::nanoseconds;
use super::request::keep_alive;
use crate::api::Api;
use crate::api::field::Field;
use crate::api::vectors::{VectorRequest, Vectors, normalize};
use crate::error::ApiError;
use crate::http::Received;
use crate::requests::Record;

#[derive(Serialize)]
struct Embeddings<'a> {
    model: &'a str,
    embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    prompt_eval_count: usize,
}

#[derive(Serialize)]
struct Embedding {
    embedding: Vec<f32>,
}

pub async fn embed(
    State(api): State<Api>,
    Extension(record): Extension<Record>,
    body: Received,
) -> Result<Response, ApiError> {
    let arrival = Instant::now();
    let lease = body.lease.clone();
    let read = |request: &Field| Ok((read(request, "input")?, ()));
    let (Vectors { model, vectors: mut embeddings, usage }, ()) = api.vectors(body, &record, read).await?;
    let json = lease.run(move |_| {
        for vector in &mut embeddings {
            normalize(vector);
        }
        let total_duration = nanoseconds(arrival.elapsed());
        let all = Embeddings { model: &model.name, embeddings, total_duration, prompt_eval_count: usage.prompt_tokens };
        Ok(serde_json::to_string(&all).expect("its keys are strings"))
    });
    let json = json.await?;
    Ok(lease.respond(json))
}

/// As in Ollama, its vector is not normalized.
pub async fn embeddings(
    State(api): State<Api>,
    Extension(record): Extension<Record>,
    body: Received,
) -> Result<Response, ApiError> {
    let lease = body.lease.clone();
    let read = |request: &Field| {
        request.get("prompt").text()?;
        Ok((read(request, "prompt")?, ()))
    };
    let (mut answer, ()) = api.vectors(body, &record, read).await?;
    let embedding = answer.vectors.pop().unwrap_or_default();
    Ok(lease.respond(serde_json::to_string(&Embedding { embedding }).expect("its keys are strings")))
}

/// Without a text, it only loads the model.
fn read(request: &Field, key: &str) -> Result<VectorRequest, ApiError> {
    let field = request.get(key);
    let is_empty = !field.is_given() || field.value == "";
    let mut texts = if is_empty { VectorRequest::default() } else { VectorRequest::to_embed(request, &field)? };
    texts.truncates = request.get("truncate").flag()?.unwrap_or(true);
    texts.keep_alive = keep_alive(request)?;
    Ok(texts)
}

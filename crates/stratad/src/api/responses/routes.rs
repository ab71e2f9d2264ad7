//! The routes below `/v1/responses`.

use axum::extract::{Path, State};
use axum::response::Response;
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::Responses;
use crate::api::Api;
use crate::api::field::read_body;
use crate::api::reply::Dialect;
use crate::error::ApiError;
use crate::http::{Caller, Received};
use crate::requests::Record;

pub const FORGOTTEN: &str =
    "this server keeps only recent ones, until it is restarted, and only for the key that stored them";

pub async fn retrieve(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    body: Received,
) -> Result<Response, ApiError> {
    let stored = api.responses.shelf(&caller).get(&id).ok_or_else(not_found)?;
    body.lease.grow(stored.json.len())?;
    Ok(body.lease.respond(stored.json.clone()))
}

pub async fn delete(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<Value>, ApiError> {
    if !api.responses.shelf(&caller).delete(&id) {
        return Err(not_found());
    }
    Ok(Json(json!({ "id": id, "object": "response", "deleted": true })))
}

pub async fn input_tokens(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    Extension(record): Extension<Record>,
    body: Received,
) -> Result<Json<Value>, ApiError> {
    let model = api.service_for(&body, &record).await?.model().await?;
    let shelf = api.responses.shelf(&caller);
    let lease = body.lease.clone();
    let count = lease.run(move |interest| {
        let (generation, _) = read_body(&body, |request| Responses::read(request, shelf))?;
        generation.count(&model, interest)
    });
    Ok(Json(json!({ "object": "response.input_tokens", "input_tokens": count.await? })))
}

fn not_found() -> ApiError {
    ApiError::NotFound(format!("there is no such response; {FORGOTTEN}"))
}

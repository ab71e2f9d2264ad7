//! The public routes that tell the state, and the two that change it.

use std::time::Duration;

use axum::extract::{self, Query, rejection::QueryRejection};
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use strata_core::hub::name::without_folders;
use strata_core::protocol::admin::{Order, State, Status};

use super::{Caller, Received, parse_json};
use crate::error::ApiError;
use crate::lifecycle::{Handle, Request};

pub const HEALTH_ROUTES: [&str; 2] = ["/health", "/api/health"];
pub const LOAD_ROUTES: [&str; 2] = ["/load", "/v1/load"];
pub const UNLOAD_ROUTES: [&str; 2] = ["/unload", "/v1/unload"];
const STATUS_ROUTES: [&str; 2] = ["/status", "/v1/status"];
/// Less than the second that supervisors commonly give a health check.
const HEADER_PATIENCE: Duration = Duration::from_millis(800);

type Lifecycle = extract::State<Handle>;

pub fn routes() -> Router<Handle> {
    let table: [(_, MethodRouter<Handle>); 4] = [
        (HEALTH_ROUTES, get(health)),
        (STATUS_ROUTES, get(async |lifecycle: Lifecycle| report(&lifecycle))),
        (LOAD_ROUTES, post(load)),
        (UNLOAD_ROUTES, post(unload)),
    ];
    table
        .into_iter()
        .fold(Router::new(), |router, ([path, alias], route)| router.route(path, route.clone()).route(alias, route))
}

async fn health(lifecycle: Lifecycle, Extension(caller): Extension<Caller>) -> (StatusCode, Json<Value>) {
    // A lazy daemon is healthy before it has read the model's header, but its first caller wants `max_context` too.
    if let Status { state: State::Unloaded, max_context: None, .. } = lifecycle.status() {
        let _downloading = tokio::time::timeout(HEADER_PATIENCE, lifecycle.setup().settled()).await;
    }
    let mut status = lifecycle.status();
    if caller == Caller::Stranger {
        status.last_error = Some("the engine has failed; send the API key to learn why".into());
        if lifecycle.setup().settings.model_name.is_none() {
            status.model = without_folders(&status.model).into();
        }
    }
    let (code, problem) = match status.state {
        State::Unloaded | State::Ready => (StatusCode::OK, None),
        State::Loading => (StatusCode::SERVICE_UNAVAILABLE, Some("the model is loading".into())),
        State::Failed => (StatusCode::SERVICE_UNAVAILABLE, status.last_error.clone()),
        State::Stopping => (StatusCode::SERVICE_UNAVAILABLE, Some(ApiError::Stopping.to_string())),
    };
    let mut body = json!({
        "status": if code == StatusCode::OK { "ok" } else { status.state.name() },
        "state": status.state,
        "model": status.model,
        "max_context": status.max_context,
        "images": lifecycle.setup().known_model().is_some_and(|model| model.engine.vision.is_some()),
        "api_key": status.api_key,
        "loaded": status.state == State::Ready,
        "service": "strata",
    });
    if let Some(message) = problem {
        body["error"] = json!({"code": status.state, "message": message});
    }
    (code, Json(body))
}

/// The admin API's status, with the Python server's two fields.
fn report(lifecycle: &Handle) -> Json<Value> {
    let status = lifecycle.status();
    let mut body = json!(status);
    body["loaded"] = (status.state == State::Ready).into();
    body["auto_load"] = true.into();
    Json(body)
}

/// A network client may act on the served model only, and may not end others' requests.
fn check_order(headers: &HeaderMap, body: &[u8], status: &Status) -> Result<(), ApiError> {
    // The other types are those that a web form can send.
    let kind = headers.get(header::CONTENT_TYPE).map(|kind| kind.as_bytes().to_ascii_lowercase());
    if kind.is_some_and(|kind| !kind.starts_with(b"application/json")) {
        return Err(ApiError::invalid("this route takes JSON only; send `Content-Type: application/json`"));
    }
    match parse_json(body)? {
        Order { force: true, .. } => Err(ApiError::Forbidden("only `strata unload --force` may end requests".into())),
        Order { model: Some(model), .. } if model != status.model && !status.aliases.contains(&model) => {
            Err(ApiError::invalid(format!("this server has only {}; `strata load MODEL` switches it", status.model)))
        }
        Order { .. } => Ok(()),
    }
}

async fn load(lifecycle: Lifecycle, headers: HeaderMap, body: Received) -> Result<Json<Value>, ApiError> {
    check_order(&headers, &body.bytes, &lifecycle.status())?;
    lifecycle.ask(Request::Load).await?;
    Ok(report(&lifecycle))
}

#[derive(Deserialize)]
struct Patience {
    /// Seconds that running requests get to finish.
    wait: Option<f64>,
}

async fn unload(
    lifecycle: Lifecycle,
    patience: Result<Query<Patience>, QueryRejection>,
    headers: HeaderMap,
    body: Received,
) -> Result<Json<Value>, ApiError> {
    check_order(&headers, &body.bytes, &lifecycle.status())?;
    let wait = patience.ok().and_then(|patience| Duration::try_from_secs_f64(patience.wait.unwrap_or(0.0)).ok());
    let wait = wait.ok_or_else(|| ApiError::invalid("wait must be a number of seconds"))?;
    let idle = lifecycle.until(|status| status.running.is_empty() && status.queued == 0);
    let busy = |_| ApiError::Conflict {
        code: "busy",
        message: "requests are running; try again later, or add ?wait=SECONDS".into(),
    };
    tokio::time::timeout(wait, idle).await.map_err(busy)?;
    lifecycle.ask(Request::Unload { force: false }).await?;
    Ok(report(&lifecycle))
}

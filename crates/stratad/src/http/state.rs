//! The public routes that tell the state, and the two that change it.

use std::collections::HashMap;
use std::time::Duration;

use axum::extract::{self, FromRequestParts, Query, rejection::QueryRejection};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};
use strata_core::hub::name::without_folders;
use strata_core::protocol::admin::{Order, State, Status};

use super::{Caller, Received, parse_json};
use crate::admin::unload_all;
use crate::error::ApiError;
use crate::lifecycle::{Handle, Models, Request};

pub const HEALTH_ROUTES: [&str; 2] = ["/health", "/api/health"];
pub const LOAD_ROUTES: [&str; 2] = ["/load", "/v1/load"];
pub const UNLOAD_ROUTES: [&str; 2] = ["/unload", "/v1/unload"];
const STATUS_ROUTES: [&str; 2] = ["/status", "/v1/status"];
/// Less than the second that supervisors commonly give a health check.
const HEADER_PATIENCE: Duration = Duration::from_millis(800);

type Served = extract::State<Models>;

/// The `?model=NAME` of a route.
pub struct Named(pub Option<String>);

impl<S: Sync> FromRequestParts<S> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let query = Query::<HashMap<String, String>>::try_from_uri(&parts.uri);
        Ok(Self(
            query
                .map_err(|error| ApiError::invalid("the query is malformed").quoting(error.body_text()))?
                .remove("model"),
        ))
    }
}

pub fn routes() -> Router<Models> {
    let table: [(_, MethodRouter<Models>); 4] = [
        (HEALTH_ROUTES, get(health)),
        (STATUS_ROUTES, get(async |models: Served| report(&models))),
        (LOAD_ROUTES, post(load)),
        (UNLOAD_ROUTES, post(unload)),
    ];
    table
        .into_iter()
        .fold(Router::new(), |router, ([path, alias], route)| router.route(path, route.clone()).route(alias, route))
}

async fn health(
    models: Served,
    Named(name): Named,
    Extension(caller): Extension<Caller>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let mut model = models.default();
    if let Some(name) = name.filter(|_| models.settings().has_several) {
        let hidden = |_| ApiError::NotFound("there is no such model; send the API key to learn the names".into());
        let found = models.find(&name).await;
        model = Some(if caller == Caller::Stranger { found.map_err(hidden)? } else { found? });
    }
    let mut status = match &model {
        Some(model) => settled_status(model).await,
        None => models.status(),
    };
    let setup = model.map(|model| model.setup());
    if caller == Caller::Stranger {
        status.last_error = Some("the engine has failed; send the API key to learn why".into());
        if setup.as_ref().is_some_and(|setup| setup.settings.model_name.is_none()) {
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
        "images": setup.and_then(|setup| setup.known_model()).is_some_and(|model| model.engine.vision.is_some()),
        "api_key": status.api_key,
        "loaded": status.state == State::Ready,
        "service": "strata",
    });
    if let Some(message) = problem {
        body["error"] = json!({"code": status.state, "message": message});
    }
    Ok((code, Json(body)))
}

/// A lazy daemon is healthy before it has read the model's header, but its first caller wants `max_context` too.
async fn settled_status(model: &Handle) -> Status {
    if let Status { state: State::Unloaded, max_context: None, .. } = model.status() {
        let _downloading = tokio::time::timeout(HEADER_PATIENCE, model.setup().settled()).await;
    }
    model.status()
}

/// The admin API's status, with the Python server's two fields.
fn report(models: &Models) -> Json<Value> {
    let status = models.status();
    let mut body = json!(status);
    body["loaded"] = (status.state == State::Ready).into();
    body["auto_load"] = true.into();
    Json(body)
}

/// The model that an order names. A network client may act on served models only, and may not end others' requests.
async fn check_order(headers: &HeaderMap, body: &[u8], models: &Models) -> Result<Option<Handle>, ApiError> {
    // The other types are those that a web form can send.
    let kind = headers.get(header::CONTENT_TYPE).map(|kind| kind.as_bytes().to_ascii_lowercase());
    if kind.is_some_and(|kind| !kind.starts_with(b"application/json")) {
        return Err(ApiError::invalid("this route takes JSON only; send `Content-Type: application/json`"));
    }
    let status = models.status();
    match parse_json(body)? {
        Order { force: true, .. } => Err(ApiError::Forbidden("only `strata unload --force` may end requests".into())),
        Order { model: Some(model), .. } if models.settings().has_several => models.find(&model).await.map(Some),
        Order { model: Some(model), .. } if model != status.model && !status.aliases.contains(&model) => {
            Err(ApiError::invalid(format!("this server has only {}; `strata load MODEL` switches it", status.model)))
        }
        Order { .. } => Ok(None),
    }
}

async fn load(models: Served, headers: HeaderMap, body: Received) -> Result<Json<Value>, ApiError> {
    let model = match check_order(&headers, &body.bytes, &models).await? {
        Some(named) => named,
        None => models.pick(None).await?,
    };
    model.ask(Request::Load).await?;
    Ok(report(&models))
}

#[derive(Deserialize)]
struct Patience {
    /// Seconds that running requests get to finish.
    wait: Option<f64>,
}

async fn unload(
    models: Served,
    patience: Result<Query<Patience>, QueryRejection>,
    headers: HeaderMap,
    body: Received,
) -> Result<Json<Value>, ApiError> {
    let doomed =
        check_order(&headers, &body.bytes, &models).await?.map_or_else(|| models.served(), |named| vec![named]);
    let wait = patience.ok().and_then(|patience| Duration::try_from_secs_f64(patience.wait.unwrap_or(0.0)).ok());
    let wait = wait.ok_or_else(|| ApiError::invalid("wait must be a number of seconds"))?;
    let idle =
        join_all(doomed.iter().map(|model| model.until(|status| status.running.is_empty() && status.queued == 0)));
    let busy = |_| ApiError::Conflict {
        code: "busy",
        message: "requests are running; try again later, or add ?wait=SECONDS".into(),
    };
    tokio::time::timeout(wait, idle).await.map_err(busy)?;
    unload_all(&doomed, false).await?;
    Ok(report(&models))
}

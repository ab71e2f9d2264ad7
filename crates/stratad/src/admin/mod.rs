//! The admin API, served on the Unix socket only. Every order answers with the status once it is carried out.

mod socket;

use axum::body::Bytes;
use axum::extract::State;
use axum::routing::{get, post};
use axum::{Json, Router};
use strata_core::protocol::admin::{CachedPrompts, Order, Status};
use strata_core::store::prompts::PromptFolder;

pub use self::socket::SocketFile;
use crate::error::ApiError;
use crate::http::parse_json;
use crate::lifecycle::{Handle, Request};
use crate::requests::RequestLog;

type Answer = Result<Json<Status>, ApiError>;

pub fn routes(lifecycle: Handle, log: RequestLog) -> Router {
    Router::new()
        .route("/admin/status", get(async |lifecycle: State<Handle>| Json(lifecycle.status())))
        .route("/admin/requests", get(async move || Json(log.newest_first())))
        .route("/admin/cache", get(show_cache).delete(clear_cache))
        .route("/admin/load", post(load))
        .route("/admin/unload", post(unload))
        .route("/admin/reload", post(reload))
        .route("/admin/stop", post(stop))
        .with_state(lifecycle)
}

async fn show_cache(State(lifecycle): State<Handle>) -> Result<Json<CachedPrompts>, ApiError> {
    with_folder(&lifecycle, PromptFolder::summary).await
}

async fn clear_cache(State(lifecycle): State<Handle>) -> Result<Json<CachedPrompts>, ApiError> {
    let removed = with_folder(&lifecycle, PromptFolder::clear).await;
    lifecycle.clear_disk_cache();
    removed
}

async fn with_folder(
    lifecycle: &Handle,
    work: fn(&PromptFolder) -> std::io::Result<CachedPrompts>,
) -> Result<Json<CachedPrompts>, ApiError> {
    let unusable = |message| ApiError::Conflict { code: "bad_cache_dir", message };
    let folder = PromptFolder::new(lifecycle.setup().settings.prompt_folder().map_err(unusable)?);
    let work = move || work(&folder).map_err(|error| format!("{}: {error}", folder.path().display()));
    let done = tokio::task::spawn_blocking(work).await.map_err(|_| ApiError::Stopping)?;
    done.map(Json).map_err(unusable)
}

async fn load(State(lifecycle): State<Handle>, body: Bytes) -> Answer {
    let Order { model, force } = parse_json(&body)?;
    let other = model.filter(|model| *model != lifecycle.status().model && *model != lifecycle.setup().settings.model);
    carry_out(&lifecycle, other.map_or(Request::Load, |model| Request::Switch { model, force })).await
}

async fn unload(State(lifecycle): State<Handle>, body: Bytes) -> Answer {
    carry_out(&lifecycle, Request::Unload { force: parse_json::<Order>(&body)?.force }).await
}

async fn reload(State(lifecycle): State<Handle>, body: Bytes) -> Answer {
    carry_out(&lifecycle, Request::Reload { force: parse_json::<Order>(&body)?.force }).await
}

/// Answers when the stop has begun. It is complete when the socket is gone.
async fn stop(State(lifecycle): State<Handle>) -> Json<Status> {
    lifecycle.stop();
    lifecycle.until(|status| status.state == strata_core::protocol::admin::State::Stopping).await;
    Json(lifecycle.status())
}

async fn carry_out(lifecycle: &Handle, request: Request) -> Answer {
    match lifecycle.ask(request).await {
        Ok(_) => Ok(Json(lifecycle.status())),
        Err(ApiError::Stopping) => {
            Err(ApiError::Conflict { code: "stopping", message: ApiError::Stopping.to_string() })
        }
        Err(error) => Err(error),
    }
}

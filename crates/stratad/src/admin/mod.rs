//! The admin API, served on the Unix socket only. Every order answers with the status once it is carried out.

mod socket;

use axum::body::Bytes;
use axum::extract::State;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::future::join_all;
use strata_core::protocol::admin::{CachedPrompts, Order, Status};
use strata_core::store::prompts::PromptFolder;

pub use self::socket::SocketFile;
use crate::error::ApiError;
use crate::http::parse_json;
use crate::lifecycle::{Handle, Models, Request};
use crate::requests::RequestLog;

type Answer = Result<Json<Status>, ApiError>;

pub fn routes(models: Models, log: RequestLog) -> Router {
    Router::new()
        .route("/admin/status", get(async |models: State<Models>| Json(models.status())))
        .route("/admin/requests", get(async move || Json(log.newest_first())))
        .route("/admin/cache", get(show_cache).delete(clear_cache))
        .route("/admin/load", post(load))
        .route("/admin/unload", post(unload))
        .route("/admin/reload", post(reload))
        .route("/admin/stop", post(stop))
        .with_state(models)
}

async fn show_cache(State(models): State<Models>) -> Result<Json<CachedPrompts>, ApiError> {
    with_folder(&models, PromptFolder::summary).await
}

async fn clear_cache(State(models): State<Models>) -> Result<Json<CachedPrompts>, ApiError> {
    let removed = with_folder(&models, PromptFolder::clear).await;
    for model in models.served() {
        model.clear_disk_cache();
    }
    removed
}

async fn with_folder(
    models: &Models,
    work: fn(&PromptFolder) -> std::io::Result<CachedPrompts>,
) -> Result<Json<CachedPrompts>, ApiError> {
    let unusable = |message| ApiError::Conflict { code: "bad_cache_dir", message };
    let folder = PromptFolder::new(models.settings().prompt_folder().map_err(unusable)?);
    let work = move || work(&folder).map_err(|error| format!("{}: {error}", folder.path().display()));
    let done = tokio::task::spawn_blocking(work).await.map_err(|_| ApiError::Stopping)?;
    done.map(Json).map_err(unusable)
}

async fn load(State(models): State<Models>, body: Bytes) -> Answer {
    let Order { model: name, force } = parse_json(&body)?;
    let loaded = async {
        let model = match name {
            Some(name) if models.settings().has_several => models.find(&name).await?,
            name => {
                let model = models.pick(None).await?;
                let setup = model.setup();
                let is_other = |name: &String| name != setup.settings.served_name() && *name != setup.settings.model;
                if let Some(other) = name.filter(is_other) {
                    return models.reload(Some(other), force).await;
                }
                model
            }
        };
        model.ask(Request::Load).await.map(drop)
    };
    answer(&models, loaded.await)
}

async fn unload(State(models): State<Models>, body: Bytes) -> Answer {
    let Order { model, force } = parse_json(&body)?;
    let doomed = match model {
        Some(name) => vec![models.find(&name).await?],
        None => models.served(),
    };
    answer(&models, unload_all(&doomed, force).await)
}

pub async fn unload_all(models: &[Handle], force: bool) -> Result<(), ApiError> {
    for answer in join_all(models.iter().map(|model| model.ask(Request::Unload { force }))).await {
        answer?;
    }
    Ok(())
}

async fn reload(State(models): State<Models>, body: Bytes) -> Answer {
    answer(&models, models.reload(None, parse_json::<Order>(&body)?.force).await)
}

/// Answers when the stop has begun. It is complete when the socket is gone.
async fn stop(State(models): State<Models>) -> Json<Status> {
    models.stop().await;
    Json(models.status())
}

fn answer(models: &Models, outcome: Result<(), ApiError>) -> Answer {
    match outcome {
        Ok(()) => Ok(Json(models.status())),
        Err(ApiError::Stopping) => {
            Err(ApiError::Conflict { code: "stopping", message: ApiError::Stopping.to_string() })
        }
        Err(error) => Err(error),
    }
}

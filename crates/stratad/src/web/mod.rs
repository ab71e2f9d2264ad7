//! The chat and monitor page, which is built into the program, and the data that only it shows.

use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};
use strata_core::protocol::admin::{self, Status};
use strata_core::system::memory;

use crate::error::ApiError;
use crate::http::Named;
use crate::lifecycle::Models;

/// Shorter than proxies let a request wait.
const LOAD_PATIENCE: Duration = Duration::from_secs(25);

macro_rules! files {
    ($($name:literal),*) => { [("/", include_str!("page/index.html")), $((concat!("/page/", $name), include_str!(concat!("page/", $name)))),*] };
}

/// Route and text.
const FILES: &[(&str, &str)] = &files![
    "icon.svg",
    "style.css",
    "answer.js",
    "archive.js",
    "chats.js",
    "common.js",
    "composer.js",
    "images.js",
    "main.js",
    "markdown.js",
    "messages.js",
    "models.js",
    "monitor.js",
    "settings.js",
    "sidebar.js",
    "store.js",
    "toast.js",
    "vendor/idb.js",
    "vendor/markdown-it.js",
    "vendor/temml.css",
    "vendor/temml.js"
];

/// The browser then refuses outside requests, and any attempt to make HTML of a string.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

pub fn routes() -> Router<Models> {
    let mut router = Router::new().route("/api/strata", get(strata)).route("/api/loaded", get(loaded));
    for &(path, text) in FILES {
        let kind = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        router = router.route(path, get(async move || (headers, text)));
    }
    router
}

/// The page's own files hold nothing of the daemon's, and must load before it can ask for the key.
pub fn is_file(path: &str) -> bool {
    FILES.iter().any(|&(route, ..)| route == path)
}

/// What the engine holds in RAM and has mapped from disk, and how often each expert was used.
async fn strata(State(models): State<Models>, Named(name): Named) -> Result<Json<Value>, ApiError> {
    let lifecycle = models.pick(name.as_deref()).await?;
    let resident = lifecycle.status().engine_pid.and_then(memory::resident).unwrap_or_default();
    Ok(Json(json!({
        "ram_bytes": resident.anonymous + resident.shared,
        "mapped_bytes": resident.files,
        "expert_use": lifecycle.expert_use(),
    })))
}

/// The status, once a load is over or has taken a while.
async fn loaded(State(models): State<Models>, Named(name): Named) -> Result<Json<Status>, ApiError> {
    let lifecycle = models.pick(name.as_deref()).await?;
    let is_over = lifecycle.until(|status| status.state != admin::State::Loading);
    let _still_loading = tokio::time::timeout(LOAD_PATIENCE, is_over).await;
    Ok(Json(lifecycle.status()))
}

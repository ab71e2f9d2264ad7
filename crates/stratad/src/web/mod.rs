//! The chat and monitor page, which is built into the program, and the data that only it shows.

use axum::extract::State;
use axum::http::header;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};
use strata_core::system::memory;

use crate::error::ApiError;
use crate::http::Named;
use crate::lifecycle::Models;

const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Route, media type and text.
const FILES: [(&str, &str, &str); 11] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/page/chat.js", SCRIPT, include_str!("page/chat.js")),
    ("/page/common.js", SCRIPT, include_str!("page/common.js")),
    ("/page/images.js", SCRIPT, include_str!("page/images.js")),
    ("/page/main.js", SCRIPT, include_str!("page/main.js")),
    ("/page/markdown.js", SCRIPT, include_str!("page/markdown.js")),
    ("/page/models.js", SCRIPT, include_str!("page/models.js")),
    ("/page/monitor.js", SCRIPT, include_str!("page/monitor.js")),
    ("/page/settings.js", SCRIPT, include_str!("page/settings.js")),
];

/// The browser then refuses outside requests, and any attempt to make HTML of a string.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

pub fn routes() -> Router<Models> {
    let mut router = Router::new().route("/api/strata", get(strata));
    for (path, kind, text) in FILES {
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

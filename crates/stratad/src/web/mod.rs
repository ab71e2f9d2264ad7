//! The chat and monitor page, which is built into the program, and the data that only it shows.

use axum::extract::State;
use axum::http::header;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::lifecycle::Handle;

const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Route, media type and text.
const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/page/chat.js", SCRIPT, include_str!("page/chat.js")),
    ("/page/common.js", SCRIPT, include_str!("page/common.js")),
    ("/page/images.js", SCRIPT, include_str!("page/images.js")),
    ("/page/main.js", SCRIPT, include_str!("page/main.js")),
    ("/page/markdown.js", SCRIPT, include_str!("page/markdown.js")),
    ("/page/monitor.js", SCRIPT, include_str!("page/monitor.js")),
    ("/page/settings.js", SCRIPT, include_str!("page/settings.js")),
];

/// The browser then refuses outside requests, and any attempt to make HTML of a string.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

pub fn routes() -> Router<Handle> {
    FILES.into_iter().fold(Router::new().route("/api/strata", get(strata)), |router, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}

/// The page's own files hold nothing of the daemon's, and must load before it can ask for the key.
pub fn is_file(path: &str) -> bool {
    FILES.iter().any(|file| file.0 == path)
}

/// What the engine holds in RAM and has mapped from disk, and how often each expert was used.
async fn strata(State(lifecycle): State<Handle>) -> Json<Value> {
    let read = |pid| std::fs::read_to_string(format!("/proc/{pid}/status")).ok();
    let status = lifecycle.status().engine_pid.and_then(read).unwrap_or_default();
    let bytes = |key| {
        let kibibytes = status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB")?.trim().parse().ok());
        kibibytes.unwrap_or(0_u64) << 10
    };
    Json(json!({
        "ram_bytes": bytes("RssAnon:") + bytes("RssShmem:"),
        "mapped_bytes": bytes("RssFile:"),
        "expert_use": lifecycle.expert_use(),
    }))
}

//! Ollama's API.

mod catalog;
mod embed;
mod generate;
mod request;

use std::time::Duration;

use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::Api;
use crate::error::ApiError;

/// The release of Ollama whose API this follows. Clients refuse a server with too low a number.
const VERSION: &str = "0.12.6";
const ROUTES: [&str; 8] = ["chat", "generate", "embed", "embeddings", "tags", "show", "ps", "version"];
/// Those that change the models on disk, which no client of the port may do.
const REFUSED: [&str; 5] = ["pull", "push", "create", "copy", "delete"];

pub fn routes() -> Router<Api> {
    let version = json!({ "version": VERSION, "strata": env!("CARGO_PKG_VERSION") });
    let mut router = Router::new()
        .route("/api/chat", post(generate::answer::<true>))
        .route("/api/generate", post(generate::answer::<false>))
        .route("/api/embed", post(embed::embed))
        .route("/api/embeddings", post(embed::embeddings))
        .route("/api/tags", get(catalog::tags))
        .route("/api/show", post(catalog::show))
        .route("/api/ps", get(catalog::ps))
        .route("/api/version", get(async move || Json(version)));
    for name in REFUSED {
        let advice = "use `strata pull` and `strata rm`, and name models in the config";
        let refusal = ApiError::NotFound(format!("this server has no /api/{name}; {advice}"));
        router = router.route(&format!("/api/{name}"), axum::routing::any(async move || refusal));
    }
    router
}

pub fn is_route(path: &str) -> bool {
    path.strip_prefix("/api/").is_some_and(|name| ROUTES.contains(&name) || REFUSED.contains(&name))
}

pub fn error_body(error: &ApiError) -> Value {
    json!({ "error": error.to_string(), "code": error.code() })
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

//! The HTTP server around the APIs: connections, access, and the routes that tell or change the state.

mod access;
mod body;
mod connections;
mod encoding;
mod intake;
mod metrics;
mod state;

use axum::http::Uri;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::get;
use axum::{Extension, Json, Router};

pub use self::access::Caller;
pub use self::body::{Received, parse_json};
pub use self::connections::serve;
use self::intake::Intake;
pub use self::intake::Lease;
pub use self::state::Named;
use crate::error::ApiError;
use crate::lifecycle::Models;
use crate::requests::{self, RequestLog};
use crate::{admin, api, web};

/// The routes for the TCP port, and those for the admin socket, which its file mode guards.
pub fn routers(models: &Models) -> (Router, Router) {
    let log = RequestLog::default();
    let track = from_fn_with_state(log.clone(), requests::track);
    let shared = api::routes(models.clone())
        .merge(state::routes().merge(web::routes()).with_state(models.clone()))
        .merge(monitor_routes(models.clone(), log.clone()))
        .fallback(async |uri: Uri| ApiError::NotFound(format!("there is no route {}", uri.path())))
        .method_not_allowed_fallback(async || ApiError::MethodNotAllowed)
        .layer(from_fn_with_state(Intake::new(), body::receive));
    let public = shared.clone().layer(from_fn_with_state(models.clone(), access::guard));
    let public = public.layer(from_fn(api::word_errors)).layer(track.clone());
    let private = shared.layer(Extension(Caller::Trusted)).layer(from_fn(api::word_errors)).layer(track);
    (public, private.merge(admin::routes(models.clone(), log)))
}

fn monitor_routes(models: Models, log: RequestLog) -> Router {
    let recent = log.clone();
    let (same_models, tally) = (models.clone(), log.tally.clone());
    Router::new()
        .route("/metrics/prometheus", get(async move || metrics::as_llama_cpp(&same_models.status(), &tally)))
        .route("/metrics", get(async move || metrics::render(&models.status(), &log.tally)))
        .route("/api/requests", get(async move || Json(recent.newest_first())))
}

//! The HTTP server around the APIs: connections, access, and the routes that tell or change the state.

mod access;
mod body;
mod connections;
mod metrics;
mod state;

use std::net::SocketAddr;

use axum::extract::DefaultBodyLimit;
use axum::http::Uri;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::get;
use axum::{Json, Router};

pub use self::body::parse_json;
pub use self::connections::serve;
use crate::config::Settings;
use crate::error::ApiError;
use crate::lifecycle::Handle;
use crate::requests::{self, RequestLog};
use crate::service::Service;
use crate::{admin, api, web};

/// The routes for the TCP port, and those for the admin socket, which its file mode guards.
pub fn routers(lifecycle: &Handle) -> (Router, Router) {
    let log = RequestLog::default();
    let track = from_fn_with_state(log.clone(), requests::track);
    let shared = (api::routes().with_state(Service::new(lifecycle.clone())))
        .merge(state::routes().merge(web::routes()).with_state(lifecycle.clone()))
        .merge(monitor_routes(lifecycle.clone(), log.clone()))
        .fallback(async |uri: Uri| ApiError::NotFound(format!("there is no route {}", uri.path())))
        .method_not_allowed_fallback(async || ApiError::MethodNotAllowed)
        .layer(DefaultBodyLimit::disable())
        .layer(from_fn(body::receive));
    let public = shared.clone().layer(from_fn_with_state(lifecycle.clone(), access::guard)).layer(track.clone());
    (public, shared.layer(track).merge(admin::routes(lifecycle.clone(), log)))
}

fn monitor_routes(lifecycle: Handle, log: RequestLog) -> Router {
    let recent = log.clone();
    Router::new()
        .route("/metrics", get(async move || metrics::render(&lifecycle.status(), &log.tally())))
        .route("/api/requests", get(async move || Json(recent.newest_first())))
}

pub fn warn_if_open(address: SocketAddr, settings: &Settings) {
    if !address.ip().to_canonical().is_loopback() && settings.api_key.is_empty() {
        tracing::warn!("NO API KEY: anyone who can reach {address} can use and unload the model; set --api-key");
    }
}

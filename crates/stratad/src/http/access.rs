//! Who may call the TCP port.
//!
//! A browser runs any site's code against localhost. It names that site in `Origin`, except in a GET to the site's
//! own name, which DNS rebinding can point here; then `Host` gives it away.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::body::refuse;
use super::connections::LocalAddress;
use super::state::{HEALTH_ROUTES, LOAD_ROUTES, UNLOAD_ROUTES};
use crate::config::Settings;
use crate::error::ApiError;
use crate::lifecycle::Models;
use crate::{api, web};

/// Who sent a request.
#[derive(Clone, PartialEq)]
pub enum Caller {
    /// Came by the admin socket, or to a server that has no key.
    Trusted,
    KeyHolder(String),
    /// Has no key, on a route that needs none.
    Stranger,
}

impl Caller {
    /// Empty for a caller without one.
    pub fn key(&self) -> &str {
        if let Self::KeyHolder(key) = self { key } else { "" }
    }
}

/// Middleware.
pub async fn guard(State(models): State<Models>, mut request: Request, next: Next) -> Response {
    let settings = models.settings();
    let origin = request.headers().get(header::ORIGIN).cloned();
    if let Some(origin) = origin.as_ref().map(|origin| origin.to_str().unwrap_or_default().to_lowercase())
        && !is_trusted(&origin, &request, &settings)
    {
        let flag = if api::is_for_clients(request.uri().path()) { "--cors-origins" } else { "--trusted-origins" };
        let problem = format!("pages from {origin} may not call this route; add the origin to {flag}");
        return refuse(request, ApiError::Forbidden(problem)).await;
    }
    let verdict = check_host(&request, &settings).and_then(|()| check_key(&request, &settings));
    let mut response = match verdict {
        _ if request.method() == Method::OPTIONS => preflight(request.headers()),
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(error) => refuse(request, error).await,
    };
    let headers = response.headers_mut();
    headers.append(header::VARY, HeaderValue::from_static("Origin"));
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    }
    response
}

fn is_trusted(origin: &str, request: &Request, settings: &Settings) -> bool {
    let is_in = |origins: &[String]| origins.iter().any(|listed| listed == origin || listed == "*");
    if is_in(&settings.trusted_origins) || (is_in(&settings.cors_origins) && api::is_for_clients(request.uri().path()))
    {
        return true;
    }
    let Some(uri) = origin.parse::<Uri>().ok().filter(|uri| uri.scheme().is_some()) else { return false };
    let host = uri.host().unwrap_or_default();
    let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
    let local = request.extensions().get::<LocalAddress>().map(|local| local.0).filter(|local| local.port() == port);
    // Behind a forwarded port, only `Host` tells the address that a browser knows this machine by.
    let called = request.headers().get(header::HOST).and_then(|named| Authority::try_from(named.as_bytes()).ok());
    let own_page = called.is_some() && called.as_ref() == uri.authority();
    match ip_address(host) {
        Some(ip) => ip.is_loopback() || own_page || local.is_some_and(|local| local.ip().to_canonical() == ip),
        None => is_localhost(host) || (own_page && is_listed(host, settings)),
    }
}

/// Proxies forward their own `Host`, so the APIs take any. What shows or changes the daemon's state does not.
fn check_host(request: &Request, settings: &Settings) -> Result<(), ApiError> {
    let path = request.uri().path();
    let is_api = match *request.method() {
        Method::POST => !LOAD_ROUTES.contains(&path) && !UNLOAD_ROUTES.contains(&path),
        _ => HEALTH_ROUTES.contains(&path) || api::is_for_clients(path),
    };
    if is_api {
        return Ok(());
    }
    let Some(named) = request.headers().get(header::HOST) else { return Ok(()) };
    let authority = Authority::try_from(named.as_bytes()).ok();
    let host = authority.as_ref().map_or("", Authority::host).trim_end_matches('.').to_lowercase();
    let any = settings.allowed_hosts.iter().any(|allowed| allowed == "*");
    if any || ip_address(&host).is_some() || is_localhost(&host) || is_listed(&host, settings) {
        return Ok(());
    }
    Err(ApiError::Forbidden(format!("{path} is not served under the name {host:?}; add it to --allowed-hosts")))
}

fn check_key(request: &Request, settings: &Settings) -> Result<Caller, ApiError> {
    if settings.api_key.is_empty() {
        return Ok(Caller::Trusted);
    }
    let text = |name| request.headers().get(name).map(HeaderValue::as_bytes);
    let bearer = text("authorization").and_then(|value| value.split_at_checked(7));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
    for sent in bearer.into_iter().chain(text("x-api-key")) {
        if let Some(key) = settings.api_key.iter().find(|key| key.as_bytes().ct_eq(sent.trim_ascii()).into()) {
            return Ok(Caller::KeyHolder(key.clone()));
        }
    }
    let path = request.uri().path();
    if HEALTH_ROUTES.contains(&path) || web::is_file(path) { Ok(Caller::Stranger) } else { Err(ApiError::Unauthorized) }
}

fn preflight(asked: &HeaderMap) -> Response {
    let fixed = [
        ("access-control-allow-methods", "GET, POST, DELETE, OPTIONS"),
        ("access-control-allow-private-network", "true"),
        ("access-control-max-age", "600"),
    ];
    let allowed = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    (StatusCode::NO_CONTENT, fixed, allowed.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names)]), ())
        .into_response()
}

fn ip_address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

fn is_localhost(host: &str) -> bool {
    host == "localhost" || host.ends_with(".localhost")
}

/// An entry may carry a port, which is not compared. One that starts with a dot stands for a name and all below it.
fn is_listed(host: &str, settings: &Settings) -> bool {
    settings.allowed_hosts.iter().map(|entry| entry.trim().to_lowercase()).any(|entry| {
        let uri = entry.trim_start_matches('.').parse::<Uri>().ok();
        let Some(name) = uri.as_ref().and_then(Uri::host) else { return false };
        host == name || (entry.starts_with('.') && host.ends_with(&format!(".{name}")))
    })
}

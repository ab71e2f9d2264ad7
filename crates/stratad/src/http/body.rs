//! Request bodies, read whole and within limits before any handler runs.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::error::ApiError;

const LIMIT_BYTES: usize = 64 << 20;
const STALL_LIMIT: Duration = Duration::from_secs(30);
const DISCARD_LIMIT: Duration = Duration::from_secs(2);

/// Middleware. It also turns a handler's panic into an answer.
pub async fn receive(mut request: Request, next: Next) -> Response {
    match read(request.body_mut()).await {
        Ok(bytes) => {
            let handled = AssertUnwindSafe(next.run(request.map(|_| bytes.into()))).catch_unwind().await;
            handled.unwrap_or_else(|_| ApiError::Internal("a bug in Strata; its log has more".into()).into_response())
        }
        Err(error) => refuse(request, error).await,
    }
}

/// Most clients send all before they read, and would see a closed connection instead of the refusal.
pub async fn refuse(mut request: Request, error: ApiError) -> Response {
    if !request.headers().contains_key(header::EXPECT) {
        let discard = async { while let Some(Ok(_)) = request.body_mut().frame().await {} };
        let _either_way = timeout(DISCARD_LIMIT, discard).await;
    }
    error.into_response()
}

async fn read(body: &mut Body) -> Result<Vec<u8>, ApiError> {
    let mut bytes = Vec::new();
    while (bytes.len() as u64).saturating_add(body.size_hint().lower()) <= LIMIT_BYTES as u64 {
        match timeout(STALL_LIMIT, body.frame()).await.map_err(|_| ApiError::BodyTimeout)? {
            Some(Ok(frame)) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
            Some(Err(error)) => return Err(ApiError::BodyCut(error.to_string())),
            None => return Ok(bytes),
        }
    }
    Err(ApiError::TooLarge { limit_bytes: LIMIT_BYTES })
}

/// For the small bodies of orders, which may be left out.
pub fn parse_json<T: DeserializeOwned + Default>(body: &[u8]) -> Result<T, ApiError> {
    if body.is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(body)
        .map_err(|error| ApiError::invalid(format!("the body is not the expected JSON: {error}")))
}

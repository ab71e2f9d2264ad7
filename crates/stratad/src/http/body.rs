//! Request bodies, read whole and within limits before any handler runs.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequest, Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout, timeout_at};

use super::encoding::inflate;
use super::intake::{Intake, Lease};
use crate::error::ApiError;

const LIMIT_BYTES: usize = 64 << 20;
const ORDER_LIMIT_BYTES: usize = 64 << 10;
/// A body must end, or grow by `PACE_BYTES`, in every such period.
const PACE_PERIOD: Duration = Duration::from_secs(30);
const PACE_BYTES: usize = 256 << 10;
const DISCARD_LIMIT: Duration = Duration::from_secs(2);

/// A whole body, and the lease that it weighs on.
#[derive(Clone)]
pub struct Received {
    pub bytes: Bytes,
    pub lease: Lease,
}

impl<S: Sync> FromRequest<S> for Received {
    type Rejection = Infallible;

    async fn from_request(mut request: Request, _: &S) -> Result<Self, Infallible> {
        Ok(request.extensions_mut().remove().expect("`receive` comes before every handler"))
    }
}

/// Middleware. It also turns a handler's panic into an answer.
pub async fn receive(State(intake): State<Arc<Intake>>, mut request: Request, next: Next) -> Response {
    let encoding = request.headers().get(header::CONTENT_ENCODING);
    let encoding = encoding.map(|name| String::from_utf8_lossy(name.as_bytes()).trim().to_lowercase());
    let received = async { inflated(read(request.body_mut(), intake.lease()).await?, encoding).await };
    match received.await {
        Ok(received) => {
            request.extensions_mut().insert(received);
            let handled = AssertUnwindSafe(next.run(request)).catch_unwind().await;
            handled.unwrap_or_else(|_| ApiError::Internal.into_response())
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

async fn read(body: &mut Body, lease: Lease) -> Result<Received, ApiError> {
    let mut bytes = Vec::new();
    let mut deadline = Instant::now() + PACE_PERIOD;
    let mut due_bytes = PACE_BYTES;
    while (bytes.len() as u64).saturating_add(body.size_hint().lower()) <= LIMIT_BYTES as u64 {
        let Some(frame) = timeout_at(deadline, body.frame()).await.map_err(|_| ApiError::BodyTimeout)? else {
            return Ok(Received { bytes: bytes.into(), lease });
        };
        let data = frame.map_err(|error| ApiError::BodyCut(error.to_string()))?.into_data().unwrap_or_default();
        lease.grow(data.len())?;
        bytes.extend_from_slice(&data);
        if bytes.len() >= due_bytes {
            deadline = Instant::now() + PACE_PERIOD;
            due_bytes = bytes.len() + PACE_BYTES;
        }
    }
    Err(ApiError::TooLarge { limit_bytes: LIMIT_BYTES })
}

async fn inflated(Received { bytes, lease }: Received, encoding: Option<String>) -> Result<Received, ApiError> {
    let Some(encoding) = encoding.filter(|name| !bytes.is_empty() && !["", "identity"].contains(&name.as_str())) else {
        return Ok(Received { bytes, lease });
    };
    let same = lease.clone();
    let plain = lease.run(move |_| inflate(&encoding, &bytes, LIMIT_BYTES, &same)).await?;
    Ok(Received { bytes: plain.into(), lease })
}

/// For the small bodies of orders, which may be left out.
pub fn parse_json<T: DeserializeOwned + Default>(body: &[u8]) -> Result<T, ApiError> {
    if body.is_empty() {
        return Ok(T::default());
    }
    if body.len() > ORDER_LIMIT_BYTES {
        return Err(ApiError::TooLarge { limit_bytes: ORDER_LIMIT_BYTES });
    }
    const UNEXPECTED: &str = "the body is not the expected JSON";
    serde_json::from_slice(body)
        .map_err(|error| ApiError::invalid(UNEXPECTED).quoting(format_args!("{UNEXPECTED}: {error}")))
}

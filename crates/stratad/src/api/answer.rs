//! The handler of every generation route.

use std::convert::Infallible;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::time::{Instant, timeout, timeout_at};

use super::field::read_body;
use super::reply::{Dialect, Frames, Moment, Reply};
use super::run::{Run, Update};
use crate::error::ApiError;
use crate::http::{Caller, Received};
use crate::requests::Record;
use crate::service::Service;

const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// A job that finds a free slot starts within this, and then the stream's first event knows the cached tokens.
const START_GRACE: Duration = Duration::from_millis(100);

type Updates = BoxStream<'static, Result<Update, ApiError>>;

pub async fn answer<D: Dialect>(
    State(service): State<Service>,
    Extension(record): Extension<Record>,
    Extension(caller): Extension<Caller>,
    body: Received,
) -> Response {
    generate::<D>(service, record, caller, body).await.unwrap_or_else(D::refuse)
}

async fn generate<D: Dialect>(
    service: Service,
    record: Record,
    caller: Caller,
    body: Received,
) -> Result<Response, ApiError> {
    let lease = body.lease.clone();
    let read = lease.run(move |_| {
        let (mut generation, dialect) = read_body(&body, D::read)?;
        generation.scope_cache(&caller);
        Ok((generation, dialect))
    });
    let (generation, dialect) = read.await?;
    let is_streamed = generation.stream;
    let run = Run::start(service, record, lease.clone(), generation).await?;
    let mut reply = Reply::new(run.model.clone(), run.usage());
    let mut updates = run.updates();
    if !is_streamed {
        while let Some(update) = updates.next().await {
            reply.apply(update?, &mut |_, _| {});
        }
        let json = lease.run(move |_| Ok(dialect.whole(&reply))).await?;
        return Ok(lease.respond(json));
    }

    let first = timeout(START_GRACE, updates.next()).await.ok().flatten().transpose()?;
    reply.usage = first.as_ref().map_or(reply.usage, |update| update.usage);
    let mut streaming = Streaming { dialect, reply, updates: stream::iter(first.map(Ok)).chain(updates).boxed() };
    let mut opening = Frames::default();
    streaming.dialect.stream(Moment::Open, &streaming.reply, &mut opening);
    let frames = stream::iter([opening]).chain(stream::unfold(streaming, Streaming::next));
    let headers = [
        (header::CONTENT_TYPE.as_str(), "text/event-stream; charset=utf-8"),
        (header::CACHE_CONTROL.as_str(), "no-cache"),
        // nginx holds a response back unless told not to.
        ("x-accel-buffering", "no"),
    ];
    Ok((headers, Body::from_stream(frames.map(|frames| Ok::<_, Infallible>(frames.0)))).into_response())
}

struct Streaming<D> {
    dialect: D,
    reply: Reply,
    updates: Updates,
}

impl<D: Dialect> Streaming<D> {
    /// The next bytes to send. The keep-alive's clock runs on while tokens arrive that show nothing yet.
    async fn next(mut self) -> Option<(Frames, Self)> {
        let mut out = Frames::default();
        let deadline = Instant::now() + KEEP_ALIVE;
        while out.0.is_empty() {
            let mut send = |moment: Moment, reply: &Reply| self.dialect.stream(moment, reply, &mut out);
            match timeout_at(deadline, self.updates.next()).await {
                Ok(Some(Ok(update))) => self.reply.apply(update, &mut send),
                Ok(Some(Err(error))) => send(Moment::Failed(&error), &self.reply),
                Ok(None) => return None,
                Err(_) => send(Moment::KeepAlive, &self.reply),
            }
        }
        Some((out, self))
    }
}

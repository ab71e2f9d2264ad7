//! The handler of every generation route.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use strata_core::protocol::admin::Purpose;
use tokio::time::{Instant, timeout, timeout_at};

use super::field::read_body;
use super::generation::GenerationRequest;
use super::reply::{Dialect, Frames, Moment, Reply};
use super::run::{Order, Run, Update};
use super::{Api, model_name};
use crate::error::ApiError;
use crate::http::{Caller, Lease, Received};
use crate::requests::Record;
use crate::service::Service;

const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// A job that finds a free slot starts within this, and then the stream's first event knows the cached tokens.
const START_GRACE: Duration = Duration::from_millis(100);

/// Each with the number of its choice.
type Updates = BoxStream<'static, Result<(usize, Update), ApiError>>;

pub async fn answer<D: Dialect>(
    State(api): State<Api>,
    Extension(record): Extension<Record>,
    Extension(caller): Extension<Caller>,
    body: Received,
) -> Result<Response, ApiError> {
    let lease = body.lease.clone();
    let shelf = api.responses.shelf(&caller);
    let read = lease.run(move |_| {
        let (name, (mut request, dialect)) =
            read_body(&body, |request| Ok((model_name(request), D::read(request, shelf)?)))?;
        request.scope_cache(&caller);
        Ok((name, request, dialect))
    });
    let (name, request, dialect) = read.await?;
    respond(api.service(name.as_deref(), &record).await?, record, lease, request, dialect).await
}

/// Resolves once the engine has the job, or for an unstreamed answer at its end.
pub async fn respond<D: Dialect>(
    service: Service,
    record: Record,
    lease: Lease,
    request: GenerationRequest,
    dialect: D,
) -> Result<Response, ApiError> {
    let is_streamed = request.stream;
    let place = service.take_place(Purpose::Generation).await?;
    let (mut replies, mut updates) =
        start(Order { service, record, lease: lease.clone(), place, request: request.into() }).await?;
    if !is_streamed {
        while let Some((choice, update)) = updates.next().await.transpose()? {
            replies[choice].apply(update, &mut |_, _| {});
        }
        let json = lease.run(move |_| Ok(dialect.whole(&replies))).await?;
        return Ok(lease.respond(json));
    }

    let first = timeout(START_GRACE, updates.next()).await.ok().flatten().transpose()?;
    if let Some((choice, update)) = &first {
        replies[*choice].usage = update.usage;
    }
    let mut streaming = Streaming { dialect, replies, updates: stream::iter(first.map(Ok)).chain(updates).boxed() };
    let mut opening = Frames::default();
    for reply in &streaming.replies {
        streaming.dialect.stream(Moment::Open, reply, &mut opening);
    }
    let frames = stream::iter([opening]).chain(stream::unfold(streaming, Streaming::next));
    let headers = [
        (header::CONTENT_TYPE.as_str(), D::STREAM_TYPE),
        (header::CACHE_CONTROL.as_str(), "no-cache"),
        // nginx holds a response back unless told not to.
        ("x-accel-buffering", "no"),
    ];
    Ok((headers, Body::from_stream(frames.map(|frames| Ok::<_, Infallible>(frames.0)))).into_response())
}

/// Resolves once the engine has the first choice's job. The others follow as slots allow, and find its prompt cached.
async fn start(order: Order) -> Result<(Vec<Reply>, Updates), ApiError> {
    let choices = order.request.choices();
    let parallel = order.service.lifecycle.setup().settings.parallel.into();
    // A single job gives its place back when it ends, however long its reader takes.
    let later = Vec::from_iter((1..choices).map(|choice| (choice, order.clone())));
    let first = Run::start(order, 0).await?;
    let model = first.model.clone();
    let mut replies = Reply::for_choices(choices, &model);
    replies[0].usage = first.usage();

    let numbered = |choice: usize, run: Run| run.updates().map_ok(move |update| (choice, update)).boxed();
    if later.is_empty() {
        return Ok((replies, numbered(0, first)));
    }
    let later = stream::iter(later).map(move |(choice, order)| {
        let model = model.clone();
        let run = async move {
            let run = Run::start(order, choice).await?;
            if Arc::ptr_eq(&run.model, &model) { Ok(numbered(choice, run)) } else { Err(ApiError::Unloaded) }
        };
        stream::once(run).try_flatten().boxed()
    });
    Ok((replies, stream::iter([numbered(0, first)]).chain(later).flatten_unordered(Some(parallel)).boxed()))
}

struct Streaming<D> {
    dialect: D,
    replies: Vec<Reply>,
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
                Ok(Some(Ok((choice, update)))) => {
                    let is_end = update.end.is_some();
                    self.replies[choice].apply(update, &mut send);
                    if is_end && self.replies.iter().all(|reply| reply.end.is_some()) {
                        send(Moment::AllEnded(&self.replies), &self.replies[choice]);
                    }
                }
                Ok(Some(Err(error))) => {
                    send(Moment::Failed(&error), &self.replies[0]);
                    self.updates = stream::empty().boxed();
                }
                Ok(None) => return None,
                Err(_) => send(Moment::KeepAlive, &self.replies[0]),
            }
        }
        Some((out, self))
    }
}

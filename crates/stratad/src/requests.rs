//! The log of recent requests, with how each one really ended.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use hyper::body::Frame;
use prometheus::{Histogram, HistogramOpts, IntCounterVec, Opts};
use strata_core::protocol::admin::{Failure, LoggedRequest, Outcome, Usage};

use crate::error::ApiError;

const KEPT: usize = 200;
/// A route is whatever the client asked for.
const TEXT_CHARS: usize = 400;
/// nginx's status for a client that left before it got one.
const CLIENT_LEFT: u16 = 499;
/// In seconds. A request may wait for a load, and a prompt may be very long.
const FIRST_TOKEN_BOUNDS: [f64; 12] = [0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 100.0, 300.0];

#[derive(Clone, Default)]
pub struct RequestLog {
    /// The newest first.
    entries: Arc<Mutex<VecDeque<LoggedRequest>>>,
    pub tally: Tally,
}

/// Of all requests that have ended.
#[derive(Clone)]
pub struct Tally {
    pub outcomes: IntCounterVec,
    pub first_token_seconds: Histogram,
    /// Of those that got a first token.
    pub usage: Arc<Mutex<Usage>>,
}

/// Where a handler notes what the response's status cannot tell.
#[derive(Clone, Default)]
pub struct Record {
    notes: Arc<Mutex<Notes>>,
    /// Which of the request's answers it counts.
    choice: usize,
}

#[derive(Clone, Default)]
struct Notes {
    usage: BTreeMap<usize, Usage>,
    model: Option<String>,
    error: Option<Failure>,
    first_token: Option<Instant>,
}

/// A request that is not over. Dropping it writes the entry, so no way out of a request goes unlogged.
struct Open {
    log: RequestLog,
    record: Record,
    route: String,
    time: jiff::Timestamp,
    arrival: Instant,
    status: u16,
    complete: bool,
}

impl RequestLog {
    pub fn newest_first(&self) -> Vec<LoggedRequest> {
        self.entries.lock().expect("no holder panics").iter().cloned().collect()
    }
}

impl Default for Tally {
    fn default() -> Self {
        let requests = Opts::new("requests_total", "POST requests that have ended.");
        let outcomes = IntCounterVec::new(requests, &["outcome"]).expect("the names are valid");
        // Each is shown from the start.
        for outcome in [Outcome::Ok, Outcome::Error, Outcome::Disconnected] {
            outcomes.with_label_values(&[outcome.name()]);
        }
        let waits = HistogramOpts::new("first_token_seconds", "From a request's arrival to its first token.");
        let waits = Histogram::with_opts(waits.buckets(FIRST_TOKEN_BOUNDS.into())).expect("the bounds ascend");
        Self { outcomes, first_token_seconds: waits, usage: Arc::default() }
    }
}

impl Tally {
    fn add(&self, outcome: Outcome, first_token: Option<Duration>, usage: Usage) {
        self.outcomes.with_label_values(&[outcome.name()]).inc();
        if let Some(wait) = first_token {
            self.first_token_seconds.observe(wait.as_secs_f64());
            let mut total = self.usage.lock().expect("no holder panics");
            *total = [*total, usage].into_iter().sum();
        }
    }
}

impl Record {
    pub fn for_choice(&self, choice: usize) -> Self {
        Self { choice, ..self.clone() }
    }

    /// For a server with several.
    pub fn name_model(&self, name: &str) {
        self.notes.lock().expect("no holder panics").model = Some(name.into());
    }

    pub fn fail(&self, error: &ApiError) {
        let failure = Failure { code: error.code().into(), message: shortened(&error.without_text()) };
        self.notes.lock().expect("no holder panics").error = Some(failure);
    }

    pub fn count(&self, usage: Usage) {
        let mut notes = self.notes.lock().expect("no holder panics");
        notes.usage.insert(self.choice, usage);
        if usage.generated_tokens > 0 {
            notes.first_token.get_or_insert_with(Instant::now);
        }
    }
}

/// Middleware that logs every POST.
pub async fn track(State(log): State<RequestLog>, mut request: Request, next: Next) -> Response {
    if request.method() != Method::POST {
        return next.run(request).await;
    }
    let record = Record::default();
    let route = shortened(request.uri().path());
    request.extensions_mut().insert(record.clone());
    let time = jiff::Timestamp::now();
    let arrival = Instant::now();
    let mut open = Open { log, record, route, time, arrival, status: CLIENT_LEFT, complete: false };
    let response = next.run(request).await;
    open.status = response.status().as_u16();
    match response.extensions().get() {
        Some(ApiError::BodyCut(_)) => return response,
        Some(error) => open.record.fail(error),
        None => {}
    }
    open.complete = response.body().size_hint().exact().is_some();
    if open.complete { response } else { response.map(|body| Body::new(Streaming { body, open: Some(open) })) }
}

struct Streaming {
    body: Body,
    open: Option<Open>,
}

impl HttpBody for Streaming {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(mut open) = self.open.take_if(|_| frame.is_none()) {
            open.complete = true;
        }
        Poll::Ready(frame)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let Notes { usage, model, error, first_token } = self.record.notes.lock().expect("no holder panics").clone();
        let usage: Usage = usage.into_values().sum();
        let outcome = match (&error, self.complete) {
            (Some(_), _) => Outcome::Error,
            (None, false) => Outcome::Disconnected,
            (None, true) => Outcome::Ok,
        };
        let route = std::mem::take(&mut self.route);
        let status = self.status;
        let seconds = self.arrival.elapsed().as_secs_f64();
        let Usage { prompt_tokens, cached_tokens, generated_tokens, .. } = usage;
        let ending = error.as_ref().map_or(outcome.name(), |error| &error.code);
        let tokens = match prompt_tokens {
            0 => String::new(),
            _ => format!(": {prompt_tokens} tokens in ({cached_tokens} cached), {generated_tokens} out"),
        };
        let target = model.as_ref().map_or(String::new(), |model| format!(" for {model}"));
        let reason = error.as_ref().map_or(String::new(), |error| format!("; {}", error.message));
        tracing::info!("POST {route}{target} {status} {ending} in {seconds:.2} s{tokens}{reason}");

        let time = format!("{:.3}", self.time);
        self.log.tally.add(outcome, first_token.map(|time| time - self.arrival), usage);
        let mut entries = self.log.entries.lock().expect("no holder panics");
        entries.truncate(KEPT - 1);
        entries.push_front(LoggedRequest {
            time,
            route,
            model,
            outcome,
            status,
            error,
            duration_ms: seconds * 1000.0,
            usage,
        });
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(TEXT_CHARS).collect()
}

//! Every way in which a request can fail, and the status and code of each.

use std::fmt::Display;
use std::time::Duration;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use strata_core::chat::Violation;
use strata_core::protocol::engine::JobError;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum ApiError {
    /// `reason` is for the log, and quotes nothing of the client's.
    #[error("{message}")]
    Invalid { message: String, param: Option<String>, reason: String },
    #[error(
        "This model's maximum context length is {limit} tokens. However, your messages resulted in {tokens} tokens."
    )]
    ContextLength { tokens: usize, limit: usize },
    #[error("this server needs its API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`")]
    Unauthorized,
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{}", unknown_model(asked.as_deref(), names))]
    UnknownModel { asked: Option<String>, names: Vec<String> },
    #[error("this route does not take that HTTP method")]
    MethodNotAllowed,
    #[error("the request's body arrived too slowly")]
    BodyTimeout,
    /// Its client has hung up, as a rule.
    #[error("the request's body is incomplete: {0}")]
    BodyCut(String),
    #[error("the request's body is over the limit of {limit_bytes} bytes")]
    TooLarge { limit_bytes: usize },
    #[error("the body's Content-Encoding is not supported; use zstd, gzip, deflate or none")]
    UnknownEncoding,
    #[error("`previous_response_id` names no stored response; {0}")]
    UnknownResponse(&'static str),
    /// An admin action that was not carried out.
    #[error("{message}")]
    Conflict { code: &'static str, message: String },
    #[error("{limit} requests are already running or waiting; try again later, or raise --max-queue")]
    QueueFull { limit: usize },
    #[error("other large requests take all the memory that is set aside for them; try again later")]
    Crowded,
    #[error("the server is stopping")]
    Stopping,
    #[error("the model was unloaded before this request could run")]
    Unloaded,
    #[error("{0}")]
    EngineDied(String),
    #[error("the engine could not start: {cause}")]
    EngineStartFailed { cause: String, retry_after: Option<Duration> },
    #[error("the client read the answer too slowly, so generation was cancelled")]
    SlowReader,
    #[error(transparent)]
    Job(#[from] JobError),
    #[error(transparent)]
    Violation(#[from] Violation),
    #[error("a bug in Strata; its log has more")]
    Internal,
}

impl ApiError {
    /// The message must quote nothing of the client's.
    pub fn invalid(message: impl Into<String>) -> Self {
        let message = message.into();
        Self::Invalid { reason: message.clone(), message, param: None }
    }

    /// Nor must the problem. Only the start of `param` is sure to be a name of ours.
    pub fn invalid_field(param: &str, problem: impl Display) -> Self {
        let field = param.split(['.', '[']).next().unwrap_or_default();
        let reason = format!("{}`{field}` {problem}", if field == param { "" } else { "a part of " });
        Self::Invalid { message: format!("`{param}` {problem}"), param: Some(param.into()), reason }
    }

    /// Gives the client, and not the log, a message that may quote it.
    pub fn quoting(mut self, quote: impl Display) -> Self {
        if let Self::Invalid { message, .. } = &mut self {
            *message = quote.to_string();
        }
        self
    }

    fn class(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Invalid { .. } | Self::BodyCut(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::ContextLength { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Self::Job(JobError::Grammar(_)) => (StatusCode::BAD_REQUEST, "invalid_grammar"),
            // Clients send a request again after a 5xx, without end.
            Self::Violation(_) => (StatusCode::BAD_REQUEST, "schema_violation"),
            Self::UnknownResponse(_) => (StatusCode::BAD_REQUEST, "previous_response_not_found"),
            Self::UnknownEncoding => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_encoding"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::Forbidden(_) => (StatusCode::FORBIDDEN, "forbidden"),
            Self::NotFound(_) => (StatusCode::NOT_FOUND, "not_found"),
            Self::UnknownModel { .. } => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::BodyTimeout => (StatusCode::REQUEST_TIMEOUT, "request_timeout"),
            Self::SlowReader => (StatusCode::REQUEST_TIMEOUT, "slow_reader"),
            Self::Conflict { code, .. } => (StatusCode::CONFLICT, code),
            Self::TooLarge { .. } | Self::Job(JobError::TooLarge(_)) => {
                (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large")
            }
            Self::QueueFull { .. } => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            Self::Crowded => (StatusCode::TOO_MANY_REQUESTS, "too_many_large_requests"),
            Self::Job(JobError::NotFinite) => (StatusCode::INTERNAL_SERVER_ERROR, "not_finite"),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
            Self::Job(JobError::OutOfMemory(_)) => (StatusCode::SERVICE_UNAVAILABLE, "out_of_memory"),
            Self::Stopping => (StatusCode::SERVICE_UNAVAILABLE, "stopping"),
            Self::Unloaded => (StatusCode::SERVICE_UNAVAILABLE, "unloaded"),
            Self::EngineDied(_) => (StatusCode::SERVICE_UNAVAILABLE, "engine_died"),
            Self::EngineStartFailed { .. } => (StatusCode::SERVICE_UNAVAILABLE, "engine_start_failed"),
        }
    }

    pub fn status(&self) -> StatusCode {
        self.class().0
    }

    pub fn code(&self) -> &'static str {
        self.class().1
    }

    /// The message, unless that may quote the client or the model.
    pub fn without_text(&self) -> String {
        match self {
            Self::Invalid { reason, .. } => reason.clone(),
            Self::Forbidden(_) => "its host, origin or order is not allowed".into(),
            Self::NotFound(_) => "there is no such route or thing".into(),
            Self::UnknownModel { names, .. } => format!("it names none of the models {}", names.join(", ")),
            Self::Violation(_) => "the answer broke the schema that was asked for".into(),
            Self::Job(JobError::Grammar(_)) => "its schema or grammar cannot be used".into(),
            Self::ContextLength { .. }
            | Self::UnknownEncoding
            | Self::UnknownResponse(_)
            | Self::Unauthorized
            | Self::MethodNotAllowed
            | Self::BodyTimeout
            | Self::BodyCut(_)
            | Self::TooLarge { .. }
            | Self::Conflict { .. }
            | Self::QueueFull { .. }
            | Self::Crowded
            | Self::Stopping
            | Self::Unloaded
            | Self::EngineDied(_)
            | Self::EngineStartFailed { .. }
            | Self::SlowReader
            | Self::Job(JobError::OutOfMemory(_) | JobError::NotFinite | JobError::TooLarge(_))
            | Self::Internal => self.to_string(),
        }
    }

    /// OpenAI's `error.type`. Some clients try again only after these words.
    fn kind(&self) -> &'static str {
        match self.status().as_u16() {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        }
    }

    /// In OpenAI's words, in an envelope that Anthropic's clients read too.
    pub fn body(&self) -> Value {
        let param = match self {
            Self::Invalid { param, .. } => param.as_deref(),
            Self::UnknownModel { .. } => Some("model"),
            Self::UnknownResponse(_) => Some("previous_response_id"),
            _ => None,
        };
        let error = json!({"type": self.kind(), "code": self.code(), "message": self.to_string(), "param": param});
        json!({"type": "error", "error": error})
    }
}

fn unknown_model(asked: Option<&str>, names: &[String]) -> String {
    let problem = asked.map_or("no model was named".into(), |name| format!("there is no model {name:?}"));
    if names.is_empty() {
        return format!("{problem}; `strata list` shows those on disk, and `strata pull` downloads one");
    }
    format!("{problem}; this server has {}", names.join(", "))
}

impl IntoResponse for ApiError {
    /// The request log and the dialects find the error in the response.
    fn into_response(self) -> Response {
        let mut response = (self.status(), Json(self.body())).into_response();
        let headers = response.headers_mut();
        match &self {
            Self::EngineStartFailed { retry_after: Some(wait), .. } => {
                headers.insert(header::RETRY_AFTER, (wait.as_secs() + 1).into())
            }
            Self::QueueFull { .. } | Self::Crowded => headers.insert(header::RETRY_AFTER, 1.into()),
            Self::Unauthorized => headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            _ => None,
        };
        response.extensions_mut().insert(self);
        response
    }
}

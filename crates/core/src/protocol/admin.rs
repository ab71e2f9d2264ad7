//! The admin API: JSON over HTTP on the daemon's Unix socket.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::engine::{EngineStats, Progress};

/// All that others see of the lifecycle.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Unloaded,
    Loading,
    Ready,
    Failed,
    Stopping,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unloaded => "unloaded",
            Self::Loading => "loading",
            Self::Ready => "ready",
            Self::Failed => "failed",
            Self::Stopping => "stopping",
        }
    }
}

/// What a model is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    Generation,
    Embedding,
    Reranking,
}

/// The answer to `GET /admin/status`. With several models it is the default one's, with the counts of all.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub state: State,
    pub model: String,
    pub aliases: Vec<String>,
    /// Unknown until the model's header has been read.
    pub max_context: Option<usize>,
    pub purpose: Option<Purpose>,
    /// Whether it takes images, and whether it reasons. Until it has been read, only what the settings ask for counts.
    pub images: bool,
    pub reasoning: bool,
    /// How the model could be faster.
    pub advice: Option<String>,
    pub address: String,
    pub api_key: bool,
    pub pid: u32,
    pub engine_pid: Option<u32>,
    /// How many engine processes this daemon has started.
    pub starts: u64,
    pub last_error: Option<String>,
    pub progress: Option<Progress>,
    pub device: Option<String>,
    pub parallel: usize,
    pub running: Vec<RunningJob>,
    /// Generation requests that wait for a slot or for the engine.
    pub queued: usize,
    /// As of the engine's latest heartbeat.
    pub engine: Option<EngineStats>,
    pub totals: Totals,
    pub version: String,
    /// By name, if there are several.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub models: BTreeMap<String, Status>,
}

/// Since the daemon started. They grow while requests run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// Cached tokens included.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunningJob {
    pub prompt_tokens: usize,
    /// Those of them that are cached or computed.
    #[serde(default)]
    pub read_tokens: usize,
    pub generated_tokens: usize,
}

/// One item of `GET /admin/requests`. It holds no text of the prompt or the answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LoggedRequest {
    /// When the request arrived, in RFC 3339.
    pub time: String,
    pub route: String,
    /// If there are several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    pub outcome: Outcome,
    /// The HTTP status that was sent, or 499 if the client left before one was.
    pub status: u16,
    pub error: Option<Failure>,
    pub duration_ms: f64,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    Error,
    Disconnected,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Error => "error",
            Self::Disconnected => "disconnected",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub code: String,
    pub message: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The whole prompt, cached tokens included.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// From leaving the queue to the first token.
    pub prompt_ms: f64,
    /// From the first token to the latest.
    pub generation_ms: f64,
    /// Tokens that speculation guessed, and those of them that were right.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |all, part| Self {
            prompt_tokens: all.prompt_tokens + part.prompt_tokens,
            cached_tokens: all.cached_tokens + part.cached_tokens,
            generated_tokens: all.generated_tokens + part.generated_tokens,
            prompt_ms: all.prompt_ms + part.prompt_ms,
            generation_ms: all.generation_ms + part.generation_ms,
            drafted_tokens: all.drafted_tokens + part.drafted_tokens,
            accepted_tokens: all.accepted_tokens + part.accepted_tokens,
        })
    }
}

/// The answer to `GET /admin/cache`, and to `DELETE`, which tells what it has removed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CachedPrompts {
    pub folder: String,
    pub files: usize,
    pub bytes: u64,
}

/// The body of `POST /admin/load`, `/admin/unload` and `/admin/reload`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Order {
    /// For `load` and `unload`: one of several models. For `load` also a model to switch to.
    pub model: Option<String>,
    /// End running requests instead of waiting for them.
    pub force: bool,
}

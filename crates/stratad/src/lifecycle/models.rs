//! All the models that the daemon serves, as the rest of it sees them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use strata_core::protocol::admin::{State, Status, Totals};
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio::time::timeout;

use super::Handle;
use super::reloads::{Change, Order};
use crate::config::Settings;
use crate::error::ApiError;

/// A look at the cache waits behind a reload, which may be downloading.
const RESCAN_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Models {
    pub(super) roster: watch::Receiver<Roster>,
    pub(super) orders: mpsc::UnboundedSender<Order>,
    pub(super) stop: mpsc::UnboundedSender<()>,
    /// Held from before room is made for a model until it has loaded. It is fair.
    pub(super) turn: Arc<Mutex<()>>,
    /// When the latest look at the cache began.
    pub(super) scanned: Arc<Mutex<Option<Instant>>>,
    pub(super) address: SocketAddr,
}

/// What the daemon last published.
pub(super) struct Roster {
    pub settings: Arc<Settings>,
    pub served: Vec<Handle>,
    pub default: Option<usize>,
    /// Those too that a reload has taken out, while they still have an engine.
    pub all: Vec<Handle>,
    pub is_stopping: bool,
}

impl Models {
    /// The server's own.
    pub fn settings(&self) -> Arc<Settings> {
        self.roster.borrow().settings.clone()
    }

    pub fn served(&self) -> Vec<Handle> {
        self.roster.borrow().served.clone()
    }

    /// The only model, or the one that `default_model` names.
    pub fn default(&self) -> Option<Handle> {
        let roster = self.roster.borrow();
        roster.default.map(|index| roster.served[index].clone())
    }

    /// The model for a request.
    pub async fn pick(&self, name: Option<&str>) -> Result<Handle, ApiError> {
        let name = name.filter(|name| !name.is_empty());
        if let Some(name) = name.filter(|_| self.settings().has_several)
            && let Ok(found) = self.find(name).await
        {
            return Ok(found);
        }
        self.default().ok_or_else(|| self.not_found(name))
    }

    /// The model of just this name. Ollama's clients add `:latest` to one, and mind no case.
    pub async fn find(&self, name: &str) -> Result<Handle, ApiError> {
        let bare = name.strip_suffix(":latest").unwrap_or(name);
        let look = || {
            let served = self.served();
            let exact = served.iter().find(|model| model.setup().settings.is_called(name));
            let is_near = |model: &&Handle| model.setup().settings.names().any(|own| own.eq_ignore_ascii_case(bare));
            exact.or_else(|| served.iter().find(is_near)).cloned()
        };
        if let Some(found) = look() {
            return Ok(found);
        }
        self.rescan().await;
        look().ok_or_else(|| self.not_found(Some(name)))
    }

    fn not_found(&self, name: Option<&str>) -> ApiError {
        if self.roster.borrow().is_stopping {
            return ApiError::Stopping;
        }
        let names = self.served().iter().map(|model| model.setup().settings.served_name().into()).collect();
        ApiError::UnknownModel { asked: name.map(|name| name.chars().take(200).collect()), names }
    }

    /// Under `--serve-cached`, takes in what has been pulled or removed. A crowd of callers shares one look.
    pub async fn rescan(&self) {
        let arrival = Instant::now();
        let look = async {
            let mut scanned = self.scanned.lock().await;
            if scanned.is_none_or(|start| start < arrival) {
                *scanned = Some(Instant::now());
                let _as_before = self.change(Change::Rescan, false).await;
            }
        };
        if self.settings().serve_cached {
            let _as_before = timeout(RESCAN_LIMIT, look).await;
        }
    }

    /// Reads the settings again and replaces the engines. `switch` is another model to take the only one's place.
    pub async fn reload(&self, switch: Option<String>, force: bool) -> Result<(), ApiError> {
        self.change(Change::Reload { switch }, force).await
    }

    async fn change(&self, change: Change, force: bool) -> Result<(), ApiError> {
        let (reply, answer) = oneshot::channel();
        self.orders.send(Order { change, force, reply }).map_err(|_| ApiError::Stopping)?;
        let mut outcome = Ok(());
        for answer in answer.await.map_err(|_| ApiError::Stopping)?? {
            match answer.await.map_err(|_| ApiError::Stopping)? {
                // It has its new settings, and has made room for another.
                Err(ApiError::Unloaded) if self.settings().has_several => {}
                answer => outcome = outcome.and(answer.map(drop)),
            }
        }
        outcome
    }

    /// Resolves once the stop has begun.
    pub async fn stop(&self) {
        let _already_stopped = self.stop.send(());
        let _ended = self.roster.clone().wait_for(|roster| roster.is_stopping).await.is_err();
    }

    pub fn status(&self) -> Status {
        let settings = self.settings();
        let default = self.default().map(|model| model.status());
        if let Some(only) = default.clone().filter(|_| !settings.has_several) {
            return only;
        }
        let each = Vec::from_iter(self.served().iter().map(Handle::status));
        let mut all = default.unwrap_or_else(|| Status {
            state: match each.iter().any(|status| status.state == State::Ready) {
                _ if self.roster.borrow().is_stopping => State::Stopping,
                true => State::Ready,
                false => State::Unloaded,
            },
            address: self.address.to_string(),
            api_key: !settings.api_key.is_empty(),
            pid: std::process::id(),
            parallel: settings.parallel.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Status::default()
        });
        let sum = |count: fn(&Status) -> usize| each.iter().map(count).sum();
        all.progress = all.progress.or_else(|| each.iter().find_map(|status| status.progress.clone()));
        all.starts = each.iter().map(|status| status.starts).sum();
        all.running = each.iter().flat_map(|status| status.running.iter().copied()).collect();
        all.queued = sum(|status| status.queued);
        all.totals = Totals {
            prompt_tokens: sum(|status| status.totals.prompt_tokens),
            cached_tokens: sum(|status| status.totals.cached_tokens),
            generated_tokens: sum(|status| status.totals.generated_tokens),
        };
        all.models = each.into_iter().map(|status| (status.model.clone(), status)).collect();
        all
    }
}

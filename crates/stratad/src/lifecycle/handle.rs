//! How the rest of the daemon talks to one model's supervisor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use strata_core::protocol::admin::{State, Status};
use strata_core::protocol::engine::ExpertUse;
use tokio::sync::{mpsc, oneshot, watch};

use super::jobs::Submission;
use super::machine::Id;
use super::room::Share;
use super::traffic::{Place, Traffic};
use crate::error::ApiError;
use crate::setup::{Model, Setup};

pub enum Request {
    /// Without a submission this only waits for the engine, for a caller that has no model to tokenize with yet.
    Generate(Option<Submission>),
    Load,
    Unload {
        force: bool,
    },
}

pub enum Grant {
    Done,
    /// The engine is ready, but the job has to be made for this model.
    OtherModel(Arc<Model>),
}

pub(super) type Reply = oneshot::Sender<Result<Grant, ApiError>>;
pub(super) type Pending = oneshot::Receiver<Result<Grant, ApiError>>;

pub(super) enum Message {
    Ask(Id, Request, Reply),
    Withdraw(Id),
    ClearDiskCache,
    KeepAlive(Duration),
}

/// What the supervisor last published.
#[derive(Clone)]
pub(super) struct View {
    pub status: Status,
    pub expert_use: Arc<ExpertUse>,
    pub setup: Arc<Setup>,
    /// `None` without an engine.
    pub share: Option<Share>,
    pub idle_until: Option<Instant>,
}

#[derive(Clone)]
pub struct Handle {
    pub(super) messages: mpsc::UnboundedSender<Message>,
    pub(super) traffic: Arc<Traffic>,
    pub(super) view: watch::Receiver<View>,
}

/// A request's place in the queue, and then its job. Dropping it gives up either.
pub struct Ticket {
    pub id: Id,
    messages: mpsc::UnboundedSender<Message>,
}

pub(super) fn next_id() -> Id {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Handle {
    pub async fn ask(&self, request: Request) -> Result<(Grant, Ticket), ApiError> {
        let ticket = Ticket { id: next_id(), messages: self.messages.clone() };
        let (reply, answer) = oneshot::channel();
        self.messages.send(Message::Ask(ticket.id, request, reply)).map_err(|_| ApiError::Stopping)?;
        Ok((answer.await.map_err(|_| ApiError::Stopping)??, ticket))
    }

    /// For one request, however many jobs it has. While the model is making room for another, this waits.
    pub async fn take_place(&self) -> Result<Place, ApiError> {
        if self.view.borrow().status.state == State::Stopping {
            return Err(ApiError::Stopping);
        }
        let settings = &self.setup().settings;
        let limit = usize::from(settings.parallel) + usize::from(settings.max_queue);
        self.traffic.enter(limit).await.ok_or(ApiError::QueueFull { limit })
    }

    /// Takes the place of `--idle-unload` for as long as the present engine lives.
    pub fn keep_alive(&self, idle_time: Duration) {
        let _already_stopped = self.messages.send(Message::KeepAlive(idle_time));
    }

    /// Keeps an engine from filling the folder again with what it has yet to write.
    pub fn clear_disk_cache(&self) {
        let _already_stopped = self.messages.send(Message::ClearDiskCache);
    }

    pub fn status(&self) -> Status {
        let View { mut status, setup, .. } = self.view.borrow().clone();
        status.queued += self.traffic.counts().at_gate;
        status.max_context = setup.max_context();
        status.purpose = setup.known_outline().map(|outline| outline.purpose);
        if let Some(model) = setup.known_model() {
            status.images = model.engine.vision.is_some();
            status.reasoning = model.chat.template().is_some_and(|(_, reasons)| reasons);
            status.advice.clone_from(&model.advice);
        }
        status
    }

    pub fn expert_use(&self) -> Arc<ExpertUse> {
        self.view.borrow().expert_use.clone()
    }

    /// When it will be unloaded, if no request comes.
    pub fn idle_until(&self) -> Option<Instant> {
        self.view.borrow().idle_until
    }

    pub(super) fn share(&self) -> Option<Share> {
        self.view.borrow().share
    }

    pub fn setup(&self) -> Arc<Setup> {
        self.view.borrow().setup.clone()
    }

    /// Also resolves once the supervisor has ended.
    pub async fn until(&self, condition: impl Fn(&Status) -> bool) {
        let _ended = self.view.clone().wait_for(|view| condition(&view.status)).await.is_err();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let _already_stopped = self.messages.send(Message::Withdraw(self.id));
    }
}

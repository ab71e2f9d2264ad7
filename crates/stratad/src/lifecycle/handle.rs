//! How the rest of the daemon talks to the supervisor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use strata_core::protocol::admin::Status;
use strata_core::protocol::engine::ExpertUse;
use tokio::sync::{mpsc, oneshot, watch};

use super::jobs::Submission;
use super::machine::Id;
use crate::error::ApiError;
use crate::setup::{Model, Setup};

pub enum Request {
    /// Without a submission this only waits for the engine, for a caller that has no model to tokenize with yet.
    Generate(Option<Submission>),
    Load,
    Switch {
        model: String,
        force: bool,
    },
    Unload {
        force: bool,
    },
    Reload {
        force: bool,
    },
}

pub enum Grant {
    Done,
    /// The engine is ready, but the job has to be made for this model.
    OtherModel(Arc<Model>),
}

pub(super) type Reply = oneshot::Sender<Result<Grant, ApiError>>;

pub(super) enum Message {
    Ask(Id, Request, Reply),
    Withdraw(Id),
    ClearDiskCache,
}

/// What the supervisor last published.
#[derive(Clone)]
pub(super) struct View {
    pub status: Status,
    pub expert_use: Arc<ExpertUse>,
    pub setup: Arc<Setup>,
}

#[derive(Clone)]
pub struct Handle {
    pub(super) messages: mpsc::UnboundedSender<Message>,
    /// Reaches the daemon, because a stop is for the whole process.
    pub(super) stop: mpsc::UnboundedSender<()>,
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

    pub fn stop(&self) {
        let _already_stopped = self.stop.send(());
    }

    /// Keeps an engine from filling the folder again with what it has yet to write.
    pub fn clear_disk_cache(&self) {
        let _already_stopped = self.messages.send(Message::ClearDiskCache);
    }

    pub fn status(&self) -> Status {
        let View { mut status, setup, .. } = self.view.borrow().clone();
        if let Some(model) = setup.known_model() {
            status.max_context = Some(model.max_context());
            status.images = model.engine.vision.is_some();
            status.reasoning = model.chat.template().is_some_and(|(_, reasons)| reasons);
            status.advice.clone_from(&model.advice);
        }
        status
    }

    pub fn expert_use(&self) -> Arc<ExpertUse> {
        self.view.borrow().expert_use.clone()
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

//! The jobs that the engine has, and the buffers between it and their readers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use strata_core::protocol::admin::{RunningJob, Totals};
use strata_core::protocol::engine::{Job, JobEvent, JobId, Text, ToEngine};
use tokio::sync::mpsc;

use super::Place;
use crate::error::ApiError;
use crate::setup::Model;

/// A reader that falls this many events behind loses its job. The engine never waits for one.
const BUFFERED_EVENTS: usize = 16_384;

type Delivery = Result<(Instant, JobEvent), ApiError>;

/// A job's events with their times of arrival. The last is `Finished`, `Failed` or an error.
pub type Inlet = mpsc::Receiver<Delivery>;

pub enum Work {
    Generate(Box<Job>),
    Embed(Vec<Text>),
}

impl Work {
    pub fn prompt_tokens(&self) -> usize {
        match self {
            Self::Generate(job) => job.prompt.len(),
            Self::Embed(texts) => texts.iter().map(|text| text.tokens.len()).sum(),
        }
    }
}

pub struct Submission {
    pub(super) model: Arc<Model>,
    work: Work,
    outlet: mpsc::Sender<Delivery>,
    place: Arc<Place>,
}

impl Submission {
    /// The `place` in the queue is held until the job ends, however long its reader takes.
    pub fn new(model: Arc<Model>, work: Work, place: Arc<Place>) -> (Self, Inlet) {
        let (outlet, inlet) = mpsc::channel(BUFFERED_EVENTS);
        (Self { model, work, outlet, place }, inlet)
    }

    /// It was made before the engine said how much context it has room for.
    pub(super) fn is_too_long(&self) -> bool {
        let context = self.model.max_context();
        match &self.work {
            Work::Generate(job) => job.prompt.len() + job.max_tokens.max(1) > context,
            Work::Embed(texts) => texts.iter().any(|text| text.tokens.len() > context),
        }
    }

    pub(super) fn goes_on(&self) -> bool {
        matches!(&self.work, Work::Generate(job) if job.replaces.is_some())
    }
}

struct Entry {
    outlet: mpsc::Sender<Delivery>,
    started: bool,
    /// The status wants it for every job, but only some clients do.
    hears_progress: bool,
    counts: RunningJob,
    _place: Arc<Place>,
}

#[derive(Default)]
pub struct Jobs {
    entries: BTreeMap<JobId, Entry>,
    pub totals: Totals,
}

impl Jobs {
    /// Returns the message for the engine.
    pub fn add(&mut self, id: JobId, Submission { work, outlet, place, .. }: Submission) -> ToEngine {
        let counts = RunningJob { prompt_tokens: work.prompt_tokens(), read_tokens: 0, generated_tokens: 0 };
        let hears_progress = matches!(&work, Work::Generate(job) if job.reports_progress);
        self.entries.insert(id, Entry { outlet, started: false, hears_progress, counts, _place: place });
        match work {
            Work::Generate(mut job) => {
                job.reports_progress = true;
                ToEngine::Generate(id, job)
            }
            Work::Embed(texts) => ToEngine::Embed(id, texts),
        }
    }

    pub fn remove(&mut self, id: JobId) -> bool {
        self.entries.remove(&id).is_some()
    }

    /// Returns whether the job has to be cancelled.
    #[must_use]
    pub fn deliver(&mut self, id: JobId, event: JobEvent) -> bool {
        let Some(entry) = self.entries.get_mut(&id) else { return false };
        let last = matches!(event, JobEvent::Finished(_) | JobEvent::Failed(_));
        entry.started = true;
        match event {
            JobEvent::Started { cached_tokens } => {
                self.totals.prompt_tokens += entry.counts.prompt_tokens;
                self.totals.cached_tokens += cached_tokens;
                entry.counts.read_tokens = cached_tokens;
            }
            JobEvent::Token { .. } => {
                entry.counts.read_tokens = entry.counts.prompt_tokens;
                entry.counts.generated_tokens += 1;
                self.totals.generated_tokens += 1;
            }
            JobEvent::Read { prompt_tokens } => {
                entry.counts.read_tokens = prompt_tokens;
                if !entry.hears_progress {
                    return false;
                }
            }
            JobEvent::Scored(_) | JobEvent::Drafted { .. } | JobEvent::Vector(_) => {}
            JobEvent::Finished(_) | JobEvent::Failed(_) => {}
        }
        // The buffer's last place is kept for the job's end, so that there is always room to say what happened.
        let overflow = !last && entry.outlet.capacity() <= 1;
        let _reader_gone =
            entry.outlet.try_send(if overflow { Err(ApiError::SlowReader) } else { Ok((Instant::now(), event)) });
        if last || overflow {
            self.entries.remove(&id);
        }
        overflow
    }

    pub fn end_all(&mut self, running: &ApiError, queued: &ApiError) {
        for entry in std::mem::take(&mut self.entries).into_values() {
            let _reader_gone = entry.outlet.try_send(Err(if entry.started { running } else { queued }.clone()));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn running(&self) -> Vec<RunningJob> {
        self.entries.values().filter(|entry| entry.started).map(|entry| entry.counts).collect()
    }

    pub fn queued(&self) -> usize {
        self.entries.values().filter(|entry| !entry.started).count()
    }
}

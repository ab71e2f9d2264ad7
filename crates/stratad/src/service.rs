//! What the HTTP APIs can do with one model: look at it and its state, and give its engine work.

use std::sync::Arc;
use std::time::Instant;

use strata_core::chat::Interest;
use strata_core::protocol::admin::{Purpose, Usage};
use strata_core::protocol::engine::{Finish, Job, JobEvent, Logprobs, Token};

use crate::error::ApiError;
use crate::http::Lease;
use crate::lifecycle::{Grant, Handle, Inlet, Place, Request, Submission, Ticket, Work};
use crate::requests::Record;
use crate::setup::Model;

#[derive(Clone)]
pub struct Service {
    pub lifecycle: Handle,
}

/// A job in the engine. Dropping it cancels the job.
pub struct Generation {
    events: Inlet,
    record: Record,
    usage: Usage,
    /// When the job left the queue, and from the first token on, when that came.
    mark: Instant,
    ticket: Ticket,
    /// Until it has started, the job whose slot it takes. A cancel of that would give the slot to another.
    replaced: Option<Ticket>,
    /// Held beyond the job's end, for one that may replace it.
    place: Option<Arc<Place>>,
}

pub enum Step {
    /// It changed only the usage.
    Counted,
    /// So many of the prompt's tokens, so long after the job left the queue.
    Read {
        tokens: usize,
        ms: f64,
    },
    Scored(Vec<Logprobs>),
    Token {
        token: Token,
        logprobs: Option<Logprobs>,
    },
    Vector(Vec<f32>),
    Finished(Finish),
}

impl Service {
    /// For one request. No other model is unloaded for one that is known to be of the wrong kind.
    pub async fn take_place(&self, purpose: Purpose) -> Result<Arc<Place>, ApiError> {
        let setup = self.lifecycle.setup();
        if setup.settings.has_several
            && let Some(outline) = setup.outline().await
        {
            outline.require(purpose)?;
        }
        self.lifecycle.take_place().await.map(Arc::new)
    }

    /// Never starts an engine, but may wait for a download.
    pub async fn model(&self) -> Result<Arc<Model>, ApiError> {
        self.lifecycle.setup().model().await.map_err(|cause| ApiError::EngineStartFailed { cause, retry_after: None })
    }

    /// Has `job` go on in the place of one with a reasoning budget, without queuing again.
    pub async fn replace(
        &self,
        old: Generation,
        lease: &Lease,
        model: Arc<Model>,
        job: Job,
    ) -> Result<Generation, ApiError> {
        let place = old.place.expect("a job with a budget holds its place");
        let job = Job { replaces: Some(old.ticket.id), reasoning_budget: None, ..job };
        let prepare = move |now: &Arc<Model>, _: &Interest| {
            let is_same = Arc::ptr_eq(now, &model) && job.prompt.len() + job.max_tokens <= model.max_context();
            if is_same { Ok((Work::Generate(job.clone().into()), ())) } else { Err(ApiError::Unloaded) }
        };
        let (new, ()) = self.submit(place, &old.record, lease, prepare).await?;
        Ok(Generation { replaced: Some(old.ticket), ..new })
    }

    /// Resolves once a ready engine has the job. `prepare` runs on a blocking thread, and again if the model is
    /// replaced in the meantime, so that no engine ever gets another model's tokens.
    pub async fn submit<T: Send + 'static>(
        &self,
        place: Arc<Place>,
        record: &Record,
        lease: &Lease,
        prepare: impl Fn(&Arc<Model>, &Interest) -> Result<(Work, T), ApiError> + Send + Sync + 'static,
    ) -> Result<(Generation, T), ApiError> {
        let prepare = Arc::new(prepare);
        let mut model = self.lifecycle.setup().known_model();
        loop {
            let mut submission = None;
            let mut prepared = None;
            if let Some(model) = model.take() {
                let prepare = prepare.clone();
                let place = place.clone();
                let preparing = lease.run(move |interest| prepare(&model, interest).map(|made| (model, place, made)));
                let (model, place, (work, extra)) = preparing.await?;
                let usage = Usage { prompt_tokens: work.prompt_tokens(), ..Usage::default() };
                record.count(usage);
                let may_be_replaced = matches!(&work, Work::Generate(job) if job.reasoning_budget.is_some());
                let held = may_be_replaced.then(|| place.clone());
                let (made, events) = Submission::new(model, work, place);
                submission = Some(made);
                prepared = Some((events, usage, held, extra));
            }
            match (self.lifecycle.ask(Request::Generate(submission)).await?, prepared) {
                ((Grant::Done, ticket), Some((events, usage, held, extra))) => {
                    let record = record.clone();
                    let mark = Instant::now();
                    return Ok((
                        Generation { events, record, usage, mark, ticket, replaced: None, place: held },
                        extra,
                    ));
                }
                ((Grant::OtherModel(loaded), _), _) => model = Some(loaded),
                ((Grant::Done, _), None) => unreachable!("only a submission can be taken"),
            }
        }
    }
}

impl Generation {
    /// Cancel-safe. `Finished` or an error is the last.
    pub async fn next(&mut self) -> Result<Step, ApiError> {
        let delivery = self.events.recv().await.unwrap_or(Err(ApiError::Stopping));
        self.replaced = None;
        let step = delivery.and_then(|(arrival, event)| self.count(arrival, event));
        self.record.count(self.usage);
        step.inspect_err(|error| self.record.fail(error))
    }

    /// Of the steps taken so far, timed by when the engine reported them.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    fn count(&mut self, arrival: Instant, event: JobEvent) -> Result<Step, ApiError> {
        let elapsed_ms = arrival.saturating_duration_since(self.mark).as_secs_f64() * 1000.0;
        match event {
            JobEvent::Started { cached_tokens } => {
                self.usage.cached_tokens = cached_tokens;
                self.mark = arrival;
                Ok(Step::Counted)
            }
            JobEvent::Read { prompt_tokens } => Ok(Step::Read { tokens: prompt_tokens, ms: elapsed_ms }),
            JobEvent::Scored(scores) => Ok(Step::Scored(scores)),
            JobEvent::Vector(vector) => Ok(Step::Vector(vector)),
            JobEvent::Drafted { tokens, accepted } => {
                self.usage.drafted_tokens += tokens;
                self.usage.accepted_tokens += accepted;
                Ok(Step::Counted)
            }
            JobEvent::Token { token, logprobs } => {
                if self.usage.generated_tokens == 0 {
                    self.usage.prompt_ms = elapsed_ms;
                    self.mark = arrival;
                } else {
                    self.usage.generation_ms = elapsed_ms;
                }
                self.usage.generated_tokens += 1;
                Ok(Step::Token { token, logprobs })
            }
            JobEvent::Finished(finish) => {
                if self.usage.generated_tokens == 0 {
                    self.usage.prompt_ms = elapsed_ms;
                }
                Ok(Step::Finished(finish))
            }
            JobEvent::Failed(error) => Err(error.into()),
        }
    }
}

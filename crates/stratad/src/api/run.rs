//! One answer on its way from the engine: tokens in, events out.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use strata_core::chat::{Budget, Event, Halt, Interest, OutputParser, Promises};
use strata_core::protocol::admin::Usage;
use strata_core::protocol::engine::{Finish, Job, Logprobs, Token};

use super::generation::{GenerationRequest, Prepared};
use crate::error::ApiError;
use crate::http::Lease;
use crate::requests::Record;
use crate::service::{Generation, Service, Step};
use crate::setup::Model;

/// What one step of the engine adds to the answer.
#[derive(Default)]
pub struct Update {
    pub events: Vec<Event>,
    pub score: Option<Score>,
    pub usage: Usage,
    pub reasoning_tokens: usize,
    pub end: Option<End>,
}

pub struct Score {
    pub token: Token,
    pub logprobs: Logprobs,
    /// The token ends the answer and is no part of its text.
    pub is_stop: bool,
}

#[derive(Clone, PartialEq)]
pub enum End {
    Stop,
    StopString(String),
    Length,
    /// The answer stopped with calls for the client to run.
    Calls,
}

pub struct Run {
    pub model: Arc<Model>,
    service: Service,
    record: Record,
    generation: Generation,
    lease: Lease,
    parser: OutputParser,
    promises: Promises,
    /// The job with the answer so far added to its prompt.
    job: Job,
    budget: Option<Budget>,
    /// What the job that used up the budget took.
    earlier: Option<Usage>,
    reasoning_tokens: usize,
    echo: Option<Event>,
}

impl Run {
    /// Resolves once a ready engine has the job.
    pub async fn start(
        service: Service,
        record: Record,
        lease: Lease,
        generation: GenerationRequest,
    ) -> Result<Self, ApiError> {
        let prepare = move |model: &Arc<Model>, interest: &Interest| {
            let prepared = generation.prepare(model, interest)?;
            Ok((prepared.job.clone(), (model.clone(), prepared)))
        };
        let (generation, (model, prepared)) = service.submit(&record, &lease, prepare).await?;
        let Prepared { job, parser, promises, budget, echo } = prepared;
        let echo = echo.map(Event::Text);
        Ok(Self {
            model,
            service,
            record,
            generation,
            lease,
            parser,
            promises,
            job,
            budget,
            earlier: None,
            reasoning_tokens: 0,
            echo,
        })
    }

    pub fn usage(&self) -> Usage {
        let now = self.generation.usage();
        self.earlier.map_or(now, |earlier| Usage {
            generated_tokens: earlier.generated_tokens + now.generated_tokens,
            generation_ms: earlier.generation_ms + now.prompt_ms + now.generation_ms,
            ..earlier
        })
    }

    /// Ends after an error or the update with an `end`. The job is cancelled then, or when the stream is dropped.
    pub fn updates(self) -> BoxStream<'static, Result<Update, ApiError>> {
        let step = async |run: Option<Self>| match run?.step().await {
            Ok((update, run)) => {
                let next = update.end.is_none().then_some(run);
                Some((Ok(update), next))
            }
            Err(error) => Some((Err(error), None)),
        };
        stream::unfold(Some(self), step).boxed()
    }

    async fn step(mut self) -> Result<(Update, Self), ApiError> {
        let mut update = Update { events: Vec::from_iter(self.echo.take()), ..Update::default() };
        let is_spent = |budget: &mut Budget| {
            let has_room = self.job.max_tokens > budget.closing.len();
            self.parser.is_reasoning() && self.reasoning_tokens >= budget.reasoning_tokens && has_room
        };
        if let Some(budget) = self.budget.take_if(is_spent) {
            self = self.end_reasoning(budget, &mut update).await?;
        } else {
            match self.generation.next().await? {
                Step::Started => {}
                Step::Token { token, logprobs } => {
                    let is_stop = self.job.stop_tokens.contains(&token);
                    update.score = logprobs.map(|logprobs| Score { token, logprobs, is_stop });
                    self.reasoning_tokens += usize::from(self.parser.is_reasoning());
                    if !is_stop {
                        self.read(token, &mut update);
                    }
                }
                Step::Finished(finish) => {
                    update.events.extend(self.parser.finish(finish == Finish::MaxTokens));
                    update.end = Some(if finish == Finish::MaxTokens { End::Length } else { End::Stop });
                }
            }
        }
        match self.parser.halt() {
            Some(Halt::StopString(string)) => update.end = Some(End::StopString(string.clone())),
            Some(Halt::SecondCall) => update.end = Some(End::Stop),
            None => {}
        }
        self.record.count(self.usage());
        let is_complete = update.end.as_ref().is_some_and(|end| *end != End::Length);
        for claim in self.promises.follow(&update.events, is_complete) {
            let checked = self.lease.run(move |interest| Ok(claim.check(interest)?)).await;
            checked.inspect_err(|error| self.record.fail(error))?;
        }
        Ok((Update { usage: self.usage(), reasoning_tokens: self.reasoning_tokens, ..update }, self))
    }

    fn read(&mut self, token: Token, update: &mut Update) {
        update.events.extend(self.parser.push(token, &self.model.chat.tokenizer));
        self.job.prompt.push(token);
        self.job.max_tokens = self.job.max_tokens.saturating_sub(1);
    }

    /// Closes the reasoning in the model's place, and has a new job go on from there.
    async fn end_reasoning(mut self, budget: Budget, update: &mut Update) -> Result<Self, ApiError> {
        let usage = self.generation.usage();
        for &token in &budget.closing {
            self.read(token, update);
        }
        self.job.grammar = budget.grammar;
        let replaced = self.service.replace(self.generation, &self.lease, self.model.clone(), self.job.clone()).await;
        self.generation = replaced.inspect_err(|error| self.record.fail(error))?;
        self.earlier = Some(Usage { generated_tokens: usage.generated_tokens + budget.closing.len(), ..usage });
        Ok(self)
    }
}

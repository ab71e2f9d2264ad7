//! One answer on its way from the engine: tokens in, events out.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use strata_core::chat::{AfterReasoning, Event, Halt, Interest, OutputParser, Promises};
use strata_core::protocol::admin::Usage;
use strata_core::protocol::engine::{Finish, Job, Logprobs, Token};

use super::generation::{Echo, GenerationRequest, Prepared};
use super::repetition::Repetition;
use crate::error::ApiError;
use crate::http::Lease;
use crate::lifecycle::{Place, Work};
use crate::requests::Record;
use crate::service::{Generation, Service, Step};
use crate::setup::Model;

/// What a log-probability takes in an answer's JSON.
const SCORE_BYTES: usize = 64;

/// What one step of the engine adds to the answer.
#[derive(Default)]
pub struct Update {
    pub events: Vec<Event>,
    pub scores: Vec<Score>,
    pub progress: Option<Progress>,
    pub usage: Usage,
    pub reasoning_tokens: usize,
    pub end: Option<End>,
}

/// How much of the prompt has been read, and in what time.
#[derive(Clone, Copy)]
pub struct Progress {
    pub tokens: usize,
    pub ms: f64,
}

pub struct Score {
    pub token: Token,
    /// `None` for a prompt's first token.
    pub logprobs: Option<Logprobs>,
    /// The token ends the answer and is no part of its text.
    pub is_stop: bool,
}

#[derive(Clone, PartialEq)]
pub enum End {
    Stop,
    StopString(String),
    Cut(Cut),
    /// The answer stopped with calls for the client to run.
    Calls,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cut {
    MaxTokens,
    Context,
    Loop,
}

impl End {
    pub fn is_cut(&self) -> bool {
        matches!(self, Self::Cut(_))
    }
}

/// What all of a request's answers share.
#[derive(Clone)]
pub struct Order {
    pub service: Service,
    pub record: Record,
    pub lease: Lease,
    pub place: Arc<Place>,
    pub request: Arc<GenerationRequest>,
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
    after_reasoning: Option<AfterReasoning>,
    /// What the job that used up the budget took.
    earlier: Option<Usage>,
    reasoning_tokens: usize,
    echo: Option<Echo>,
    /// How many of the prompt's tokens have their score, if it is scored.
    scored: usize,
    repetition: Repetition,
    /// Why it ends if it runs out of tokens.
    limit: Cut,
}

impl Run {
    /// Resolves once a ready engine has the job.
    pub async fn start(order: Order, choice: usize) -> Result<Self, ApiError> {
        let Order { service, record, lease, place, request } = order;
        let record = record.for_choice(choice);
        let keep_alive = request.keep_alive;
        let prepare = move |model: &Arc<Model>, interest: &Interest| {
            let prepared = request.prepare(choice, model, interest)?;
            Ok((Work::Generate(prepared.job.clone().into()), (model.clone(), prepared)))
        };
        let submitted = service.submit(place, &record, &lease, prepare).await;
        let (generation, (model, prepared)) = submitted.inspect_err(|error| record.fail(error))?;
        if let Some(idle_time) = keep_alive {
            service.lifecycle.keep_alive(idle_time);
        }
        let Prepared { job, parser, promises, after_reasoning, echo, is_bound_by_context, repeat_limit } = prepared;
        Ok(Self {
            model,
            service,
            record,
            generation,
            lease,
            parser,
            promises,
            job,
            after_reasoning,
            earlier: None,
            reasoning_tokens: 0,
            echo,
            scored: 0,
            repetition: Repetition::new(repeat_limit),
            limit: if is_bound_by_context { Cut::Context } else { Cut::MaxTokens },
        })
    }

    pub fn usage(&self) -> Usage {
        let now = self.generation.usage();
        self.earlier.map_or(now, |earlier| Usage {
            generated_tokens: earlier.generated_tokens + now.generated_tokens,
            generation_ms: earlier.generation_ms + now.prompt_ms + now.generation_ms,
            drafted_tokens: earlier.drafted_tokens + now.drafted_tokens,
            accepted_tokens: earlier.accepted_tokens + now.accepted_tokens,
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
        let mut update = Update::default();
        let is_spent = |after: &mut AfterReasoning| {
            let has_room = self.job.max_tokens > after.closing.len();
            self.parser.is_reasoning() && Some(self.reasoning_tokens) >= self.job.reasoning_budget && has_room
        };
        if let Some(after) = self.after_reasoning.take_if(is_spent) {
            self = self.end_reasoning(after, &mut update).await?;
        } else {
            match self.generation.next().await? {
                Step::Counted | Step::Vector(_) => {}
                Step::Read { tokens, ms } => update.progress = Some(Progress { tokens, ms }),
                Step::Scored(scores) => self.score_prompt(scores, &mut update),
                Step::Token { token, logprobs } => self.take(token, logprobs, &mut update),
                Step::Finished(finish) => {
                    self.echo(&mut update);
                    self.finish(
                        if finish == Finish::MaxTokens { End::Cut(self.limit) } else { End::Stop },
                        &mut update,
                    );
                }
            }
        }
        let kept: usize = update.scores.iter().flat_map(|score| &score.logprobs).map(|kept| 1 + kept.top.len()).sum();
        self.lease.grow(kept * SCORE_BYTES).inspect_err(|error| self.record.fail(error))?;
        match self.parser.halt() {
            Some(Halt::StopString(string)) => update.end = Some(End::StopString(string.clone())),
            Some(Halt::SecondCall | Halt::Dedent) => update.end = Some(End::Stop),
            None => {}
        }
        self.record.count(self.usage());
        let is_complete = update.end.as_ref().is_some_and(|end| !end.is_cut());
        for claim in self.promises.follow(&update.events, is_complete) {
            let checked = self.lease.run(move |interest| Ok(claim.check(interest)?)).await;
            checked.inspect_err(|error| self.record.fail(error))?;
        }
        Ok((Update { usage: self.usage(), reasoning_tokens: self.reasoning_tokens, ..update }, self))
    }

    fn score_prompt(&mut self, scores: Vec<Logprobs>, update: &mut Update) {
        let Some(Echo { first_token, .. }) = self.echo.as_ref().filter(|_| self.job.scores_prompt) else { return };
        let of_first = (self.scored == 0).then_some(None);
        for logprobs in of_first.into_iter().chain(scores.into_iter().map(Some)) {
            if self.scored >= *first_token {
                let logprobs = logprobs.filter(|_| self.scored > *first_token);
                update.scores.push(Score { token: self.job.prompt[self.scored], logprobs, is_stop: false });
            }
            self.scored += 1;
        }
    }

    /// The prompt's text comes once it has all its scores.
    fn echo(&mut self, update: &mut Update) {
        self.score_prompt(Vec::new(), update);
        update.events.extend(self.echo.take().map(|echo| Event::Text(echo.text)));
    }

    fn take(&mut self, token: Token, logprobs: Option<Logprobs>, update: &mut Update) {
        self.echo(update);
        let is_stop = self.job.stop_tokens.contains(&token);
        if logprobs.is_some() {
            update.scores.push(Score { token, logprobs, is_stop });
        }
        let is_reasoning = self.parser.is_reasoning();
        self.reasoning_tokens += usize::from(is_reasoning);
        if !is_stop {
            self.read(token, update);
        }
        if self.repetition.push(token, is_reasoning) {
            tracing::warn!("an answer was ended because it repeated itself; --repeat-stop-tokens sets the limit");
            self.finish(End::Cut(Cut::Loop), update);
        }
    }

    fn finish(&mut self, end: End, update: &mut Update) {
        update.events.extend(self.parser.finish(end.is_cut()));
        update.end = Some(end);
    }

    fn read(&mut self, token: Token, update: &mut Update) {
        update.events.extend(self.parser.push(token, &self.model.chat.tokenizer));
        self.job.prompt.push(token);
        self.job.max_tokens = self.job.max_tokens.saturating_sub(1);
    }

    /// Closes the reasoning in the model's place, and has a new job go on from there.
    async fn end_reasoning(mut self, after: AfterReasoning, update: &mut Update) -> Result<Self, ApiError> {
        let usage = self.generation.usage();
        for &token in &after.closing {
            self.read(token, update);
        }
        self.job.grammar = after.grammar;
        self.job.reports_progress = false;
        let replaced = self.service.replace(self.generation, &self.lease, self.model.clone(), self.job.clone()).await;
        self.generation = replaced.inspect_err(|error| self.record.fail(error))?;
        self.earlier = Some(Usage { generated_tokens: usage.generated_tokens + after.closing.len(), ..usage });
        Ok(self)
    }
}

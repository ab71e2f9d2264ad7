//! A generation request, whichever dialect it came in, and the engine's job for it.

use std::time::Duration;

use serde_json::Value;
use sha2::{Digest, Sha256};
use strata_core::chat::{self, AfterReasoning, Conversation, Gap, Interest, OutputParser, Promises, Prompt};
use strata_core::protocol::admin::Purpose;
use strata_core::protocol::engine::{Grammar, Job, Token};

use super::content::refuse_unreadable;
use super::field::Field;
use super::hints::with_defaults;
use super::sampling::{BAN, SamplingRequest};
use super::token_ids::{check_ids, token_ids};
use crate::error::ApiError;
use crate::http::Caller;
use crate::setup::Model;

pub const MAX_TOP_LOGPROBS: usize = 20;
pub const MAX_STOP_STRINGS: usize = 64;
pub const MAX_STOP_BYTES: usize = 256;
const MAX_CHOICES: usize = 1024;
/// Reasoning leaves a quarter of `max_tokens` for the answer, up to this. An edit of a whole file takes thousands.
const MAX_ANSWER_ROOM: usize = 8192;

pub struct GenerationRequest {
    /// Each gets `answers_each` choices, in this order.
    inputs: Vec<Input>,
    pub answers_each: usize,
    pub stream: bool,
    /// `None` leaves them to the config.
    stop_strings: Option<Vec<String>>,
    /// How many alternatives to report with each token's log-probability.
    pub logprobs: Option<usize>,
    /// The answer's text starts with the prompt, and so do its log-probabilities.
    pub echo: bool,
    /// `Some(usize::MAX)` asks for no limit, and `None` leaves it to the config.
    pub max_tokens: Option<usize>,
    /// How long the model is to stay loaded afterwards.
    pub keep_alive: Option<Duration>,
    pub min_indent: usize,
    /// The oldest messages make room if need be.
    pub may_truncate: bool,
    pub reports_progress: bool,
    cache_salt: String,
    cache_scope: String,
    ignore_eos: bool,
    stop_tokens: Vec<Token>,
    sampling: SamplingRequest,
}

pub enum Input {
    Conversation(Box<Conversation>),
    Text(String),
    Tokens(Vec<Token>),
    Gap(Gap),
}

/// A job, and what is needed to read its answer.
pub struct Prepared {
    pub job: Job,
    pub parser: OutputParser,
    pub promises: Promises,
    /// For a job with a reasoning budget.
    pub after_reasoning: Option<AfterReasoning>,
    pub echo: Option<Echo>,
    /// The context ends the answer before the request's own limit would.
    pub is_bound_by_context: bool,
    /// See [`Repetition`](super::repetition::Repetition).
    pub repeat_limit: usize,
}

/// What the answer starts with.
pub struct Echo {
    pub text: String,
    /// The first of the prompt's tokens that the client sent, and so not a BOS that was added.
    pub first_token: usize,
}

impl GenerationRequest {
    /// Reads the options that mean the same in every dialect.
    pub fn read(request: &Field, inputs: Vec<Input>) -> Result<Self, ApiError> {
        let cap =
            request.any(&["max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens", "n_predict"]);
        let answers_each = request.get("n").count(MAX_CHOICES)?.unwrap_or(1);
        if !(1..=MAX_CHOICES).contains(&(answers_each * inputs.len())) {
            return Err(request
                .get("n")
                .error(format_args!("times the number of prompts must be from 1 to {MAX_CHOICES}")));
        }
        if let [Input::Conversation(conversation)] = &inputs[..] {
            refuse_unreadable(conversation)?;
        }
        Ok(Self {
            inputs,
            answers_each,
            stream: request.get("stream").is_on()?,
            stop_strings: stop_strings(&request.any(&["stop", "stop_sequences"]))?,
            logprobs: None,
            echo: false,
            max_tokens: cap.limit()?.map(|cap| cap.unwrap_or(usize::MAX)),
            keep_alive: None,
            min_indent: 0,
            may_truncate: false,
            reports_progress: false,
            cache_salt: request.get("cache_salt").string()?,
            cache_scope: String::new(),
            ignore_eos: request.get("ignore_eos").is_on()?,
            stop_tokens: token_ids(&request.get("stop_token_ids"))?,
            sampling: SamplingRequest::read(request)?,
        })
    }

    pub fn of(request: &Field, conversation: Conversation) -> Result<Self, ApiError> {
        Self::read(request, vec![Input::Conversation(conversation.into())])
    }

    pub fn choices(&self) -> usize {
        self.inputs.len() * self.answers_each
    }

    /// A cache hit shows in the usage and in the time, which would tell one caller what another has asked.
    pub fn scope_cache(&mut self, caller: &Caller) {
        let key = caller.key();
        self.cache_scope = format!("{:x}", Sha256::digest(format!("{} {key}{}", key.len(), self.cache_salt)));
        if let [Input::Conversation(conversation)] = &mut self.inputs[..] {
            conversation.cache_scope = self.cache_scope.clone();
        }
    }

    /// The tokens of a conversation's prompt, which may be past the context.
    pub fn count(&self, model: &Model, interest: &Interest) -> Result<usize, ApiError> {
        let conversation = self.conversation(model, interest)?.unwrap_or_default();
        Ok(model.chat.count(&conversation, model.max_context(), interest)?)
    }

    /// A conversation's prompt, as the template writes it.
    pub fn render(&self, model: &Model, interest: &Interest) -> Result<String, ApiError> {
        let conversation = self.conversation(model, interest)?.unwrap_or_default();
        Ok(model.chat.prompt_text(&conversation, model.max_context(), interest)?)
    }

    /// As the model gets it. `None` for a request without one.
    fn conversation(&self, model: &Model, interest: &Interest) -> Result<Option<Conversation>, ApiError> {
        model.outline.require(Purpose::Generation)?;
        let [Input::Conversation(conversation)] = &self.inputs[..] else { return Ok(None) };
        let conversation = with_defaults(conversation, model);
        if !self.may_truncate {
            return Ok(Some(conversation));
        }
        let context = model.max_context();
        let room = self.cap(model).min(context / 8).max(1);
        Ok(Some(model.chat.truncate(conversation, context - room, context, interest)?))
    }

    pub fn prepare(&self, choice: usize, model: &Model, interest: &Interest) -> Result<Prepared, ApiError> {
        let chat = &model.chat;
        let context = model.max_context();
        let input = &self.inputs[choice / self.answers_each];
        let conversation = self.conversation(model, interest)?.unwrap_or_default();
        let Prompt { tokens, images, grammar, promises, banned, mut parser, stop_tokens, after_reasoning } = match input
        {
            Input::Conversation(_) => chat.prompt(&conversation, context, interest),
            Input::Text(text) => chat.raw_prompt(text, context),
            Input::Tokens(tokens) => Prompt::raw(tokens.clone(), context),
            Input::Gap(gap) => chat.infill_prompt(gap, context),
        }?;
        if tokens.is_empty() {
            return Err(ApiError::invalid("the prompt is empty"));
        }
        check_ids("prompt", tokens.iter().copied(), model)?;
        if model.defaults.logs_prompts && choice.is_multiple_of(self.answers_each) {
            tracing::info!("prompt: {}", super::tokens::text(&tokens, model));
        }
        check_ids("stop_token_ids", self.stop_tokens.iter().copied(), model)?;
        check_ids("logit_bias", self.sampling.logit_bias.iter().map(|&(token, _)| token), model)?;

        let mut sampling = self.sampling.resolve(model);
        sampling.logit_bias.extend(banned.map(|token| (token, BAN)));
        sampling.seed = sampling.seed.wrapping_add((choice % self.answers_each) as u64);
        let own_stops = if self.ignore_eos { Vec::new() } else { [&chat.stop_tokens[..], &stop_tokens].concat() };
        let room = context - tokens.len();
        let max_tokens = self.cap(model).min(room);
        let reasoning_budget = after_reasoning.as_ref().and_then(|after| self.budget(&conversation, max_tokens, after));
        let after_reasoning = after_reasoning.filter(|_| reasoning_budget.is_some());
        let turn_ends = chat.turn_ends(&tokens);
        let job = Job {
            user_turn_end: user_turn_end(&conversation, model, &turn_ends, interest),
            turn_ends,
            reasoning_budget,
            replaces: None,
            prompt: tokens,
            max_tokens,
            cache_scope: self.cache_scope.clone(),
            stop_tokens: [&own_stops[..], &self.stop_tokens].concat(),
            sampling,
            logprobs: self.logprobs,
            scores_prompt: self.echo && self.logprobs.is_some(),
            reports_progress: self.reports_progress,
            grammar: self.applicable(grammar),
            images,
        };
        parser.stop_at(self.stop_strings.as_ref().unwrap_or(&model.defaults.stop_strings));
        parser.stop_at_dedent(self.min_indent);
        Ok(Prepared {
            echo: self.echo.then(|| echo(input, &job.prompt, model)),
            job,
            parser,
            promises,
            after_reasoning: after_reasoning
                .map(|after| AfterReasoning { grammar: self.applicable(after.grammar), ..after }),
            is_bound_by_context: self.cap(model) > room,
            repeat_limit: if self.ignore_eos { 0 } else { model.defaults.repeat_limit },
        })
    }

    fn cap(&self, model: &Model) -> usize {
        self.max_tokens.or(model.defaults.max_tokens).unwrap_or(usize::MAX)
    }

    /// Under a grammar, nothing but stop tokens follows a stop token, which would spoil `ignore_eos`.
    fn applicable(&self, grammar: Option<Grammar>) -> Option<Grammar> {
        grammar.filter(|grammar| !(grammar.is_free && self.ignore_eos))
    }

    /// The tokens for reasoning: those that were asked for, unless they would leave no room for an answer.
    fn budget(&self, conversation: &Conversation, max_tokens: usize, after: &AfterReasoning) -> Option<usize> {
        let asked = conversation
            .thinking
            .budget_tokens
            .filter(|&tokens| tokens.saturating_add(after.closing.len()) < max_tokens);
        let answer_room = (max_tokens / 4).min(MAX_ANSWER_ROOM);
        asked.or((answer_room > after.closing.len() && !self.ignore_eos).then(|| max_tokens - answer_room))
    }
}

/// Finding it takes a second rendering, and only snapshots need it.
fn user_turn_end(
    conversation: &Conversation,
    model: &Model,
    turn_ends: &[usize],
    interest: &Interest,
) -> Option<usize> {
    if !model.is_recurrent {
        return None;
    }
    let turns = model.chat.turns_to_last_user(conversation, interest)?;
    turn_ends.get(turns.checked_sub(1)?).copied()
}

fn echo(input: &Input, prompt: &[Token], model: &Model) -> Echo {
    let Input::Text(text) = input else { return Echo { text: super::tokens::text(prompt, model), first_token: 0 } };
    Echo { text: text.clone(), first_token: prompt.len() - model.chat.tokenizer.encode(text).len() }
}

fn stop_strings(field: &Field) -> Result<Option<Vec<String>>, ApiError> {
    let strings = match field.value {
        Value::Null => return Ok(None),
        Value::String(one) => vec![one.clone()],
        _ => field.items()?.map(|each| each.string()).collect::<Result<_, _>>()?,
    };
    if strings.len() > MAX_STOP_STRINGS || strings.iter().any(|string| string.len() > MAX_STOP_BYTES) {
        return Err(
            field.error(format_args!("takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes each"))
        );
    }
    Ok(Some(strings))
}

impl From<chat::Error> for ApiError {
    fn from(error: chat::Error) -> Self {
        match error {
            chat::Error::TooLong { tokens, limit } => Self::ContextLength { tokens, limit },
            chat::Error::Image { ref name, .. } => {
                Self::invalid_field(name, "is an image that cannot be used").quoting(&error)
            }
            chat::Error::NoInfill => Self::invalid_field("suffix", "needs a model for code").quoting(error),
            chat::Error::Schema { .. } => Self::invalid("a schema cannot be used").quoting(error),
            chat::Error::Refused(_) => Self::invalid("the chat template refused this conversation").quoting(error),
            other => Self::invalid(other.to_string()),
        }
    }
}

//! A generation request, whichever dialect it came in, and the engine's job for it.

use serde_json::Value;
use sha2::{Digest, Sha256};
use strata_core::chat::{self, Budget, Conversation, Interest, OutputParser, Promises, Prompt};
use strata_core::protocol::engine::{Job, Token};

use super::field::Field;
use super::hints::with_defaults;
use super::sampling::{BAN, SamplingRequest};
use super::token_ids::{check_ids, token_ids};
use crate::error::ApiError;
use crate::http::Caller;
use crate::setup::Model;

pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 256;

pub struct GenerationRequest {
    pub input: Input,
    pub stream: bool,
    pub stop_strings: Vec<String>,
    /// How many alternatives to report with each token's log-probability.
    pub logprobs: Option<usize>,
    /// The answer's text starts with the prompt.
    pub echo: bool,
    pub max_tokens: Option<usize>,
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
}

/// A job, and what is needed to read its answer.
pub struct Prepared {
    pub job: Job,
    pub parser: OutputParser,
    pub promises: Promises,
    pub budget: Option<Budget>,
    /// What the answer's text starts with.
    pub echo: Option<String>,
}

impl GenerationRequest {
    /// Reads the options that mean the same in every dialect.
    pub fn read(request: &Field, input: Input) -> Result<Self, ApiError> {
        let cap =
            request.any(&["max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens", "n_predict"]);
        Ok(Self {
            input,
            stream: request.get("stream").is_on()?,
            stop_strings: stop_strings(&request.any(&["stop", "stop_sequences"]))?,
            logprobs: None,
            echo: false,
            max_tokens: cap.limit()?.flatten(),
            cache_salt: request.get("cache_salt").string()?,
            cache_scope: String::new(),
            ignore_eos: request.get("ignore_eos").is_on()?,
            stop_tokens: token_ids(&request.get("stop_token_ids"))?,
            sampling: SamplingRequest::read(request)?,
        })
    }

    /// A cache hit shows in the usage and in the time, which would tell one caller what another has asked.
    pub fn scope_cache(&mut self, caller: &Caller) {
        let key = if let Caller::KeyHolder(key) = caller { key.as_str() } else { "" };
        self.cache_scope = format!("{:x}", Sha256::digest(format!("{} {key}{}", key.len(), self.cache_salt)));
        if let Input::Conversation(conversation) = &mut self.input {
            conversation.cache_scope = self.cache_scope.clone();
        }
    }

    pub fn prepare(&self, model: &Model, interest: &Interest) -> Result<Prepared, ApiError> {
        let chat = &model.chat;
        let context = model.max_context();
        let Prompt { tokens, images, grammar, promises, banned, mut parser, budget } = match &self.input {
            Input::Conversation(conversation) => chat.prompt(&with_defaults(conversation, model), context, interest),
            Input::Text(text) => chat.raw_prompt(text, context),
            Input::Tokens(tokens) => Prompt::raw(tokens.clone(), context),
        }?;
        if tokens.is_empty() {
            return Err(ApiError::invalid("the prompt is empty"));
        }
        check_ids("prompt", tokens.iter().copied(), model)?;
        check_ids("stop_token_ids", self.stop_tokens.iter().copied(), model)?;
        check_ids("logit_bias", self.sampling.logit_bias.iter().map(|&(token, _)| token), model)?;

        let mut sampling = self.sampling.resolve(model);
        sampling.logit_bias.extend(banned.map(|token| (token, BAN)));
        let own_stops: &[Token] = if self.ignore_eos { &[] } else { &model.chat.stop_tokens };
        let room = context - tokens.len();
        let turn_ends = chat.turn_ends(&tokens);
        let job = Job {
            user_turn_end: self.user_turn_end(model, &turn_ends, interest),
            turn_ends,
            reasoning_budget: budget.as_ref().map(|budget| budget.reasoning_tokens),
            replaces: None,
            prompt: tokens,
            max_tokens: self.max_tokens.map_or(room, |cap| cap.min(room)),
            cache_scope: self.cache_scope.clone(),
            stop_tokens: [own_stops, &self.stop_tokens].concat(),
            sampling,
            logprobs: self.logprobs,
            grammar,
            images,
        };
        parser.stop_at(&self.stop_strings);
        let echo = self.echo.then(|| match &self.input {
            Input::Text(text) => text.clone(),
            _ => super::tokens::text(&job.prompt, model),
        });
        Ok(Prepared { job, parser, promises, budget, echo })
    }

    /// Finding it takes a second rendering, and only snapshots need it.
    fn user_turn_end(&self, model: &Model, turn_ends: &[usize], interest: &Interest) -> Option<usize> {
        let Input::Conversation(conversation) = &self.input else { return None };
        if !model.is_recurrent {
            return None;
        }
        let turns = model.chat.turns_to_last_user(&with_defaults(conversation, model), interest)?;
        turn_ends.get(turns.checked_sub(1)?).copied()
    }
}

fn stop_strings(field: &Field) -> Result<Vec<String>, ApiError> {
    let strings = match field.value {
        Value::String(one) => vec![one.clone()],
        _ => field.items()?.map(|each| each.string()).collect::<Result<_, _>>()?,
    };
    if strings.len() > MAX_STOP_STRINGS || strings.iter().any(|string| string.len() > MAX_STOP_BYTES) {
        return Err(
            field.error(format_args!("takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes each"))
        );
    }
    Ok(strings)
}

impl From<chat::Error> for ApiError {
    fn from(error: chat::Error) -> Self {
        match error {
            chat::Error::TooLong { tokens, limit } => Self::ContextLength { tokens, limit },
            chat::Error::Image { ref name, .. } => {
                Self::Invalid { param: Some(name.clone()), message: error.to_string() }
            }
            other => Self::invalid(other.to_string()),
        }
    }
}

//! A generation request, whichever dialect it came in, and the engine's job for it.

use serde_json::Value;
use sha2::{Digest, Sha256};
use strata_core::chat::{self, Budget, Conversation, Decoder, Effort, Interest, Promises, Prompt, Thinking};
use strata_core::protocol::engine::{Job, Sampling, Token};

use super::field::Field;
use super::tools;
use crate::error::ApiError;
use crate::http::Caller;
use crate::setup::Model;

pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
/// A bias that no logit outweighs. Infinity has no spelling in JSON.
const BAN: f32 = -1e9;

pub struct Ask {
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
    sampling: Overrides,
}

pub enum Input {
    Conversation(Box<Conversation>),
    Text(String),
    Tokens(Vec<Token>),
}

/// What the request says about sampling. The rest is up to the config and the model.
struct Overrides {
    temperature: Option<f32>,
    top_k: Option<Option<usize>>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    penalty_last_n: Option<i64>,
    logit_bias: Vec<(Token, f32)>,
    seed: Option<u64>,
}

/// A job, and what is needed to read its answer.
pub struct Prepared {
    pub job: Job,
    pub decoder: Decoder,
    pub promises: Promises,
    pub budget: Option<Budget>,
    /// What the answer's text starts with.
    pub echo: Option<String>,
}

impl Ask {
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
            sampling: Overrides::read(request)?,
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
        let (chat, context) = (&model.chat, model.max_context);
        let Prompt { tokens, images, grammar, promises, banned, mut decoder, budget } = match &self.input {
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

        let mut sampling = model.chat.sampling.clone();
        model.defaults.apply(&mut sampling);
        self.sampling.apply(&mut sampling);
        sampling.logit_bias.extend(banned.map(|token| (token, BAN)));
        let own_stops = model.chat.stop_tokens.iter().filter(|_| !self.ignore_eos);
        let room = model.max_context - tokens.len();
        let job = Job {
            turn_ends: model.chat.turn_ends(&tokens),
            prompt: tokens,
            max_tokens: self.max_tokens.map_or(room, |cap| cap.min(room)),
            cache_scope: self.cache_scope.clone(),
            stop_tokens: own_stops.chain(&self.stop_tokens).copied().collect(),
            sampling,
            logprobs: self.logprobs,
            grammar,
            images,
        };
        decoder.stop_at(&self.stop_strings);
        let echo = self.echo.then(|| match &self.input {
            Input::Text(text) => text.clone(),
            _ => super::tokens::text(&job.prompt, model),
        });
        Ok(Prepared { job, decoder, promises, budget, echo })
    }
}

impl Overrides {
    fn read(request: &Field) -> Result<Self, ApiError> {
        let seed = request.get("seed");
        Ok(Self {
            temperature: request.get("temperature").number(0.0..=100.0)?,
            top_k: request.get("top_k").limit()?,
            top_p: request.get("top_p").number(0.0..=1.0)?,
            min_p: request.get("min_p").number(0.0..=1.0)?,
            repetition_penalty: request.any(&["repetition_penalty", "repeat_penalty"]).number(0.01..=100.0)?,
            presence_penalty: request.get("presence_penalty").number(-2.0..=2.0)?,
            frequency_penalty: request.get("frequency_penalty").number(-2.0..=2.0)?,
            penalty_last_n: request.any(&["penalty_last_n", "repeat_last_n"]).integer()?,
            logit_bias: logit_bias(&request.get("logit_bias"))?,
            // To llama.cpp's clients, -1 means a random seed.
            seed: seed.value.as_u64().or(seed.integer()?.filter(|&seed| seed != -1).map(i64::cast_unsigned)),
        })
    }

    fn apply(&self, sampling: &mut Sampling) {
        *sampling = Sampling {
            temperature: self.temperature.unwrap_or(sampling.temperature),
            top_k: self.top_k.unwrap_or(sampling.top_k),
            top_p: self.top_p.unwrap_or(sampling.top_p),
            min_p: self.min_p.unwrap_or(sampling.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(sampling.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(sampling.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(sampling.frequency_penalty),
            penalty_last_n: self.penalty_last_n.map_or(sampling.penalty_last_n, |count| count.try_into().ok()),
            logit_bias: self.logit_bias.clone(),
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..)),
        };
    }
}

/// Starts a conversation with the template's options, and the format and reasoning hints of every dialect.
/// No hint is refused.
pub fn conversation(request: &Field) -> Result<Conversation, ApiError> {
    let template_kwargs = request.get("chat_template_kwargs").object()?.cloned().unwrap_or_default();
    if let Some(key) = ["messages", "tools"].into_iter().find(|&key| template_kwargs.contains_key(key)) {
        return Err(request
            .get("chat_template_kwargs")
            .get(key)
            .error("would replace the request's own; leave it out"));
    }
    let hints = request.value;
    let efforts = [&hints["reasoning_effort"], &hints["reasoning"]["effort"], &hints["output_config"]["effort"]];
    let budgets =
        [&hints["reasoning_budget_tokens"], &hints["thinking"]["budget_tokens"], &hints["reasoning"]["max_tokens"]];
    let switch = hints["thinking"]["type"].as_str().map(|kind| kind != "disabled");
    let thinking = Thinking {
        enabled: switch.or(hints["enable_thinking"].as_bool()).or(hints["reasoning"]["enabled"].as_bool()),
        effort: efforts.into_iter().find_map(|effort| Effort::parse(effort.as_str()?)),
        budget_tokens: budgets.into_iter().find_map(|budget| budget.as_u64()?.try_into().ok()),
    };
    let format = tools::format(request)?;
    let single_call = request.get("parallel_tool_calls").flag()? == Some(false);
    Ok(Conversation { thinking, template_kwargs, format, single_call, ..Conversation::default() })
}

/// The conversation with the config's reasoning defaults.
pub fn with_defaults(conversation: &Conversation, model: &Model) -> Conversation {
    let mut conversation = conversation.clone();
    let Thinking { enabled, effort, budget_tokens } = &mut conversation.thinking;
    if effort.is_none() && budget_tokens.is_none() {
        let default = model.defaults.reasoning_effort.as_deref().and_then(Effort::parse);
        *effort = default.filter(|&default| default != Effort::None || *enabled != Some(true));
    }
    *budget_tokens = budget_tokens.or(model.defaults.reasoning_budget_tokens);
    conversation
}

pub fn token_id(field: &Field) -> Result<Token, ApiError> {
    field.value.as_u64().and_then(|id| id.try_into().ok()).ok_or_else(|| field.must_be("a token id"))
}

pub fn token_ids(field: &Field) -> Result<Vec<Token>, ApiError> {
    field.items()?.map(|id| token_id(&id)).collect()
}

pub fn check_ids(param: &str, ids: impl IntoIterator<Item = Token>, model: &Model) -> Result<(), ApiError> {
    let Some(id) = ids.into_iter().find(|&id| id as usize >= model.vocab_size) else { return Ok(()) };
    let message = format!("`{param}` has the token id {id}, but this model's ids end at {}", model.vocab_size - 1);
    Err(ApiError::Invalid { message, param: Some(param.into()) })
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

/// OpenAI's map from id to bias, or llama.cpp's list of pairs, in which `false` bans a token.
fn logit_bias(field: &Field) -> Result<Vec<(Token, f32)>, ApiError> {
    let bias = |bias: &Field| match bias.value {
        Value::Bool(false) => Ok::<_, ApiError>(BAN),
        _ => Ok(bias.number(BAN..=-BAN)?.unwrap_or(0.0)),
    };
    let entry = |id: &String| {
        let token = id.parse().map_err(|_| field.get(id).error("is not under a token id; /tokenize gives them"))?;
        Ok((token, bias(&field.get(id))?))
    };
    let pair = |pair: Field| match &Vec::from_iter(pair.items()?)[..] {
        [id, value] => Ok((token_id(id)?, bias(value)?)),
        _ => Err(pair.must_be("a token id and its bias")),
    };
    match field.value {
        Value::Array(_) => field.items()?.map(pair).collect(),
        _ => field.object()?.into_iter().flat_map(|biases| biases.keys()).map(entry).collect(),
    }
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

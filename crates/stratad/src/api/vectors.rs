//! A request for a model that embeds or reranks, whichever dialect it came in, and its way through the engine.

use std::sync::Arc;
use std::time::Duration;

use strata_core::chat::{self, Interest};
use strata_core::protocol::admin::{Purpose, Usage};
use strata_core::protocol::engine::{Text, Token};

use super::field::{Field, read_body};
use super::token_ids::token_ids;
use super::{Api, model_name};
use crate::error::ApiError;
use crate::http::{Lease, Received};
use crate::lifecycle::Work;
use crate::requests::Record;
use crate::service::Step;
use crate::setup::Model;

const MAX_TEXTS: usize = 16_000;
/// In all of an answer's vectors together, and what each takes there and in its JSON.
const MAX_VALUES: usize = 1 << 23;
const VALUE_BYTES: usize = 16;

#[derive(Default)]
pub struct VectorRequest {
    /// The field that the inputs are in.
    param: String,
    inputs: Vec<Input>,
    /// Each input is scored as an answer to this, and not embedded.
    pub query: Option<String>,
    pub truncates: bool,
    /// Only so many of an embedding's first values are kept.
    pub dimensions: Option<usize>,
    pub keep_alive: Option<Duration>,
}

pub enum Input {
    Text(String),
    Tokens(Vec<Token>),
}

pub struct Vectors {
    pub model: Arc<Model>,
    pub vectors: Vec<Vec<f32>>,
    pub usage: Usage,
}

impl VectorRequest {
    pub fn new(field: &Field, inputs: Vec<Input>) -> Result<Self, ApiError> {
        if inputs.len() > MAX_TEXTS {
            return Err(field.error(format_args!("takes at most {MAX_TEXTS} texts; send them in parts")));
        }
        Ok(Self { param: field.path().into(), inputs, ..Self::default() })
    }

    /// `field` has a text, a list of token ids, or a list of either.
    pub fn to_embed(request: &Field, field: &Field) -> Result<Self, ApiError> {
        let input = |field: Field| match field.value.as_str() {
            Some(text) => Ok(Input::Text(text.into())),
            None if field.value.as_array().is_some_and(|ids| !ids.is_empty()) => Ok(Input::Tokens(token_ids(&field)?)),
            None => Err(field.must_be("a string, or a list of token ids that is not empty")),
        };
        let inputs = match field.value.as_array() {
            Some(items) if !items.first().is_some_and(|first| first.is_number()) => {
                field.items()?.map(input).collect::<Result<_, _>>()?
            }
            _ => vec![input(field.clone())?],
        };
        let dimensions = request.get("dimensions");
        if dimensions.integer()? == Some(0) {
            return Err(dimensions.must_be("at least 1"));
        }
        Ok(Self { dimensions: dimensions.count(MAX_VALUES)?, ..Self::new(field, inputs)? })
    }

    pub fn is_empty(&self) -> bool {
        self.inputs.is_empty()
    }

    fn purpose(&self) -> Purpose {
        if self.query.is_some() { Purpose::Reranking } else { Purpose::Embedding }
    }

    fn prepare(&self, model: &Model, lease: &Lease, interest: &Interest) -> Result<Vec<Text>, ApiError> {
        model.outline.require(self.purpose())?;
        let hidden = model.outline.hidden;
        if self.dimensions > Some(hidden) {
            return Err(ApiError::invalid_field("dimensions", format!("must be at most {hidden} for this model")));
        }
        let width = if self.query.is_some() { 1 } else { self.dimensions.unwrap_or(hidden) };
        if self.inputs.len() * width > MAX_VALUES {
            let problem = format!("takes at most {} texts for this model; send them in parts", MAX_VALUES / width);
            return Err(ApiError::invalid_field(&self.param, problem));
        }
        lease.grow(self.inputs.len() * width * VALUE_BYTES)?;

        let context = model.max_context();
        let query = self.query.as_ref().map(|query| model.chat.text(query, context, false));
        let query = query.transpose().map_err(|error| too_long("query", error))?;
        let mut texts = Vec::new();
        for (index, input) in self.inputs.iter().enumerate() {
            if interest.has_ended() {
                break;
            }
            let place = || if self.inputs.len() > 1 { format!("{}[{index}]", self.param) } else { self.param.clone() };
            let text = match (input, &query) {
                (Input::Text(text), Some(query)) => model.chat.pair(query, text, context, self.truncates),
                (Input::Text(text), None) => model.chat.text(text, context, self.truncates),
                (Input::Tokens(tokens), _) => {
                    check_ids(&place(), tokens, model)?;
                    let too_long = chat::Error::TooLong { tokens: tokens.len(), limit: context };
                    let fits = tokens.len() <= context;
                    fits.then(|| Text { tokens: tokens.clone(), document_start: None }).ok_or(too_long)
                }
            };
            let text = text.map_err(|error| too_long(&place(), error))?;
            if text.tokens.is_empty() {
                return Err(ApiError::invalid_field(&place(), "is empty"));
            }
            lease.grow(size_of_val(&text.tokens[..]))?;
            texts.push(text);
        }
        Ok(texts)
    }
}

impl Api {
    /// `read` also gives what the dialect needs for its answer.
    pub(super) async fn vectors<T: Send + 'static>(
        &self,
        body: Received,
        record: &Record,
        read: fn(&Field) -> Result<(VectorRequest, T), ApiError>,
    ) -> Result<(Vectors, T), ApiError> {
        let lease = body.lease.clone();
        let read = lease.run(move |_| read_body(&body, |request| Ok((model_name(request), read(request)?))));
        let (name, (request, dialect)) = read.await?;
        let service = self.service(name.as_deref(), record).await?;
        let place = service.take_place(request.purpose()).await?;
        let VectorRequest { dimensions, keep_alive, .. } = request;
        let same_lease = lease.clone();
        let prepare = move |model: &Arc<Model>, interest: &Interest| {
            Ok((Work::Embed(request.prepare(model, &same_lease, interest)?), model.clone()))
        };
        let (mut job, model) = service.submit(place, record, &lease, prepare).await?;
        if let Some(idle_time) = keep_alive {
            service.lifecycle.keep_alive(idle_time);
        }
        let mut vectors = Vec::new();
        loop {
            match job.next().await? {
                Step::Vector(mut vector) => {
                    vector.truncate(dimensions.unwrap_or(usize::MAX));
                    vector.shrink_to_fit();
                    vectors.push(vector);
                }
                Step::Finished(_) => return Ok((Vectors { model, vectors, usage: job.usage() }, dialect)),
                _ => {}
            }
        }
    }
}

pub fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
    for value in vector {
        *value = (f64::from(*value) / length) as f32;
    }
}

fn too_long(param: &str, error: chat::Error) -> ApiError {
    let chat::Error::TooLong { tokens, limit } = error else { return error.into() };
    let advice = "split it, or send `truncate: true`";
    ApiError::invalid_field(
        param,
        format!("makes {tokens} tokens, but this model's maximum context length is {limit}; {advice}"),
    )
}

fn check_ids(param: &str, tokens: &[Token], model: &Model) -> Result<(), ApiError> {
    let Some(id) = tokens.iter().find(|&&id| id as usize >= model.vocab_size) else { return Ok(()) };
    let advice = "send text instead, which LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False";
    Err(ApiError::invalid_field(
        param,
        format!("has the token id {id}, but this model's ids end at {}; {advice}", model.vocab_size - 1),
    ))
}

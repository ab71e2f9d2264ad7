//! The APIs of OpenAI, Anthropic, Ollama and llama-server.
//!
//! A dialect only translates. It reads its request into a [`generation::GenerationRequest`], and writes the one
//! [`reply::Reply`] in its own shapes: as events while that grows, or whole at its end.

mod answer;
mod chat;
mod client_tools;
mod completions;
mod content;
mod embeddings;
mod field;
mod foreign;
mod generation;
mod hints;
mod image;
mod llama_server;
mod messages;
mod models;
mod ollama;
mod openai;
mod repetition;
mod reply;
mod rerank;
mod responses;
mod run;
mod sampling;
mod token_ids;
mod tokens;
mod tools;
mod vectors;

use axum::Router;
use axum::extract::Request;
use axum::http::header;
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::{get, post};

use self::answer::answer;
use self::field::{Field, read_body};
pub use self::generation::{MAX_STOP_BYTES, MAX_STOP_STRINGS};
use self::responses::Store;
use crate::error::ApiError;
use crate::http::Received;
use crate::lifecycle::Models;
use crate::requests::Record;
use crate::service::Service;

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const COUNT_TOKENS: &str = "/v1/messages/count_tokens";
const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";
const MODELS: &str = "/v1/models";
const COMPLETION: &str = "/completion";
const EMBEDDING: &str = "/embedding";
const INFILL: &str = "/infill";
const APPLY_TEMPLATE: &str = "/apply-template";
const TOKENIZE: &str = "/tokenize";
const DETOKENIZE: &str = "/detokenize";
const PREFIX: &str = "/v1";

#[derive(Clone)]
pub struct Api {
    models: Models,
    responses: Store,
}

impl Api {
    async fn service(&self, name: Option<&str>, record: &Record) -> Result<Service, ApiError> {
        let lifecycle = self.models.pick(name).await?;
        let settings = &lifecycle.setup().settings;
        if settings.has_several {
            record.name_model(settings.served_name());
        }
        Ok(Service { lifecycle })
    }

    /// For a handler that needs the model before it reads the rest of the body.
    async fn service_for(&self, body: &Received, record: &Record) -> Result<Service, ApiError> {
        let mut name = None;
        if self.models.settings().has_several {
            let same = body.clone();
            name = body.lease.run(move |_| read_body(&same, |request| Ok(model_name(request)))).await?;
        }
        self.service(name.as_deref(), record).await
    }
}

fn model_name(request: &Field) -> Option<String> {
    request.get("model").value.as_str().map(String::from)
}

pub fn routes(models: Models) -> Router {
    let mut router = Router::new()
        .route(COMPLETION, post(answer::<llama_server::Completion>))
        .route(INFILL, post(answer::<llama_server::Infill>))
        .route(EMBEDDING, post(embeddings::answer))
        .route(APPLY_TEMPLATE, post(llama_server::apply_template))
        .route(TOKENIZE, post(tokens::tokenize))
        .route(DETOKENIZE, post(tokens::detokenize))
        .route("/props", get(models::props))
        .route("/slots", get(models::slots))
        .merge(ollama::routes());
    let prefixed = [
        (CHAT, post(answer::<chat::Chat>)),
        (COMPLETIONS, post(answer::<completions::Completions>)),
        (RESPONSES, post(answer::<responses::Responses>)),
        ("/v1/responses/input_tokens", post(responses::routes::input_tokens)),
        ("/v1/responses/{id}", get(responses::routes::retrieve).delete(responses::routes::delete)),
        (MESSAGES, post(answer::<messages::Messages>)),
        (COUNT_TOKENS, post(messages::count_tokens)),
        (EMBEDDINGS, post(embeddings::answer)),
        (RERANK, post(rerank::answer)),
        (MODELS, get(models::list)),
        ("/v1/models/{*name}", get(models::one)),
    ];
    for (path, route) in prefixed {
        router = router.route(path, route.clone()).route(unprefixed(path), route);
    }
    router.with_state(Api { models, responses: Store::default() })
}

fn unprefixed(path: &str) -> &str {
    path.strip_prefix(PREFIX).unwrap_or(path)
}

/// Whether a route is one of the APIs that use a model, or tells their clients about it.
pub fn is_for_clients(path: &str) -> bool {
    let own =
        [CHAT, COMPLETIONS, COMPLETION, INFILL, EMBEDDINGS, EMBEDDING, RERANK, APPLY_TEMPLATE, TOKENIZE, DETOKENIZE];
    let is_under = |route| is_under(path, route);
    own.map(unprefixed).contains(&unprefixed(path))
        || [RESPONSES, MESSAGES, MODELS].into_iter().any(is_under)
        || ollama::is_route(path)
}

fn is_under(path: &str, route: &str) -> bool {
    unprefixed(path).strip_prefix(unprefixed(route)).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Middleware that gives Anthropic's and Ollama's clients every error in their own words, wherever it arose.
pub async fn word_errors(request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let words = if ollama::is_route(path) {
        ollama::error_body
    } else if is_under(path, MESSAGES) || request.headers().contains_key("anthropic-version") {
        messages::error_body
    } else {
        return next.run(request).await;
    };
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions().get() {
        *response.body_mut() = words(error).to_string().into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}

//! The OpenAI and Anthropic APIs.
//!
//! A dialect only translates. It reads its request into a [`generation::GenerationRequest`], and writes the one
//! [`reply::Reply`] in its own shapes: as events while that grows, or whole at its end.

mod answer;
mod chat;
mod client_tools;
mod completions;
mod content;
mod field;
mod foreign;
mod generation;
mod hints;
mod image;
mod infill;
mod messages;
mod models;
mod openai;
mod repetition;
mod reply;
mod responses;
mod run;
mod sampling;
mod token_ids;
mod tokens;
mod tools;

use axum::Router;
use axum::routing::{get, post};

use self::answer::answer;
pub use self::messages::word_errors;
pub use self::responses::Store;
use crate::service::Service;

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const COUNT_TOKENS: &str = "/v1/messages/count_tokens";
const INFILL: &str = "/infill";
const TOKENIZE: &str = "/tokenize";
const DETOKENIZE: &str = "/detokenize";
const MODELS: &str = "/v1/models";

pub fn routes() -> Router<Service> {
    Router::new()
        .route(CHAT, post(answer::<chat::Chat>))
        .route(COMPLETIONS, post(answer::<completions::Completions>))
        .route(RESPONSES, post(answer::<responses::Responses>))
        .route("/v1/responses/input_tokens", post(responses::routes::input_tokens))
        .route("/v1/responses/{id}", get(responses::routes::retrieve).delete(responses::routes::delete))
        .route(INFILL, post(answer::<infill::Infill>))
        .route(MESSAGES, post(answer::<messages::Messages>))
        .route(COUNT_TOKENS, post(messages::count_tokens))
        .route(TOKENIZE, post(tokens::tokenize))
        .route(DETOKENIZE, post(tokens::detokenize))
        .route(MODELS, get(models::list))
        .route("/v1/models/{*name}", get(models::one))
        .route("/models", get(models::list))
        .route("/props", get(models::props))
        .route("/slots", get(models::slots))
}

/// Whether a route is one of the generation APIs, or tells their clients about the model.
pub fn is_for_clients(path: &str) -> bool {
    let routes =
        [CHAT, COMPLETIONS, RESPONSES, MESSAGES, COUNT_TOKENS, INFILL, TOKENIZE, DETOKENIZE, MODELS, "/models"];
    let is_below = |route| path.strip_prefix(route).is_some_and(|name| name.starts_with('/'));
    routes.contains(&path) || is_below(MODELS) || is_below(RESPONSES)
}

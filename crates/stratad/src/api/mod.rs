//! The OpenAI and Anthropic APIs.
//!
//! A dialect only translates. It reads its request into an [`ask::Ask`], and writes the one [`reply::Reply`] in its
//! own shapes: as events while that grows, or whole at its end.

mod answer;
mod ask;
mod chat;
mod completions;
mod content;
mod field;
mod image;
mod messages;
mod models;
mod openai;
mod reply;
mod responses;
mod run;
mod tokens;
mod tools;

use axum::Router;
use axum::routing::{get, post};

use self::answer::answer;
use crate::error::ApiError;
use crate::service::Service;

pub fn routes() -> Router<Service> {
    Router::new()
        .route("/v1/chat/completions", post(answer::<chat::Chat>))
        .route("/v1/completions", post(answer::<completions::Completions>))
        .route("/v1/responses", post(answer::<responses::Responses>))
        .route("/v1/messages", post(answer::<messages::Messages>))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::one))
        .route("/models", get(models::list))
        .route("/props", get(models::props))
        .route("/slots", get(models::slots))
}

/// Runs work that grows with the request, away from the threads that serve other clients.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::Internal(error.to_string()))?
}

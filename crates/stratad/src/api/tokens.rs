//! `/tokenize` and `/detokenize`, in llama.cpp's shapes.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use strata_core::protocol::admin::Purpose;
use strata_core::protocol::engine::Token;

use super::Api;
use super::field::{Field, read_body};
use super::token_ids::{check_ids, token_ids};
use crate::error::ApiError;
use crate::http::{Lease, Received};
use crate::requests::Record;
use crate::service::Service;
use crate::setup::Model;

/// Tokenizing this much takes about a second.
const MAX_TEXT_BYTES: usize = 4 << 20;
const MAX_DECODED_BYTES: usize = 16 << 20;
/// The most that an answer takes for each byte of the text, bare and with pieces.
const ID_BYTES: usize = 8;
const PIECE_BYTES: usize = 32;

type Work = fn(&Field, &Model, &Lease) -> Result<String, ApiError>;

pub async fn tokenize(
    State(api): State<Api>,
    Extension(record): Extension<Record>,
    body: Received,
) -> Result<Response, ApiError> {
    answer(api.service_for(&body, &record).await?, body, encode).await
}

pub async fn detokenize(
    State(api): State<Api>,
    Extension(record): Extension<Record>,
    body: Received,
) -> Result<Response, ApiError> {
    answer(api.service_for(&body, &record).await?, body, decode).await
}

async fn answer(service: Service, body: Received, work: Work) -> Result<Response, ApiError> {
    let model = service.model().await?;
    let lease = body.lease.clone();
    let json = lease.run(move |_| read_body(&body, |request| work(request, &model, &body.lease))).await?;
    Ok(lease.respond(json))
}

/// The tokens' text, with special tokens spelled out.
pub fn text(tokens: &[Token], model: &Model) -> String {
    let bytes: Vec<_> = tokens.iter().flat_map(|&token| model.chat.tokenizer.bytes(token)).copied().collect();
    String::from_utf8_lossy(&bytes).into()
}

fn encode(request: &Field, model: &Model, lease: &Lease) -> Result<String, ApiError> {
    let tokenizer = &model.chat.tokenizer;
    let content = request.any(&["content", "prompt"]);
    let text = content.text()?.ok_or_else(|| content.must_be("a string"))?;
    if text.len() > MAX_TEXT_BYTES {
        return Err(content.error(format_args!("is over the limit of {MAX_TEXT_BYTES} bytes; send it in parts")));
    }
    let with_pieces = request.get("with_pieces").is_on()?;
    lease.grow(text.len() * if with_pieces { PIECE_BYTES } else { ID_BYTES })?;
    let is_literal = request.get("parse_special").flag()? == Some(false);
    let mut tokens = if is_literal { tokenizer.encode_literally(text) } else { tokenizer.encode(text) };
    if request.get("add_special").is_on()? {
        tokenizer.add_bos(&mut tokens);
        tokens.extend(model.chat.closing_token().filter(|_| model.outline.purpose != Purpose::Generation));
    }
    // As one `Value`, the list would take a hundred times the text's size.
    let mut json = String::from(r#"{"tokens":["#);
    for (index, token) in tokens.into_iter().enumerate() {
        let bytes = tokenizer.bytes(token);
        let piece = || str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from);
        let entry = if with_pieces { json!({ "id": token, "piece": piece() }) } else { token.into() };
        json += if index == 0 { "" } else { "," };
        json += &entry.to_string();
    }
    Ok(json + "]}")
}

fn decode(request: &Field, model: &Model, lease: &Lease) -> Result<String, ApiError> {
    let field = request.get("tokens");
    let tokens = if field.is_given() { token_ids(&field)? } else { return Err(field.must_be("a list of token ids")) };
    check_ids("tokens", tokens.iter().copied(), model)?;
    let bytes = tokens.iter().map(|&token| model.chat.tokenizer.bytes(token).len()).sum();
    if bytes > MAX_DECODED_BYTES {
        return Err(field.error(format_args!("would give over {MAX_DECODED_BYTES} bytes of text; send them in parts")));
    }
    lease.grow(bytes)?;
    Ok(json!({ "content": text(&tokens, model) }).to_string())
}

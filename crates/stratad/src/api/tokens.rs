//! `/tokenize` and `/detokenize`, in llama.cpp's shapes.

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use serde_json::{Value, json};
use strata_core::protocol::engine::Token;

use super::ask::{check_ids, token_ids};
use super::blocking;
use super::field::{Field, read_body};
use crate::error::ApiError;
use crate::service::Service;
use crate::setup::Model;

/// A JSON value for each token takes a hundred times the text's size.
const MAX_TEXT_BYTES: usize = 4 << 20;

pub async fn tokenize(State(service): State<Service>, body: Bytes) -> Result<Json<Value>, ApiError> {
    let model = service.model().await?;
    blocking(move || read_body(&body, |request| encode(request, &model))).await.map(Json)
}

pub async fn detokenize(State(service): State<Service>, body: Bytes) -> Result<Json<Value>, ApiError> {
    let model = service.model().await?;
    blocking(move || read_body(&body, |request| decode(request, &model))).await.map(Json)
}

/// The tokens' text, with special tokens spelled out.
pub fn text(tokens: &[Token], model: &Model) -> String {
    let bytes: Vec<_> = tokens.iter().flat_map(|&token| model.chat.tokenizer.bytes(token)).copied().collect();
    String::from_utf8_lossy(&bytes).into()
}

fn encode(request: &Field, model: &Model) -> Result<Value, ApiError> {
    let (tokenizer, content) = (&model.chat.tokenizer, request.any(&["content", "prompt"]));
    let text = content.text()?.ok_or_else(|| content.must_be("a string"))?;
    if text.len() > MAX_TEXT_BYTES {
        return Err(content.error(format_args!("is over the limit of {MAX_TEXT_BYTES} bytes; send it in parts")));
    }
    let is_literal = request.get("parse_special").flag()? == Some(false);
    let mut tokens = if is_literal { tokenizer.encode_literally(text) } else { tokenizer.encode(text) };
    if request.get("add_special").is_on()? {
        tokenizer.add_bos(&mut tokens);
    }
    if !request.get("with_pieces").is_on()? {
        return Ok(json!({ "tokens": tokens }));
    }
    let with_piece = |token| {
        let bytes = tokenizer.bytes(token);
        json!({ "id": token, "piece": str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from) })
    };
    Ok(json!({ "tokens": Vec::from_iter(tokens.into_iter().map(with_piece)) }))
}

fn decode(request: &Field, model: &Model) -> Result<Value, ApiError> {
    let field = request.get("tokens");
    let tokens = if field.is_given() { token_ids(&field)? } else { return Err(field.must_be("a list of token ids")) };
    check_ids("tokens", tokens.iter().copied(), model)?;
    Ok(json!({ "content": text(&tokens, model) }))
}

//! Token ids in a request.

use strata_core::protocol::engine::Token;

use super::field::Field;
use crate::error::ApiError;
use crate::setup::Model;

pub fn token_id(field: &Field) -> Result<Token, ApiError> {
    field.value.as_u64().and_then(|id| id.try_into().ok()).ok_or_else(|| field.must_be("a token id"))
}

pub fn token_ids(field: &Field) -> Result<Vec<Token>, ApiError> {
    field.items()?.map(|id| token_id(&id)).collect()
}

pub fn check_ids(param: &str, ids: impl IntoIterator<Item = Token>, model: &Model) -> Result<(), ApiError> {
    let Some(id) = ids.into_iter().find(|&id| id as usize >= model.vocab_size) else { return Ok(()) };
    let limit = format!("but this model's ids end at {}", model.vocab_size - 1);
    let error = ApiError::invalid_field(param, format_args!("has a higher token id, {limit}"));
    Err(error.quoting(format_args!("`{param}` has the token id {id}, {limit}")))
}

//! What a request says about sampling. The rest is up to the config and the model.

use serde_json::Value;
use strata_core::protocol::engine::{Sampling, Token};

use super::field::Field;
use super::token_ids::token_id;
use crate::error::ApiError;
use crate::sampling::{NUMBERS, Overrides};
use crate::setup::Model;

/// A bias that no logit outweighs. Infinity has no spelling in JSON.
pub const BAN: f32 = -1e9;

pub struct SamplingRequest {
    overrides: Overrides,
    pub logit_bias: Vec<(Token, f32)>,
    seed: Option<u64>,
}

impl SamplingRequest {
    pub fn read(request: &Field) -> Result<Self, ApiError> {
        let mut overrides = Overrides::default();
        for (value, number) in overrides.numbers.iter_mut().zip(&NUMBERS) {
            *value = request.any(number.names).number(number.range.clone())?;
        }
        overrides.top_k = request.get("top_k").limit()?;
        let last_n = request.any(&["penalty_last_n", "repeat_last_n"]).integer()?;
        overrides.penalty_last_n = last_n.map(|count| count.try_into().ok());
        let logit_bias = logit_bias(&request.get("logit_bias"))?;
        // To llama.cpp's clients, -1 means a random seed.
        let seed = request.get("seed");
        let signed_seed = seed.integer()?.filter(|&seed| seed != -1).map(i64::cast_unsigned);
        Ok(Self { overrides, logit_bias, seed: seed.value.as_u64().or(signed_seed) })
    }

    pub fn resolve(&self, model: &Model) -> Sampling {
        let mut sampling = model.chat.sampling.clone();
        model.defaults.sampling.apply(&mut sampling);
        self.overrides.apply(&mut sampling);
        sampling.logit_bias = self.logit_bias.clone();
        sampling.seed = self.seed.unwrap_or_else(|| fastrand::u64(..));
        sampling
    }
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

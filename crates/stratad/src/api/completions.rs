//! OpenAI's Completions: a raw prompt, with no template and no parsing.

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::field::Field;
use super::generation::{GenerationRequest, Input, MAX_TOP_LOGPROBS};
use super::openai::{Choice, Envelope, raw};
use super::reply::{Dialect, Frames, Kind, Moment, Reply};
use super::run::Score;
use super::token_ids::token_ids;
use super::{COMPLETIONS, foreign, tools};
use crate::error::ApiError;

pub struct Completions {
    envelope: Envelope,
    has_logprobs: bool,
    /// The characters in the tokens whose scores have been sent.
    offset: usize,
}

#[derive(Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<f64>,
    top_logprobs: Vec<Box<RawValue>>,
    text_offset: Vec<usize>,
}

impl Dialect for Completions {
    fn read(request: &Field) -> Result<(GenerationRequest, Self), ApiError> {
        foreign::refuse(request, COMPLETIONS)?;
        for format in tools::format_fields(request) {
            format.refuse(json!({ "type": "text" }), "use /v1/chat/completions")?;
        }
        let mut generation = GenerationRequest::read(request, prompt(&request.get("prompt"))?)?;
        let logprobs = request.get("logprobs");
        generation.logprobs =
            logprobs.value.as_bool().map_or_else(|| logprobs.count(MAX_TOP_LOGPROBS), |on| Ok(on.then_some(0)))?;
        generation.echo = request.get("echo").is_on()?;
        if generation.echo && generation.logprobs.is_some() {
            return Err(request.get("echo").error("cannot go with `logprobs`, which cover generated tokens only"));
        }
        let envelope = Envelope::read(request, "cmpl", "text_completion")?;
        let has_logprobs = generation.logprobs.is_some();
        Ok((generation, Self { envelope, has_logprobs, offset: 0 }))
    }

    fn whole(&self, reply: &Reply) -> String {
        self.envelope.whole(reply, self.choice(&reply.text(&Kind::Text), &reply.scores, reply).0)
    }

    fn stream(&mut self, moment: Moment, reply: &Reply, out: &mut Frames) {
        let text = match moment {
            Moment::Delta(_, _, text) => text,
            Moment::End => "",
            Moment::KeepAlive => return out.comment(),
            Moment::Failed(error) => return out.data(json!({ "error": error.body()["error"] })),
            Moment::Open | Moment::PartStart(..) | Moment::PartEnd(..) => return,
        };
        let scores = self.envelope.new_scores(reply);
        let (choice, offset) = self.choice(text, scores, reply);
        self.offset = offset;
        self.envelope.chunk(reply, choice, out);
    }
}

impl Completions {
    /// A choice, and the offset after it.
    fn choice(&self, text: &str, scores: &[Score], reply: &Reply) -> (Choice, usize) {
        let name = |token| self.envelope.token_name(token, reply);
        let top = |score: &Score| {
            raw(&Map::from_iter(score.logprobs.top.iter().map(|&(token, value)| (name(token), value.into()))))
        };
        let mut offset = self.offset;
        let mut offsets = Vec::new();
        for score in scores {
            offsets.push(offset);
            let starts_character = |byte: &&u8| !(0x80..0xC0).contains(*byte);
            offset += reply.model.chat.tokenizer.bytes(score.token).iter().filter(starts_character).count();
        }
        let logprobs = self.has_logprobs.then(|| {
            raw(&Logprobs {
                tokens: scores.iter().map(|score| name(score.token)).collect(),
                token_logprobs: scores.iter().map(|score| score.logprobs.chosen.into()).collect(),
                top_logprobs: scores.iter().map(top).collect(),
                text_offset: offsets,
            })
        });
        (Choice { fields: json!({ "text": text }), logprobs }, offset)
    }
}

fn prompt(field: &Field) -> Result<Input, ApiError> {
    match field.value {
        Value::String(text) => Ok(Input::Text(text.clone())),
        Value::Array(items) if items.first().is_none_or(Value::is_number) => Ok(Input::Tokens(token_ids(field)?)),
        Value::Array(items) if items.len() == 1 => field.items()?.map(|only| prompt(&only)).next().expect("one item"),
        Value::Array(_) => Err(field.error("holds several prompts; send one request for each")),
        _ => Err(field.must_be("a string or a list of token ids")),
    }
}

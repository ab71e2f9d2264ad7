//! OpenAI's Completions: a raw prompt, with no template and no parsing.

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use strata_core::chat::Gap;

use super::field::Field;
use super::generation::{GenerationRequest, Input, MAX_TOP_LOGPROBS};
use super::openai::{Choice, Envelope, raw};
use super::reply::{Dialect, Frames, Kind, Moment, Reply};
use super::responses::Shelf;
use super::run::Score;
use super::token_ids::token_ids;
use super::{COMPLETIONS, foreign, tools};
use crate::error::ApiError;

pub struct Completions {
    envelope: Envelope,
    has_logprobs: bool,
    /// By choice, the characters in the tokens whose scores have been sent.
    offsets: Vec<usize>,
}

#[derive(Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Box<RawValue>>,
    text_offset: Vec<usize>,
}

impl Dialect for Completions {
    fn read(request: &Field, _: Shelf) -> Result<(GenerationRequest, Self), ApiError> {
        foreign::refuse(request, COMPLETIONS)?;
        for format in tools::format_fields(request) {
            format.refuse(json!({ "type": "text" }), "use /v1/chat/completions")?;
        }
        let mut generation = GenerationRequest::read(request, inputs(request)?)?;
        let logprobs = request.get("logprobs");
        generation.logprobs =
            logprobs.value.as_bool().map_or_else(|| logprobs.count(MAX_TOP_LOGPROBS), |on| Ok(on.then_some(0)))?;
        generation.echo = request.get("echo").is_on()?;
        let has_logprobs = generation.logprobs.is_some();
        // Evaluations ask for nothing but the prompt's scores this way.
        if generation.echo && has_logprobs && request.get("max_tokens").integer()? == Some(0) {
            generation.max_tokens = Some(0);
        }
        let envelope = Envelope::read(request, &mut generation, "cmpl", "text_completion")?;
        let offsets = vec![0; generation.choices()];
        Ok((generation, Self { envelope, has_logprobs, offsets }))
    }

    fn whole(&self, replies: &[Reply]) -> String {
        self.envelope.whole(replies, |reply| self.choice(&reply.text(&Kind::Text), &reply.scores, reply).0)
    }

    fn stream(&mut self, moment: Moment, reply: &Reply, out: &mut Frames) {
        let text = match moment {
            Moment::Delta(_, _, text) => text,
            Moment::Progress(_) | Moment::End => "",
            Moment::AllEnded(replies) => return self.envelope.end(replies, out),
            Moment::KeepAlive => return out.comment(),
            Moment::Failed(error) => return out.data(json!({ "error": error.body()["error"] })),
            Moment::Open | Moment::PartStart(..) | Moment::PartEnd(..) => return,
        };
        let scores = self.envelope.new_scores(reply);
        let (choice, offset) = self.choice(text, scores, reply);
        self.offsets[reply.choice] = offset;
        self.envelope.chunk(reply, choice, moment.progress(), out);
    }
}

impl Completions {
    /// A choice, and the offset after it.
    fn choice(&self, text: &str, scores: &[Score], reply: &Reply) -> (Choice, usize) {
        let name = |token| self.envelope.token_name(token, reply);
        let top = |score: &Score| {
            // Two tokens may have one name, and then the likelier counts.
            let mut top = Map::new();
            for &(token, value) in score.logprobs.iter().flat_map(|logprobs| &logprobs.top) {
                top.entry(name(token)).or_insert(value.into());
            }
            raw(&score.logprobs.as_ref().map(|_| top))
        };
        let mut offset = self.offsets[reply.choice];
        let mut offsets = Vec::new();
        for score in scores {
            offsets.push(offset);
            let starts_character = |byte: &&u8| !(0x80..0xC0).contains(*byte);
            offset += reply.model.chat.tokenizer.bytes(score.token).iter().filter(starts_character).count();
        }
        let logprobs = self.has_logprobs.then(|| {
            raw(&Logprobs {
                tokens: scores.iter().map(|score| name(score.token)).collect(),
                token_logprobs: scores.iter().map(|score| Some(score.logprobs.as_ref()?.chosen.into())).collect(),
                top_logprobs: scores.iter().map(top).collect(),
                text_offset: offsets,
            })
        });
        (Choice { fields: json!({ "text": text }), logprobs }, offset)
    }
}

fn inputs(request: &Field) -> Result<Vec<Input>, ApiError> {
    let prompts = request.get("prompt");
    let suffix = request.get("suffix").string()?;
    if !suffix.is_empty() {
        request.get("echo").refuse(false, "it cannot go with a `suffix`")?;
    }
    let input = |field: Field| match field.value {
        Value::String(text) if suffix.is_empty() => Ok(Input::Text(text.clone())),
        Value::String(text) => {
            request.weigh(suffix.len())?;
            Ok(Input::Gap(Gap { prefix: text.clone(), suffix: suffix.clone(), ..Gap::default() }))
        }
        Value::Array(_) if suffix.is_empty() => Ok(Input::Tokens(token_ids(&field)?)),
        _ => Err(field.must_be(if suffix.is_empty() { "a string or a list of token ids" } else { "a string" })),
    };
    match prompts.value {
        Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => {
            prompts.items()?.map(input).collect()
        }
        _ => Ok(vec![input(prompts)?]),
    }
}

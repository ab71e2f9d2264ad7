//! OpenAI's Chat Completions.

pub mod request;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::field::Field;
use super::generation::{GenerationRequest, MAX_TOP_LOGPROBS};
use super::openai::{Choice, Envelope, raw};
use super::reply::{Dialect, Frames, Kind, Moment, Part, Reply, merged};
use super::responses::Shelf;
use super::run::Score;
use crate::error::ApiError;

pub struct Chat {
    envelope: Envelope,
    has_logprobs: bool,
}

#[derive(Serialize)]
struct Logprobs {
    content: Vec<Box<RawValue>>,
    refusal: (),
}

impl Dialect for Chat {
    fn read(request: &Field, _: Shelf) -> Result<(GenerationRequest, Self), ApiError> {
        let mut generation = GenerationRequest::of(request, request::conversation(request)?)?;
        let top = request.get("top_logprobs").count(MAX_TOP_LOGPROBS)?.unwrap_or(0);
        let has_logprobs = request.get("logprobs").is_on()? || top > 0;
        generation.logprobs = has_logprobs.then_some(top);
        let object = if generation.stream { "chat.completion.chunk" } else { "chat.completion" };
        let envelope = Envelope::read(request, &mut generation, "chatcmpl", object)?;
        Ok((generation, Self { envelope, has_logprobs }))
    }

    fn whole(&self, replies: &[Reply]) -> String {
        self.envelope.whole(replies, |reply| Choice {
            fields: json!({ "message": message(reply) }),
            logprobs: self.logprobs(&reply.scores, reply),
        })
    }

    fn stream(&mut self, moment: Moment, reply: &Reply, out: &mut Frames) {
        let delta = match moment {
            Moment::Open => json!({ "role": "assistant", "content": "" }),
            Moment::PartStart(_, part) => {
                let Some(call) = call(part) else { return };
                call_delta(call, reply)
            }
            Moment::Delta(_, part, text) => match part.kind {
                Kind::Reasoning => json!({ "reasoning_content": text }),
                Kind::Text => json!({ "content": text }),
                Kind::Call(_) => call_delta(json!({ "function": { "arguments": text } }), reply),
            },
            Moment::Progress(_) | Moment::End => json!({}),
            Moment::AllEnded(replies) => return self.envelope.end(replies, out),
            Moment::PartEnd(..) => return,
            Moment::KeepAlive => return out.comment(),
            Moment::Failed(error) => return out.data(json!({ "error": error.body()["error"] })),
        };
        let scores = self.envelope.new_scores(reply);
        let logprobs = if scores.is_empty() { None } else { self.logprobs(scores, reply) };
        self.envelope.chunk(reply, Choice { fields: json!({ "delta": delta }), logprobs }, moment.progress(), out);
    }
}

impl Chat {
    fn logprobs(&self, scores: &[Score], reply: &Reply) -> Option<Box<RawValue>> {
        let entry = |&(token, logprob): &(_, f32)| {
            let bytes = reply.model.chat.tokenizer.bytes(token);
            json!({ "token": self.envelope.token_name(token, reply), "logprob": logprob, "bytes": bytes })
        };
        let with_top = |Score { token, logprobs, .. }: &Score| {
            let logprobs = logprobs.as_ref()?;
            let top: Vec<_> = logprobs.top.iter().map(entry).collect();
            Some(raw(&merged(entry(&(*token, logprobs.chosen)), json!({ "top_logprobs": top }))))
        };
        let content = scores.iter().filter(|score| !score.is_stop).filter_map(with_top);
        self.has_logprobs.then(|| raw(&Logprobs { content: content.collect(), refusal: () }))
    }
}

fn message(reply: &Reply) -> Value {
    let reasoning = reply.text(&Kind::Reasoning);
    let text = reply.text(&Kind::Text);
    let calls: Vec<_> = reply.parts.iter().filter_map(call).collect();
    let content = Some(text).filter(|text| !text.is_empty() || calls.is_empty());
    let mut message = json!({ "role": "assistant", "content": content });
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

fn call_delta(call: Value, reply: &Reply) -> Value {
    let index = reply.parts.iter().filter(|part| part.is_call()).count() - 1;
    json!({ "tool_calls": [merged(json!({ "index": index }), call)] })
}

fn call(part: &Part) -> Option<Value> {
    let Kind::Call(name) = &part.kind else { return None };
    let function = json!({ "name": name, "arguments": part.text });
    Some(json!({ "id": format!("call_{}", part.id), "type": "function", "function": function }))
}

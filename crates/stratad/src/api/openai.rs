//! What Chat Completions and Completions share: the envelope, usage, and how a stream ends.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use strata_core::protocol::engine::Token;

use super::field::Field;
use super::reply::{Frames, Reply, merged};
use super::run::{End, Score};
use crate::error::ApiError;

pub struct Envelope {
    id_prefix: &'static str,
    object: &'static str,
    include_usage: bool,
    tokens_as_ids: bool,
    sent_scores: usize,
}

#[derive(Serialize)]
pub struct Choice {
    #[serde(flatten)]
    pub fields: Value,
    pub logprobs: Option<Box<RawValue>>,
}

#[derive(Serialize)]
struct Body {
    #[serde(flatten)]
    head: Value,
    choices: Vec<Choice>,
    #[serde(flatten)]
    more: Value,
}

impl Envelope {
    pub fn read(request: &Field, id_prefix: &'static str, object: &'static str) -> Result<Self, ApiError> {
        Ok(Self {
            id_prefix,
            object,
            include_usage: request.get("stream_options").get("include_usage").is_on()?,
            tokens_as_ids: request.get("return_tokens_as_token_ids").is_on()?,
            sent_scores: 0,
        })
    }

    pub fn whole(&self, reply: &Reply, choice: Choice) -> String {
        self.wrap(reply, Some(choice), json!({ "usage": usage(reply), "timings": reply.timings() }))
    }

    pub fn chunk(&self, reply: &Reply, choice: Choice, out: &mut Frames) {
        if reply.end.is_none() {
            return out.data(self.wrap(reply, Some(choice), json!({})));
        }
        if self.include_usage {
            out.data(self.wrap(reply, Some(choice), json!({})));
            out.data(self.wrap(reply, None, json!({ "usage": usage(reply), "timings": reply.timings() })));
        } else {
            out.data(self.wrap(reply, Some(choice), json!({ "timings": reply.timings() })));
        }
        out.data("[DONE]");
    }

    /// The scores that no chunk has carried yet.
    pub fn new_scores<'a>(&mut self, reply: &'a Reply) -> &'a [Score] {
        &reply.scores[std::mem::replace(&mut self.sent_scores, reply.scores.len())..]
    }

    pub fn token_name(&self, token: Token, reply: &Reply) -> String {
        let bytes = reply.model.chat.tokenizer.bytes(token);
        match str::from_utf8(bytes) {
            Ok(text) if !self.tokens_as_ids && !text.is_empty() => text.into(),
            Err(_) if !self.tokens_as_ids => format!("bytes:{}", bytes.escape_ascii()),
            _ => format!("token_id:{token}"),
        }
    }

    fn wrap(&self, reply: &Reply, choice: Option<Choice>, more: Value) -> String {
        let finish_reason = reply.end.as_ref().map(|end| match end {
            End::Stop | End::StopString(_) => "stop",
            End::Length => "length",
            End::Calls => "tool_calls",
        });
        let choice = choice.map(|choice| Choice {
            fields: merged(json!({ "index": 0, "finish_reason": finish_reason }), choice.fields),
            ..choice
        });
        let head = json!({
            "id": format!("{}-{}", self.id_prefix, reply.id),
            "object": self.object,
            "created": reply.created,
            "model": reply.model.name,
        });
        serde_json::to_string(&Body { head, choices: Vec::from_iter(choice), more }).expect("its keys are strings")
    }
}

/// As a `Value`, a long answer's scores would take ten times the memory of their text.
pub fn raw(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("its keys are strings")
}

fn usage(reply: &Reply) -> Value {
    let usage = reply.usage;
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": { "cached_tokens": usage.cached_tokens },
        "completion_tokens_details": { "reasoning_tokens": reply.reasoning_tokens },
    })
}

//! What Chat Completions and Completions share: the envelope, usage, and how a stream ends.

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

    pub fn whole(&self, reply: &Reply, choice: Value) -> Value {
        merged(self.wrap(reply, Some(choice)), json!({ "usage": usage(reply), "timings": reply.timings() }))
    }

    pub fn chunk(&self, reply: &Reply, choice: Value, out: &mut Frames) {
        let chunk = self.wrap(reply, Some(choice));
        if reply.end.is_none() {
            return out.data(chunk);
        }
        let mut last = chunk;
        if self.include_usage {
            out.data(last);
            last = merged(self.wrap(reply, None), json!({ "usage": usage(reply) }));
        }
        out.data(merged(last, json!({ "timings": reply.timings() })));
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

    fn wrap(&self, reply: &Reply, choice: Option<Value>) -> Value {
        let finish_reason = reply.end.as_ref().map(|end| match end {
            End::Stop | End::StopString(_) => "stop",
            End::Length => "length",
            End::Calls => "tool_calls",
        });
        let choice = choice.map(|choice| merged(json!({ "index": 0, "finish_reason": finish_reason }), choice));
        json!({
            "id": format!("{}-{}", self.id_prefix, reply.id),
            "object": self.object,
            "created": reply.created,
            "model": reply.model.name,
            "choices": Vec::from_iter(choice),
        })
    }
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

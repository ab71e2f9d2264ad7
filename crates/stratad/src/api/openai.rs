//! What Chat Completions and Completions share: the envelope, usage, and how a stream ends.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use strata_core::protocol::admin::Usage;
use strata_core::protocol::engine::Token;

use super::field::Field;
use super::generation::GenerationRequest;
use super::reply::{Frames, Reply, merged, timings};
use super::run::{End, Progress, Score};
use crate::error::ApiError;

pub struct Envelope {
    id_prefix: &'static str,
    object: &'static str,
    include_usage: bool,
    tokens_as_ids: bool,
    answers_each: usize,
    /// By choice.
    sent_scores: Vec<usize>,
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
    pub fn read(
        request: &Field,
        generation: &mut GenerationRequest,
        id_prefix: &'static str,
        object: &'static str,
    ) -> Result<Self, ApiError> {
        generation.reports_progress = request.get("return_progress").is_on()? && generation.stream;
        Ok(Self {
            id_prefix,
            object,
            include_usage: request.get("stream_options").get("include_usage").is_on()?,
            tokens_as_ids: request.get("return_tokens_as_token_ids").is_on()?,
            answers_each: generation.answers_each,
            sent_scores: vec![0; generation.choices()],
        })
    }

    pub fn whole(&self, replies: &[Reply], choice: impl Fn(&Reply) -> Choice) -> String {
        let choices = replies.iter().map(|reply| numbered(choice(reply), reply));
        self.wrap(&replies[0], choices.collect(), self.totals(replies))
    }

    /// `progress` is that of the prompt.
    pub fn chunk(&self, reply: &Reply, choice: Choice, progress: Option<Progress>, out: &mut Frames) {
        let mut more = json!({});
        if reply.end.is_some() && !self.include_usage {
            more["timings"] = reply.timings();
        }
        if let Some(Progress { tokens, ms }) = progress {
            let Usage { prompt_tokens, cached_tokens, .. } = reply.usage;
            more["prompt_progress"] =
                json!({ "total": prompt_tokens, "cache": cached_tokens, "processed": tokens, "time_ms": ms as u64 });
        }
        out.data(self.wrap(reply, vec![numbered(choice, reply)], more));
    }

    pub fn end(&self, replies: &[Reply], out: &mut Frames) {
        if self.include_usage {
            out.data(self.wrap(&replies[0], Vec::new(), self.totals(replies)));
        }
        out.data("[DONE]");
    }

    /// The scores that no chunk has carried yet.
    pub fn new_scores<'a>(&mut self, reply: &'a Reply) -> &'a [Score] {
        &reply.scores[std::mem::replace(&mut self.sent_scores[reply.choice], reply.scores.len())..]
    }

    pub fn token_name(&self, token: Token, reply: &Reply) -> String {
        let bytes = reply.model.chat.tokenizer.bytes(token);
        match str::from_utf8(bytes) {
            Ok(text) if !self.tokens_as_ids && !text.is_empty() => text.into(),
            Err(_) if !self.tokens_as_ids => format!("bytes:{}", bytes.escape_ascii()),
            _ => format!("token_id:{token}"),
        }
    }

    /// A prompt counts once, however many answers it gets.
    fn totals(&self, replies: &[Reply]) -> Value {
        let counted = |reply: &Reply| match reply.choice % self.answers_each {
            0 => reply.usage,
            _ => Usage { prompt_tokens: 0, cached_tokens: 0, prompt_ms: 0.0, ..reply.usage },
        };
        let all: Usage = replies.iter().map(counted).sum();
        let reasoning_tokens: usize = replies.iter().map(|reply| reply.reasoning_tokens).sum();
        let usage = json!({
            "prompt_tokens": all.prompt_tokens,
            "completion_tokens": all.generated_tokens,
            "total_tokens": all.prompt_tokens + all.generated_tokens,
            "prompt_tokens_details": { "cached_tokens": all.cached_tokens },
            "completion_tokens_details": { "reasoning_tokens": reasoning_tokens },
        });
        json!({ "usage": usage, "timings": timings(all) })
    }

    fn wrap(&self, reply: &Reply, choices: Vec<Choice>, more: Value) -> String {
        let head = json!({
            "id": format!("{}-{}", self.id_prefix, reply.id),
            "object": self.object,
            "created": reply.created,
            "model": reply.model.name,
        });
        serde_json::to_string(&Body { head, choices, more }).expect("its keys are strings")
    }
}

/// As a `Value`, a long answer's scores would take ten times the memory of their text.
pub fn raw(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("its keys are strings")
}

fn numbered(choice: Choice, reply: &Reply) -> Choice {
    let finish_reason = reply.end.as_ref().map(|end| match end {
        End::Stop | End::StopString(_) => "stop",
        End::Cut(_) => "length",
        End::Calls => "tool_calls",
    });
    Choice { fields: merged(json!({ "index": reply.choice, "finish_reason": finish_reason }), choice.fields), ..choice }
}

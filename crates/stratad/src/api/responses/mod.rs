//! OpenAI's Responses.

mod request;
pub mod routes;
mod sealed;
mod store;
mod toolbox;

use std::sync::Arc;

use serde_json::{Value, json};

use self::store::Item;
pub use self::store::{Shelf, Store};
use self::toolbox::{Form, Toolbox};
use super::field::Field;
use super::generation::GenerationRequest;
use super::reply::{Dialect, Frames, Kind, Moment, Part, Reply, Status, merged};
use super::run::End;
use crate::error::ApiError;

/// The request's fields that a response repeats.
const REPEATED: [&str; 11] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
    "truncation",
];

pub struct Responses {
    toolbox: Toolbox,
    settings: Value,
    /// A client that asks for a summary shows nothing else, so it gets the reasoning in that place.
    reasoning_as_summary: bool,
    seals_reasoning: bool,
    sent_events: usize,
    /// Where the response is to be stored, and its input with all before that.
    storing: Option<(Shelf, Vec<Arc<Item>>)>,
}

/// The names under which one kind of item is streamed.
struct Channel {
    id_prefix: &'static str,
    /// `response.{events}.delta` and `.done`.
    events: &'static str,
    /// The field of the `.done` event that holds the whole text.
    whole: &'static str,
    /// For text that sits in a part of its item: `response.{0}.added` and `.done`, the field with the part's index,
    /// and the part's type.
    part: Option<(&'static str, &'static str, &'static str)>,
}

const TEXT: Channel = Channel {
    id_prefix: "msg",
    events: "output_text",
    whole: "text",
    part: Some(("content_part", "content_index", "output_text")),
};
const REASONING: Channel = Channel {
    id_prefix: "rs",
    events: "reasoning_text",
    whole: "text",
    part: Some(("content_part", "content_index", "reasoning_text")),
};
const SUMMARY: Channel = Channel {
    id_prefix: "rs",
    events: "reasoning_summary_text",
    whole: "text",
    part: Some(("reasoning_summary_part", "summary_index", "summary_text")),
};
const FUNCTION: Channel =
    Channel { id_prefix: "fc", events: "function_call_arguments", whole: "arguments", part: None };
const CUSTOM: Channel = Channel { id_prefix: "ctc", events: "custom_tool_call_input", whole: "input", part: None };

impl Dialect for Responses {
    fn read(request: &Field, shelf: Shelf) -> Result<(GenerationRequest, Self), ApiError> {
        let mut toolbox = Toolbox::default();
        let mut history = (request.get("store").flag()? != Some(false)).then(Vec::new);
        let conversation = request::conversation(request, &shelf, &mut toolbox, &mut history)?;
        let mut generation = GenerationRequest::of(request, conversation)?;
        let truncation = request.get("truncation");
        generation.may_truncate = match truncation.text()? {
            Some("auto") => true,
            None | Some("disabled") => false,
            Some(_) => return Err(truncation.must_be("\"auto\" or \"disabled\"")),
        };
        let given = REPEATED.into_iter().filter(|&key| request.get(key).is_given());
        let defaults = json!({ "parallel_tool_calls": true, "tool_choice": "auto", "tools": [], "store": true });
        let summary = request.value["reasoning"]["summary"].as_str();
        let dialect = Self {
            toolbox,
            settings: merged(defaults, given.map(|key| (key, request.value[key].clone())).collect()),
            reasoning_as_summary: summary.is_some_and(|summary| summary != "none"),
            seals_reasoning: request.get("include").items()?.any(|item| item.value == "reasoning.encrypted_content"),
            sent_events: 0,
            storing: history.map(|history| (shelf, history)),
        };
        Ok((generation, dialect))
    }

    fn whole(&self, replies: &[Reply]) -> String {
        self.store(&replies[0]);
        merged(self.response(&replies[0]), json!({ "timings": replies[0].timings() })).to_string()
    }

    fn stream(&mut self, moment: Moment, reply: &Reply, out: &mut Frames) {
        if matches!(moment, Moment::End) {
            self.store(reply);
        }
        for (name, mut fields) in self.events(moment, reply) {
            fields["sequence_number"] = self.sent_events.into();
            self.sent_events += 1;
            out.named(&format!("response.{name}"), fields);
        }
    }
}

impl Responses {
    fn store(&self, reply: &Reply) {
        let Some((shelf, input)) = &self.storing else { return };
        let output = reply.parts.iter().map(|part| Item::new(&self.item(part)));
        shelf.put(id(reply), self.response(reply).to_string(), input.iter().cloned().chain(output).collect());
    }

    fn events(&self, moment: Moment, reply: &Reply) -> Vec<(String, Value)> {
        let about_all = |name: &str| (name.to_string(), json!({ "response": self.response(reply) }));
        let about_item = |stage, index, part| {
            (format!("output_item.{stage}"), json!({ "output_index": index, "item": self.item(part) }))
        };
        match moment {
            Moment::Open => vec![about_all("created"), about_all("in_progress")],
            // Codex's idle timer counts events, not comments.
            Moment::KeepAlive => vec![about_all("in_progress")],
            Moment::Progress(_) | Moment::AllEnded(_) => Vec::new(),
            // Such a call has no events but its item's.
            Moment::Delta(_, part, _) if self.is_client_run(part) => Vec::new(),
            Moment::PartEnd(index, part) if self.is_client_run(part) => vec![about_item("done", index, part)],
            Moment::PartStart(index, part) => {
                [about_item("added", index, part)].into_iter().chain(self.about_part("added", index, part)).collect()
            }
            Moment::Delta(index, part, text) => vec![self.about_text("delta", "delta", text, index, part)],
            Moment::PartEnd(index, part) => {
                let text = self.about_text("done", self.channel(part).whole, &part.text, index, part);
                [text]
                    .into_iter()
                    .chain(self.about_part("done", index, part))
                    .chain([about_item("done", index, part)])
                    .collect()
            }
            Moment::End => {
                let (name, fields) = about_all(status(reply));
                vec![(name, merged(fields, json!({ "timings": reply.timings() })))]
            }
            Moment::Failed(error) => {
                let mut failure = json!({ "status": "failed", "error": error.body()["error"] });
                // Here clients go by the code, and know only OpenAI's.
                if error.status().is_server_error() {
                    failure["error"]["code"] = "server_error".into();
                    failure["error"]["cause"] = error.code().into();
                }
                vec![("failed".into(), json!({ "response": merged(self.response(reply), failure) }))]
            }
        }
    }

    fn about_text(&self, stage: &str, key: &str, text: &str, index: usize, part: &Part) -> (String, Value) {
        let mut fields = self.place(index, part);
        fields[key] = text.into();
        if part.kind == Kind::Text {
            fields["logprobs"] = json!([]);
        }
        (format!("{}.{stage}", self.channel(part).events), fields)
    }

    fn about_part(&self, stage: &str, index: usize, part: &Part) -> Option<(String, Value)> {
        let (events, ..) = self.channel(part).part?;
        Some((format!("{events}.{stage}"), merged(self.place(index, part), json!({ "part": self.text_part(part) }))))
    }

    fn place(&self, index: usize, part: &Part) -> Value {
        let mut place = json!({ "item_id": self.item_id(part), "output_index": index });
        if let Some((_, index_key, _)) = self.channel(part).part {
            place[index_key] = 0.into();
        }
        place
    }

    fn response(&self, reply: &Reply) -> Value {
        let usage = reply.end.as_ref().map(|_| {
            json!({
                "input_tokens": reply.usage.prompt_tokens,
                "input_tokens_details": { "cached_tokens": reply.usage.cached_tokens, "cache_write_tokens": 0 },
                "output_tokens": reply.usage.generated_tokens,
                "output_tokens_details": { "reasoning_tokens": reply.reasoning_tokens },
                "total_tokens": reply.usage.prompt_tokens + reply.usage.generated_tokens,
            })
        });
        let finished = reply.parts.iter().filter(|part| part.status != Status::Growing);
        let response = json!({
            "id": id(reply),
            "object": "response",
            "created_at": reply.created,
            "status": status(reply),
            "model": reply.model.name,
            "output": Vec::from_iter(finished.map(|part| self.item(part))),
            "error": null,
            "incomplete_details": reply.end.as_ref().is_some_and(End::is_cut).then(|| json!({ "reason": "max_output_tokens" })),
            "usage": usage,
        });
        merged(response, self.settings.clone())
    }

    fn item(&self, part: &Part) -> Value {
        let status = match part.status {
            Status::Growing => "in_progress",
            Status::Whole => "completed",
            Status::Cut => "incomplete",
        };
        let is_done = part.status != Status::Growing;
        let parts = if is_done { Vec::from_iter(self.text_part(part)) } else { Vec::new() };
        let mut item = match &part.kind {
            Kind::Text => json!({ "type": "message", "role": "assistant", "content": parts }),
            Kind::Reasoning if self.reasoning_as_summary => json!({ "type": "reasoning", "summary": parts }),
            Kind::Reasoning => json!({ "type": "reasoning", "summary": [], "content": parts }),
            Kind::Call(name) => self.call(name, part),
        };
        if part.kind == Kind::Reasoning && self.seals_reasoning && is_done {
            item["encrypted_content"] = sealed::seal(&part.text).into();
        }
        merged(json!({ "id": self.item_id(part), "status": status }), item)
    }

    fn call(&self, name: &str, part: &Part) -> Value {
        let origin = self.toolbox.origin(name);
        let mut call = match origin.form {
            Form::Function => json!({ "type": "function_call", "name": origin.name, "arguments": part.text }),
            Form::Custom => json!({ "type": "custom_tool_call", "name": origin.name, "input": part.text }),
            Form::ClientRun(tool) => merged(
                json!({ "type": tool.item, &tool.field: tool.field_value(&part.text) }),
                tool.extras.clone().into(),
            ),
        };
        call["call_id"] = format!("call_{}", part.id).into();
        merged(call, origin.namespace.map(|namespace| json!({ "namespace": namespace })).into())
    }

    fn is_client_run(&self, part: &Part) -> bool {
        matches!(&part.kind, Kind::Call(name) if matches!(self.toolbox.origin(name).form, Form::ClientRun(_)))
    }

    fn text_part(&self, part: &Part) -> Option<Value> {
        let (.., kind) = self.channel(part).part?;
        let annotations = (part.kind == Kind::Text).then(|| json!({ "annotations": [] }));
        Some(merged(json!({ "type": kind, "text": part.text }), annotations.into()))
    }

    fn item_id(&self, part: &Part) -> String {
        format!("{}_{}", self.channel(part).id_prefix, part.id)
    }

    fn channel(&self, part: &Part) -> &'static Channel {
        match &part.kind {
            Kind::Text => &TEXT,
            Kind::Reasoning if self.reasoning_as_summary => &SUMMARY,
            Kind::Reasoning => &REASONING,
            Kind::Call(name) if matches!(self.toolbox.origin(name).form, Form::Custom) => &CUSTOM,
            Kind::Call(_) => &FUNCTION,
        }
    }
}

fn id(reply: &Reply) -> String {
    format!("resp_{}", reply.id)
}

fn status(reply: &Reply) -> &'static str {
    match reply.end {
        None => "in_progress",
        Some(End::Cut(_)) => "incomplete",
        Some(End::Stop | End::StopString(_) | End::Calls) => "completed",
    }
}

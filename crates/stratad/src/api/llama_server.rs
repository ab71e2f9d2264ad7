//! llama-server's own routes: `/completion`, `/apply-template`, and `/infill`, which editors use.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use strata_core::chat::Gap;

use super::field::{Field, read_body};
use super::generation::{GenerationRequest, Input};
use super::reply::{Dialect, Frames, Kind, Moment, Reply, merged};
use super::responses::Shelf;
use super::run::End;
use super::token_ids::token_ids;
use super::{Api, COMPLETION, INFILL, chat, foreign};
use crate::error::ApiError;
use crate::http::Received;
use crate::requests::Record;

const MAX_INDENT: usize = 1 << 16;

pub struct Completion;

pub struct Infill;

pub async fn apply_template(
    State(api): State<Api>,
    Extension(record): Extension<Record>,
    body: Received,
) -> Result<Response, ApiError> {
    let model = api.service_for(&body, &record).await?.model().await?;
    let lease = body.lease.clone();
    let json = lease.run(move |interest| {
        let request =
            read_body(&body, |request| GenerationRequest::of(request, chat::request::conversation(request)?))?;
        Ok(json!({ "prompt": request.render(&model, interest)? }).to_string())
    });
    let json = json.await?;
    Ok(lease.respond(json))
}

impl Dialect for Completion {
    fn read(request: &Field, _: Shelf) -> Result<(GenerationRequest, Self), ApiError> {
        foreign::refuse(request, COMPLETION)?;
        let prompt = request.get("prompt");
        let input = match prompt.value {
            Value::String(text) => Input::Text(text.clone()),
            Value::Array(_) => Input::Tokens(token_ids(&prompt)?),
            _ => return Err(prompt.must_be("a string or a list of token ids")),
        };
        Ok((generation(request, input)?, Self))
    }

    fn whole(&self, replies: &[Reply]) -> String {
        last(&replies[0].text(&Kind::Text), &replies[0]).to_string()
    }

    fn stream(&mut self, moment: Moment, reply: &Reply, out: &mut Frames) {
        match moment {
            Moment::Delta(_, _, text) => out.data(json!({ "content": text, "stop": false })),
            Moment::End => out.data(last("", reply)),
            Moment::KeepAlive => out.comment(),
            Moment::Failed(error) => out.data(json!({ "error": error.body()["error"] })),
            Moment::Open | Moment::Progress(_) | Moment::PartStart(..) | Moment::PartEnd(..) | Moment::AllEnded(_) => {}
        }
    }
}

impl Dialect for Infill {
    fn read(request: &Field, _: Shelf) -> Result<(GenerationRequest, Self), ApiError> {
        foreign::refuse(request, INFILL)?;
        let mut gap = Gap {
            prefix: request.get("input_prefix").string()?,
            suffix: request.get("input_suffix").string()?,
            start: request.get("prompt").string()?,
            ..Gap::default()
        };
        for file in request.get("input_extra").items()? {
            gap.files.push((file.get("filename").string()?, file.get("text").string()?));
        }
        let mut generation = generation(request, Input::Gap(gap))?;
        generation.min_indent = request.get("n_indent").count(MAX_INDENT)?.unwrap_or(0);
        Ok((generation, Self))
    }

    fn whole(&self, replies: &[Reply]) -> String {
        Completion.whole(replies)
    }

    fn stream(&mut self, moment: Moment, reply: &Reply, out: &mut Frames) {
        Completion.stream(moment, reply, out);
    }
}

fn generation(request: &Field, input: Input) -> Result<GenerationRequest, ApiError> {
    let mut generation = GenerationRequest::read(request, vec![input])?;
    // Clients have a prompt cached ahead of time this way.
    if request.get("n_predict").integer()? == Some(0) {
        generation.max_tokens = Some(0);
    }
    Ok(generation)
}

fn last(content: &str, reply: &Reply) -> Value {
    let stop = match &reply.end {
        Some(End::StopString(word)) => json!({ "stop_type": "word", "stopping_word": word }),
        Some(End::Cut(_)) => json!({ "stop_type": "limit", "stopping_word": "" }),
        Some(End::Stop | End::Calls) | None => json!({ "stop_type": "eos", "stopping_word": "" }),
    };
    let fields = json!({
        "content": content,
        "stop": true,
        "model": reply.model.name,
        "tokens_evaluated": reply.usage.prompt_tokens,
        "tokens_cached": reply.usage.cached_tokens,
        "tokens_predicted": reply.usage.generated_tokens,
        "truncated": false,
        "timings": reply.timings(),
    });
    merged(fields, stop)
}

//! The requests of `/api/chat` and `/api/generate`.

use std::time::Duration;

use serde_json::{Value, json};
use strata_core::chat::{Call, Content, Conversation, Effort, Gap, Message, Turn};

use crate::api::chat::request::{call, tool};
use crate::api::field::Field;
use crate::api::generation::{GenerationRequest, Input};
use crate::api::{content, foreign, hints, tools};
use crate::error::ApiError;

pub fn chat(request: &Field) -> Result<GenerationRequest, ApiError> {
    let mut conversation = conversation(request)?;
    // Results name their tool and not their call, and come in the calls' order.
    let mut unanswered: Vec<Call> = Vec::new();
    for (number, field) in request.get("messages").items()?.enumerate() {
        let role = field.get("role");
        conversation.messages.push(match role.string()?.to_lowercase().as_str() {
            "system" => Message::System(field.get("content").string()?),
            "user" => Message::User(with_images(&field, "content")?),
            "assistant" => {
                let turn = turn(&field, number)?;
                unanswered.clone_from(&turn.calls);
                Message::Assistant(turn)
            }
            "tool" => {
                let id = field.get("tool_call_id").string()?;
                let name = field.any(&["tool_name", "name"]).string()?;
                let named = || unanswered.iter().position(|call| call.name == name);
                let place = unanswered.iter().position(|call| call.id == id).or_else(named).unwrap_or(0);
                let call_id = if unanswered.is_empty() { id } else { unanswered.remove(place).id };
                Message::ToolResult { call_id, content: with_images(&field, "content")? }
            }
            _ => return Err(role.must_be("\"system\", \"user\", \"assistant\" or \"tool\"")),
        });
    }
    if conversation.messages.len() > 1 {
        conversation.prefill = content::take_prefill(&mut conversation.messages);
    }
    for field in request.get("tools").items()? {
        conversation.tools.extend(tool(&field)?);
    }
    // Its clients always send the list.
    conversation.withdraws_tools = false;
    generation(request, Input::Conversation(conversation.into()))
}

pub fn generate(request: &Field) -> Result<GenerationRequest, ApiError> {
    request.get("template").refuse((), "send `raw: true` with the whole prompt, or use --chat-template FILE")?;
    request.get("context").refuse((), "send the history to /api/chat")?;
    let prompt = request.get("prompt").string()?;
    let suffix = request.get("suffix").string()?;
    if suffix.is_empty() && !request.get("raw").is_on()? {
        let mut conversation = conversation(request)?;
        conversation.messages.extend(content::system(request)?);
        conversation.messages.push(Message::User(with_images(request, "prompt")?));
        return generation(request, Input::Conversation(conversation.into()));
    }
    for key in ["system", "images", "format"] {
        request.get(key).refuse((), "it cannot go with `raw` or a `suffix`")?;
    }
    let input = if suffix.is_empty() {
        Input::Text(prompt)
    } else {
        Input::Gap(Gap { prefix: prompt, suffix, ..Gap::default() })
    };
    generation(request, input)
}

/// Seconds, or such as `10m`. A negative one is for ever.
pub fn keep_alive(request: &Field) -> Result<Option<Duration>, ApiError> {
    let field = request.get("keep_alive");
    let parse =
        |text: &str| text.parse().ok().or(text.parse().ok().map(|time: jiff::SignedDuration| time.as_secs_f64()));
    let seconds = match field.value {
        Value::Null => return Ok(None),
        Value::String(text) => parse(text.trim()),
        other => other.as_f64(),
    };
    let seconds = seconds.ok_or_else(|| field.must_be("seconds, or such as \"10m\""))?;
    Ok(Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
}

/// Without messages.
fn conversation(request: &Field) -> Result<Conversation, ApiError> {
    let mut conversation = hints::conversation(request)?;
    let think = request.get("think");
    match (think.value, think.value.as_str().and_then(Effort::parse)) {
        (Value::Null, _) => {}
        (Value::Bool(enabled), _) => conversation.thinking.enabled = Some(*enabled),
        (_, Some(effort)) => conversation.thinking.effort = Some(effort),
        _ => return Err(think.must_be("true, false, \"low\", \"medium\" or \"high\"")),
    }
    let format = request.get("format");
    let schema = match format.value {
        Value::Null => return Ok(conversation),
        Value::String(word) if word.is_empty() => return Ok(conversation),
        Value::String(word) if word == "json" => &json!({ "type": "object" }),
        Value::Object(_) => format.value,
        _ => return Err(format.must_be("\"json\" or a JSON schema")),
    };
    conversation.format = tools::schema_of(&format.standing_for(&json!({ "type": "json_schema", "schema": schema })))?;
    Ok(conversation)
}

fn generation(request: &Field, input: Input) -> Result<GenerationRequest, ApiError> {
    for key in ["logprobs", "top_logprobs"] {
        request.get(key).refuse(0, "use /v1/chat/completions")?;
    }
    let options = request.get("options");
    options.object()?;
    foreign::refuse(&options, "")?;
    let mut generation = GenerationRequest::read(&options, vec![input])?;
    if let Some(tokens) = options.get("num_predict").integer()? {
        generation.max_tokens = Some(usize::try_from(tokens).ok().filter(|&tokens| tokens > 0).unwrap_or(usize::MAX));
    }
    generation.stream = request.get("stream").flag()?.unwrap_or(true);
    generation.may_truncate = request.get("truncate").is_on()?;
    generation.keep_alive = keep_alive(request)?;
    Ok(generation)
}

/// The `number`th message, which is the assistant's.
fn turn(message: &Field, number: usize) -> Result<Turn, ApiError> {
    let mut calls = Vec::new();
    for (place, field) in message.get("tool_calls").items()?.enumerate() {
        let mut call = call(&field)?;
        if call.id.is_empty() {
            call.id = format!("call_{number}_{place}");
        }
        calls.push(call);
    }
    Ok(Turn { reasoning: message.get("thinking").string()?, text: message.get("content").string()?, calls })
}

/// The images come before the text, which is under `key`.
fn with_images(message: &Field, key: &str) -> Result<Content, ApiError> {
    let mut all = Content::default();
    for image in message.get("images").items()? {
        all.append(content::said_part(&image.standing_for(&json!({ "type": "image", "data": image.value })))?);
    }
    all.append(message.get(key).string()?.into());
    Ok(all)
}

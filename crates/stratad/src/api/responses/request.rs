//! A Responses request as a conversation.

use serde_json::{Map, Value};
use strata_core::chat::{Call, Conversation, Effort, Message, Tool};

use super::sealed;
use super::toolbox::{Toolbox, name_of};
use crate::api::field::Field;
use crate::api::{ask, content, tools};
use crate::error::ApiError;

const STATELESS: &str = "this server stores nothing, so send the whole history in `input`";

pub fn conversation(request: &Field, toolbox: &mut Toolbox) -> Result<Conversation, ApiError> {
    for key in ["previous_response_id", "conversation", "prompt", "background"] {
        request.get(key).refuse((), STATELESS)?;
    }
    request.get("top_logprobs").refuse(0, "use /v1/chat/completions")?;
    if let Some(item) = request.get("include").items()?.find(|item| item.value == "message.output_text.logprobs") {
        item.refuse((), "use /v1/chat/completions for log-probabilities")?;
    }

    let mut conversation = ask::conversation(request)?;
    toolbox.add(&request.get("tools"), &mut conversation.tools)?;
    let instructions = content::text(&request.get("instructions"))?;
    conversation.messages.extend(Some(instructions).filter(|text| !text.is_empty()).map(Message::System));
    let input = request.get("input");
    match input.value {
        Value::String(text) => conversation.messages.push(Message::User(text.clone().into())),
        Value::Array(_) | Value::Null => {
            input.items()?.try_for_each(|item| add_item(&item, &mut conversation, toolbox))?
        }
        _ => return Err(input.must_be("a string or a list of items")),
    }
    if conversation.messages.is_empty() {
        return Err(input.error("must hold at least one message"));
    }
    tools::choose_as_openai(&mut conversation, request, name_of)?;
    conversation.format = tools::format(&request.get("text").get("format"))?;
    Ok(conversation)
}

fn add_item(item: &Field, conversation: &mut Conversation, toolbox: &mut Toolbox) -> Result<(), ApiError> {
    let messages = &mut conversation.messages;
    match item.kind() {
        None | Some("message") => add_message(item, messages)?,
        Some("reasoning") => {
            let text = reasoning(item)?;
            if !text.is_empty() {
                content::append(&mut content::open_turn(messages).reasoning, &text);
            }
        }
        Some(kind @ ("function_call" | "custom_tool_call")) => {
            let arguments = match kind {
                "function_call" => content::arguments(&item.get("arguments")),
                _ => Map::from_iter([(Tool::TEXT_PARAMETER.into(), item.get("input").string()?.into())]),
            };
            let call = Call { id: item.get("call_id").string()?, name: name_of(item)?, arguments };
            content::open_turn(messages).calls.push(call);
        }
        Some("function_call_output" | "custom_tool_call_output") => {
            let content = content::result(&item.get("output"))?;
            messages.push(Message::ToolResult { call_id: item.get("call_id").string()?, content });
        }
        Some("additional_tools" | "tool_search_output") => toolbox.add(&item.get("tools"), &mut conversation.tools)?,
        Some("configuration_update") => {
            let effort = item.value["reasoning"]["effort"].as_str().and_then(Effort::parse);
            conversation.thinking.effort = effort.or(conversation.thinking.effort);
        }
        Some("item_reference") => item.refuse((), STATELESS)?,
        // The record of a hosted tool, from a part of the history that another server answered.
        Some(_) => {}
    }
    Ok(())
}

fn add_message(item: &Field, messages: &mut Vec<Message>) -> Result<(), ApiError> {
    let (role, body) = (item.get("role"), item.get("content"));
    match role.value.as_str() {
        Some("system" | "developer") => messages.push(Message::System(content::text(&body)?)),
        Some("user") => messages.push(Message::User(content::said(&body)?)),
        Some("assistant") => content::append(&mut content::open_turn(messages).text, &content::text(&body)?),
        _ => return Err(role.must_be("\"system\", \"developer\", \"user\" or \"assistant\"")),
    }
    Ok(())
}

/// Empty for another server's encrypted reasoning, whose summary is not what a model thought.
fn reasoning(item: &Field) -> Result<String, ApiError> {
    let plain = content::text(&item.get("content"))?;
    match item.get("encrypted_content").text()? {
        _ if !plain.is_empty() => Ok(plain),
        Some(sealed) if !sealed.is_empty() => Ok(sealed::open(sealed).unwrap_or_default()),
        _ => content::text(&item.get("summary")),
    }
}

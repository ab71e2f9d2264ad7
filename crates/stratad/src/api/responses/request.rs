//! A Responses request as a conversation.

use serde_json::{Map, Value};
use strata_core::chat::{Call, Content, Conversation, Effort, Message, Tool};

use super::sealed;
use super::toolbox::{Toolbox, name_of};
use crate::api::field::Field;
use crate::api::{RESPONSES, client_tools, content, foreign, hints, image, tools};
use crate::error::ApiError;

pub fn conversation(request: &Field, toolbox: &mut Toolbox) -> Result<Conversation, ApiError> {
    request.get("prompt").refuse((), foreign::STATELESS)?;
    foreign::refuse(request, RESPONSES)?;
    if let Some(item) = request.get("include").items()?.find(|item| item.value == "message.output_text.logprobs") {
        item.refuse((), "use /v1/chat/completions for log-probabilities")?;
    }

    let mut conversation = hints::conversation(request)?;
    toolbox.add(&request.get("tools"), &mut conversation.tools)?;
    conversation.messages.extend(content::system(request)?);
    let input = request.get("input");
    match input.value {
        Value::String(text) => conversation.messages.push(Message::User(text.clone().into())),
        Value::Array(_) | Value::Null => {
            for item in input.items()? {
                add_item(&item, &mut conversation, toolbox)?;
            }
        }
        _ => return Err(input.must_be("a string or a list of items")),
    }
    if conversation.messages.is_empty() {
        return Err(input.error("must hold at least one message"));
    }
    tools::choose_as_openai(&mut conversation, request, name_of)?;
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
                "function_call" => content::arguments(&item.get("arguments"))?,
                _ => Map::from_iter([(Tool::TEXT_PARAMETER.into(), item.get("input").string()?.into())]),
            };
            let call = Call { id: item.get("call_id").string()?, name: name_of(item)?, arguments };
            content::open_turn(messages).calls.push(call);
        }
        Some("function_call_output" | "custom_tool_call_output") => {
            let content = content::result(&item.get("output"))?;
            messages.push(Message::ToolResult { call_id: item.get("call_id").string()?, content });
        }
        Some("shell_call_output" | "local_shell_call_output" | "apply_patch_call_output" | "computer_call_output") => {
            messages
                .push(Message::ToolResult { call_id: item.any(&["call_id", "id"]).string()?, content: outcome(item)? });
        }
        Some("additional_tools" | "tool_search_output") => {
            let known = conversation.tools.len();
            toolbox.add(&item.get("tools"), &mut conversation.tools)?;
            if item.value["execution"] == "client" {
                let found = Vec::from_iter(conversation.tools[known..].iter().map(|tool| tool.name.as_str()));
                let content = format!("New tools: {}", Value::from(found)).into();
                messages.push(Message::ToolResult { call_id: item.get("call_id").string()?, content });
            }
        }
        Some("configuration_update") => {
            let effort = item.value["reasoning"]["effort"].as_str().and_then(Effort::parse);
            conversation.thinking.effort = effort.or(conversation.thinking.effort);
        }
        Some("item_reference") => item.refuse((), foreign::STATELESS)?,
        Some(_) => {
            // Any other is the record of a hosted tool, from a part of the history that another server answered.
            if let Some(tool) = client_tools::called_by(item) {
                let call = Call {
                    id: item.get("call_id").string()?,
                    name: tool.kind.clone(),
                    arguments: tool.arguments(item)?,
                };
                content::open_turn(messages).calls.push(call);
            }
        }
    }
    Ok(())
}

/// The result of a tool that has a type of its own.
fn outcome(item: &Field) -> Result<Content, ApiError> {
    let output = item.get("output");
    if output.kind() == Some("computer_screenshot") {
        return image::read(&output).map(Content::from);
    }
    let label = match item.value["status"].as_str() {
        Some("failed") => "Error: ",
        _ if !output.is_given() => "Done.",
        _ => "",
    };
    Ok(content::result(&output)?.labelled(label))
}

fn add_message(item: &Field, messages: &mut Vec<Message>) -> Result<(), ApiError> {
    let role = item.get("role");
    let body = item.get("content");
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

//! A Responses request as a conversation.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use strata_core::chat::{Call, Content, Conversation, Effort, Message, Tool, Turn, note};

use super::routes::FORGOTTEN;
use super::sealed;
use super::store::{Item, Shelf};
use super::toolbox::{Toolbox, name_of};
use crate::api::field::Field;
use crate::api::{RESPONSES, client_tools, content, foreign, hints, image, tools};
use crate::error::ApiError;

/// How OpenAI's own ciphertext starts. With any other server, Codex puts plain text in the same field.
const CIPHERTEXT: &str = "gAAAA";

/// `history`, if there is one, gets every item, with those that the request only refers to.
pub fn conversation(
    request: &Field,
    shelf: &Shelf,
    toolbox: &mut Toolbox,
    history: &mut Option<Vec<Arc<Item>>>,
) -> Result<Conversation, ApiError> {
    request.get("prompt").refuse((), foreign::UNSTORED)?;
    foreign::refuse(request, RESPONSES)?;
    if let Some(item) = request.get("include").items()?.find(|item| item.value == "message.output_text.logprobs") {
        item.refuse((), "use /v1/chat/completions for log-probabilities")?;
    }

    let mut conversation = hints::conversation(request)?;
    toolbox.add(&request.get("tools"), &mut conversation.tools)?;
    conversation.messages.extend(content::system(request)?);
    let mut add = |place: &Field, stored: Option<&Arc<Item>>| {
        let parsed = stored.map(|item| place.parse_stored(&item.json)).transpose()?;
        add_item(&place.standing_for(parsed.as_ref().unwrap_or(place.value)), &mut conversation, toolbox)?;
        if let Some(history) = history {
            history.push(stored.cloned().unwrap_or_else(|| Item::new(place.value)));
        }
        Ok::<_, ApiError>(())
    };
    let previous = request.get("previous_response_id");
    if let Some(id) = previous.text()?.filter(|id| !id.is_empty()) {
        for item in &shelf.get(id).ok_or(ApiError::UnknownResponse(FORGOTTEN))?.history {
            add(&previous, Some(item))?;
        }
    }
    let input = request.get("input");
    match input.value {
        Value::String(text) => add(&input.standing_for(&json!({ "role": "user", "content": text })), None)?,
        Value::Array(_) | Value::Null => {
            let found = shelf.items(&HashSet::from_iter(input.items()?.filter_map(|item| reference(&item))));
            for item in input.items()? {
                let unknown = || item.get("id").error(format_args!("names no stored item; {FORGOTTEN}"));
                add(&item, reference(&item).map(|id| found.get(id).ok_or_else(unknown)).transpose()?)?;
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

/// The id that an `item_reference` names. Its `type` may be left out.
fn reference<'a>(item: &Field<'a>) -> Option<&'a str> {
    let is_bare = item.kind().is_none() && !item.get("role").is_given() && item.get("id").is_given();
    (is_bare || item.kind() == Some("item_reference")).then(|| item.value["id"].as_str().unwrap_or_default())
}

fn add_item(item: &Field, conversation: &mut Conversation, toolbox: &mut Toolbox) -> Result<(), ApiError> {
    let messages = &mut conversation.messages;
    match item.kind() {
        None | Some("message") => add_message(item, messages)?,
        Some("reasoning") => {
            let text = reasoning(item)?;
            if !text.is_empty() {
                // Codex keeps the start of an answer that failed. The next prompt showed that as a turn of its own.
                let turn = content::open_turn(messages);
                if !turn.reasoning.is_empty() && turn.calls.is_empty() {
                    messages.push(Message::Assistant(Turn::default()));
                }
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
        Some(_) => {
            if let Some(tool) = client_tools::called_by(item) {
                let call = Call {
                    id: item.get("call_id").string()?,
                    name: tool.kind.clone(),
                    arguments: tool.arguments(item)?,
                };
                content::open_turn(messages).calls.push(call);
            } else {
                // Such as another agent's message, or what a hosted tool of another server found.
                let mut said = Content::default();
                said.is_from_tools = true;
                gather(item, &mut said)?;
                messages.extend((!said.text.is_empty()).then_some(Message::User(said)));
            }
        }
    }
    Ok(())
}

/// Finds the text and the images of an item or a part of any type.
fn gather(field: &Field, said: &mut Content) -> Result<(), ApiError> {
    match field.value {
        Value::String(text) => said.append(text.clone().into()),
        Value::Array(_) => field.items()?.try_for_each(|each| gather(&each, said))?,
        Value::Object(_) if image::is_image(field) => said.append(content::said_part(field)?),
        Value::Object(_) => {
            for key in ["text", "message", "content", "summary", "output", "outputs", "results", "logs"] {
                gather(&field.get(key), said)?;
            }
            if let Some(text) = field.value["encrypted_content"].as_str() {
                let is_readable = !text.starts_with(CIPHERTEXT);
                said.append(if is_readable { text.into() } else { note("another server's encrypted text") }.into());
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
    Ok(())
}

/// The result of a tool that has a type of its own.
fn outcome(item: &Field) -> Result<Content, ApiError> {
    let output = item.get("output");
    if image::is_image(&output) {
        return content::said_part(&output);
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
        Some("assistant") => content::append(&mut content::open_turn(messages).text, &content::earlier(&body)?),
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

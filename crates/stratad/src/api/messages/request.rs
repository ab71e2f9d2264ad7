//! A Messages request as a conversation.

use serde_json::Value;
use strata_core::chat::{Call, Content, Conversation, Message, Tool, ToolChoice};

use super::deferred::Deferred;
use crate::api::field::Field;
use crate::api::{MESSAGES, client_tools, content, foreign, hints, tools};
use crate::error::ApiError;

pub fn conversation(request: &Field) -> Result<Conversation, ApiError> {
    foreign::refuse(request, MESSAGES)?;
    let mut conversation = hints::conversation(request)?;
    // In this API a model reasons only when asked to, and scripts take the first block for the text.
    let thinking = &mut conversation.thinking;
    thinking.enabled = thinking.enabled.or(Some(thinking.effort.is_some() || thinking.budget_tokens.is_some()));

    let mut deferred = read_tools(&request.get("tools"), &mut conversation.tools)?;
    let messages = request.get("messages");
    for each in messages.items()? {
        add_message(&each, &mut conversation.messages, &mut deferred)?;
    }
    conversation.prefill = content::take_prefill(&mut conversation.messages);
    if conversation.messages.is_empty() {
        return Err(messages.error("must hold at least one message from the user"));
    }
    conversation.messages.splice(0..0, content::system(request)?);

    let field = request.get("tool_choice");
    let choice = match field.kind() {
        _ if field.object()?.is_none() => ToolChoice::Auto,
        Some("auto") => ToolChoice::Auto,
        Some("any") => ToolChoice::Required,
        Some("none") => ToolChoice::None,
        Some("tool") => ToolChoice::Named(tools::name(&field.get("name"))?),
        _ => return Err(field.get("type").must_be("\"auto\", \"any\", \"none\" or \"tool\"")),
    };
    deferred.finish(&mut conversation, &choice);
    tools::choose(&mut conversation, choice, request)?;
    conversation.single_call |= field.get("disable_parallel_tool_use").is_on()?;
    Ok(conversation)
}

fn read_tools(list: &Field, listed: &mut Vec<Tool>) -> Result<Deferred, ApiError> {
    // This server runs no search of its own, so nothing would ever refer to the others.
    let is_hosted_search = |tool: Field| tool.kind().is_some_and(|kind| kind.starts_with("tool_search_tool"));
    let may_defer = !list.items()?.any(is_hosted_search);
    let mut deferred = Deferred::default();
    for each in list.items()? {
        let tool = match each.kind() {
            None | Some("custom") => Some(tools::function(&each, "input_schema")?),
            Some("function") => {
                return Err(each.error("is in OpenAI's form; give its `name` and `input_schema`, and no `type`"));
            }
            Some(_) => client_tools::anthropic(&each)?,
        };
        match tool {
            Some(tool) if may_defer && each.get("defer_loading").is_on()? => deferred.add(tool),
            tool => listed.extend(tool),
        }
    }
    Ok(deferred)
}

fn add_message(field: &Field, messages: &mut Vec<Message>, deferred: &mut Deferred) -> Result<(), ApiError> {
    let role = field.get("role");
    let body = field.get("content");
    match (role.value.as_str(), body.value) {
        (Some("system" | "developer"), _) => messages.push(Message::System(content::text(&body)?)),
        (Some("user"), Value::Array(blocks)) if !blocks.is_empty() => add_user_blocks(&body, messages, deferred)?,
        (Some("user"), _) => messages.push(Message::User(content::said(&body)?)),
        (Some("assistant"), Value::Array(_)) => add_assistant_blocks(&body, messages)?,
        (Some("assistant"), _) => content::append(&mut content::open_turn(messages).text, &content::text(&body)?),
        _ => return Err(role.must_be("\"user\", \"assistant\" or \"system\"")),
    }
    Ok(())
}

/// Results come first, because templates want them straight after their calls.
fn add_user_blocks(blocks: &Field, messages: &mut Vec<Message>, deferred: &mut Deferred) -> Result<(), ApiError> {
    let mut said: Option<Content> = None;
    for block in blocks.items()? {
        if block.kind() == Some("tool_result") {
            let label = if block.get("is_error").is_on()? { "Error: " } else { "" };
            let content = deferred.result(&block.get("content"))?.labelled(label);
            messages.push(Message::ToolResult { call_id: block.get("tool_use_id").string()?, content });
        } else {
            said.get_or_insert_default().append(content::said_part(&block)?);
        }
    }
    if let Some(mut said) = said {
        // Claude Code puts a PDF that a tool has read beside the tool's result.
        said.is_from_tools = blocks.items()?.any(|block| block.kind() == Some("tool_result"));
        messages.push(Message::User(said));
    }
    Ok(())
}

fn add_assistant_blocks(blocks: &Field, messages: &mut Vec<Message>) -> Result<(), ApiError> {
    let turn = content::open_turn(messages);
    for block in blocks.items()? {
        match block.kind() {
            Some("thinking") => content::append(&mut turn.reasoning, &block.get("thinking").string()?),
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                let arguments = content::arguments(&block.get("input"))?;
                turn.calls.push(Call { id: block.get("id").string()?, name: block.get("name").string()?, arguments });
            }
            _ => content::append(&mut turn.text, &content::earlier_part(&block)?),
        }
    }
    Ok(())
}

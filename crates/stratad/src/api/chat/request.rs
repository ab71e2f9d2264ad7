//! A Chat Completions request as a conversation.

use strata_core::chat::{Call, Conversation, Message, Tool, Turn};

use crate::api::field::Field;
use crate::api::{CHAT, client_tools, content, foreign, hints, tools};
use crate::error::ApiError;

pub fn conversation(request: &Field) -> Result<Conversation, ApiError> {
    foreign::refuse(request, CHAT)?;
    let mut conversation = hints::conversation(request)?;
    let messages = request.get("messages");
    conversation.messages = messages.items()?.map(|each| message(&each)).collect::<Result<_, _>>()?;
    // DeepSeek's and Mistral's APIs mark the message itself.
    let last = messages.value.as_array().and_then(|all| all.last());
    let is_prefix = last.is_some_and(|last| last["prefix"] == true);
    if request.get("continue_final_message").is_on()? || is_prefix {
        conversation.prefill = content::take_prefill(&mut conversation.messages);
    }
    if conversation.messages.is_empty() {
        return Err(messages.error("must hold at least one message"));
    }
    conversation.messages.splice(0..0, content::system(request)?);
    for each in request.get("tools").items()? {
        conversation.tools.extend(tool(&each)?);
    }
    tools::choose_as_openai(&mut conversation, request, |tool| tools::name(&tool.get("function").get("name")))?;
    Ok(conversation)
}

fn message(field: &Field) -> Result<Message, ApiError> {
    let role = field.get("role");
    let body = field.get("content");
    match role.value.as_str() {
        Some("system" | "developer") => Ok(Message::System(content::text(&body)?)),
        Some("user") => Ok(Message::User(content::said(&body)?)),
        Some("tool" | "function") => {
            Ok(Message::ToolResult { call_id: field.get("tool_call_id").string()?, content: content::result(&body)? })
        }
        Some("assistant") => {
            let reasoning = field.any(&["reasoning_content", "reasoning"]).value.as_str().unwrap_or_default().into();
            let legacy = field.get("function_call").is_given().then(|| field.clone());
            let calls = field.get("tool_calls").items()?.chain(legacy).map(|each| call(&each));
            let calls = calls.collect::<Result<_, _>>()?;
            Ok(Message::Assistant(Turn { reasoning, text: content::earlier(&body)?, calls }))
        }
        _ => Err(role.must_be("\"system\", \"developer\", \"user\", \"assistant\" or \"tool\"")),
    }
}

pub fn call(field: &Field) -> Result<Call, ApiError> {
    let function = field.any(&["function", "custom", "function_call"]);
    let arguments = content::arguments(&function.any(&["arguments", "input"]))?;
    Ok(Call { id: field.get("id").string()?, name: function.get("name").string()?, arguments })
}

/// `None` for a hosted tool.
pub fn tool(field: &Field) -> Result<Option<Tool>, ApiError> {
    match field.kind() {
        None | Some("function") => tools::function(&field.get("function"), "parameters").map(Some),
        Some("custom") => Err(field.error("is a custom tool, which only /v1/responses takes")),
        Some(_) if client_tools::is_one(field) => {
            Err(field.error("is a tool for the client to run, which this API takes only as a function"))
        }
        Some(_) => Ok(None),
    }
}

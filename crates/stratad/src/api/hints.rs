//! The hints on reasoning and format that every chat dialect may carry.

use strata_core::chat::{Conversation, Effort, Message, Thinking};

use super::field::Field;
use super::tools;
use crate::error::ApiError;
use crate::setup::Model;

/// Starts a conversation with the template's options, and the format and reasoning hints of every dialect.
/// No hint is refused.
pub fn conversation(request: &Field) -> Result<Conversation, ApiError> {
    let template_kwargs = request.get("chat_template_kwargs").object()?.cloned().unwrap_or_default();
    if let Some(key) = ["messages", "tools"].into_iter().find(|&key| template_kwargs.contains_key(key)) {
        return Err(request
            .get("chat_template_kwargs")
            .get(key)
            .error("would replace the request's own; leave it out"));
    }
    let hints = request.value;
    let efforts = [&hints["reasoning_effort"], &hints["reasoning"]["effort"], &hints["output_config"]["effort"]];
    let names = ["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget", "thinking_budget"];
    let nested = [&hints["thinking"]["budget_tokens"], &hints["reasoning"]["max_tokens"]];
    let mut budgets = names.map(|name| &hints[name]).into_iter().chain(nested);
    let switch = hints["thinking"]["type"].as_str().map(|kind| kind != "disabled");
    let thinking = Thinking {
        enabled: switch.or(hints["enable_thinking"].as_bool()).or(hints["reasoning"]["enabled"].as_bool()),
        effort: efforts.into_iter().find_map(|effort| Effort::parse(effort.as_str()?)),
        budget_tokens: budgets.find_map(|budget| budget.as_u64()?.try_into().ok()),
    };
    let format = tools::format(request)?;
    let single_call = request.get("parallel_tool_calls").flag()? == Some(false);
    let withdraws_tools = request.get("tools").value.as_array().is_some_and(Vec::is_empty);
    Ok(Conversation { thinking, template_kwargs, format, single_call, withdraws_tools, ..Conversation::default() })
}

/// The conversation with the config's defaults.
pub fn with_defaults(conversation: &Conversation, model: &Model) -> Conversation {
    let mut conversation = conversation.clone();
    let defaults = &model.defaults;
    if !defaults.system.is_empty() && !matches!(conversation.messages.first(), Some(Message::System(_))) {
        conversation.messages.insert(0, Message::System(defaults.system.clone()));
    }
    let Thinking { enabled, effort, budget_tokens } = conversation.thinking;
    let has_hints = enabled.is_some() || effort.is_some() || budget_tokens.is_some();
    for (name, value) in &defaults.template_kwargs {
        // A variable would outrank the request's own hint.
        if !(has_hints && ["enable_thinking", "thinking", "reasoning_effort"].contains(&name.as_str())) {
            conversation.template_kwargs.entry(name).or_insert_with(|| value.clone());
        }
    }
    let Thinking { enabled, effort, budget_tokens } = &mut conversation.thinking;
    if effort.is_none() && budget_tokens.is_none() {
        let default = defaults.reasoning_effort.as_deref().and_then(Effort::parse);
        *effort = default.filter(|&default| default != Effort::None || *enabled != Some(true));
    }
    *budget_tokens = budget_tokens.or(defaults.reasoning_budget_tokens);
    conversation
}

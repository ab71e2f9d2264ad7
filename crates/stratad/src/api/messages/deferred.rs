//! Tools with `defer_loading`, which the model sees only once a tool's result has referred to them.
//!
//! They are described in that result. In the list at the prompt's start, each would cost the whole prefix cache.

use std::collections::HashMap;

use strata_core::chat::{Content, Conversation, Message, Tool, ToolChoice};

use crate::api::content;
use crate::api::field::Field;
use crate::error::ApiError;

#[derive(Default)]
pub struct Deferred {
    waiting: HashMap<String, Tool>,
    described: Vec<Tool>,
}

impl Deferred {
    pub fn add(&mut self, tool: Tool) {
        self.waiting.insert(tool.name.clone(), tool);
    }

    /// A tool's result, which may refer to other tools.
    pub fn result(&mut self, content: &Field) -> Result<Content, ApiError> {
        let is_reference = |part: &Field| part.kind() == Some("tool_reference");
        if !content.value.is_array() || !content.items()?.any(|part| is_reference(&part)) {
            return content::result(content);
        }
        let mut all = Content::default();
        for part in content.items()? {
            all.append(if is_reference(&part) {
                self.describe(&part.get("tool_name").string()?)
            } else {
                content::said_part(&part)?
            });
        }
        Ok(all)
    }

    fn describe(&mut self, name: &str) -> Content {
        let Some(tool) = self.waiting.remove(name) else { return format!("Found the tool {name}.").into() };
        let text = format!("This tool can now be called: {}", tool.definition());
        self.described.push(tool);
        text.into()
    }

    /// Adds the tools that may be called. One whose description is no longer in the history joins the list.
    pub fn finish(mut self, conversation: &mut Conversation, choice: &ToolChoice) {
        let mut needed = Vec::new();
        for message in &conversation.messages {
            if let Message::Assistant(turn) = message {
                needed.extend(turn.calls.iter().map(|call| &call.name));
            }
        }
        if let ToolChoice::Named(name) = choice {
            needed.push(name);
        }
        conversation.tools.extend(needed.into_iter().filter_map(|name| self.waiting.remove(name)));
        // Without a list, a template would not tell how to call.
        if !conversation.tools.is_empty() {
            conversation.unlisted_tools = self.described.iter().map(|tool| tool.name.clone()).collect();
        }
        conversation.tools.extend(self.described);
    }
}

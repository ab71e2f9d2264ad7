//! The tools that recent conversations had.
//!
//! To have a history summarized, Codex sends it again with an empty list of tools. Templates put the tools first, so
//! without them none of that history would be cached. They stay in the prompt instead, and cannot be called.

use std::collections::VecDeque;
use std::sync::Mutex;

use sha2::{Digest, Sha256};

use super::{Conversation, Message, Tool, ToolChoice};

const KEPT_CONVERSATIONS: usize = 32;

/// The latest first.
#[derive(Default)]
pub(super) struct RecentTools(Mutex<VecDeque<Entry>>);

struct Entry {
    opening: [u8; 32],
    messages: usize,
    tools: Vec<Tool>,
}

impl RecentTools {
    /// For a conversation that fits the context, which bounds what is kept.
    pub fn record(&self, conversation: &Conversation) {
        if conversation.tools.is_empty() || conversation.withdraws_tools {
            return;
        }
        let opening = opening(conversation);
        let mut entries = self.0.lock().expect("no holder panics");
        entries.retain(|entry| entry.opening != opening);
        entries.push_front(Entry { opening, messages: conversation.messages.len(), tools: conversation.tools.clone() });
        entries.truncate(KEPT_CONVERSATIONS);
    }

    /// The conversation with its earlier tools, if it goes on from a recent one and has withdrawn them.
    pub fn restore(&self, conversation: &Conversation) -> Option<Conversation> {
        if !conversation.withdraws_tools || !conversation.tools.is_empty() {
            return None;
        }
        let opening = opening(conversation);
        let entries = self.0.lock().expect("no holder panics");
        let entry = entries.iter().find(|entry| entry.opening == opening)?;
        if conversation.messages.len() <= entry.messages {
            return None;
        }
        Some(Conversation { tools: entry.tools.clone(), tool_choice: ToolChoice::None, ..conversation.clone() })
    }
}

/// A digest of the scope, and of the texts before the model's first turn.
fn opening(conversation: &Conversation) -> [u8; 32] {
    let mut digest = Sha256::new().chain_update(&conversation.cache_scope);
    for message in &conversation.messages {
        match message {
            Message::System(text) => digest.update(Sha256::digest(text)),
            Message::User(content) => digest.update(Sha256::digest(&content.text)),
            Message::Assistant(_) | Message::ToolResult { .. } => break,
        }
    }
    digest.finalize().into()
}

//! Drops the oldest messages of a conversation that has outgrown the context, for clients that ask for that.

use super::{ChatModel, Conversation, Error, Interest, Message};

impl ChatModel {
    /// The conversation from the earliest cut after which it takes at most `max_tokens`, or else from the last.
    pub fn truncate(
        &self,
        conversation: Conversation,
        max_tokens: usize,
        context: usize,
        interest: &Interest,
    ) -> Result<Conversation, Error> {
        let fits = |conversation: &Conversation| match self.count(conversation, context, interest) {
            Ok(tokens) => Ok(tokens <= max_tokens),
            Err(Error::TooLong { .. }) => Ok(false),
            Err(other) => Err(other),
        };
        if fits(&conversation)? {
            return Ok(conversation);
        }
        let cuts = cuts(&conversation.messages, context);
        let first = cuts.partition_point(|&cut| fits(&from_cut(&conversation, cut)).is_ok_and(|fits| !fits));
        Ok(cuts.get(first).or(cuts.last()).map_or(conversation.clone(), |&cut| from_cut(&conversation, cut)))
    }
}

/// Each new cut costs the whole prefix cache. So they lie at least `step_bytes` apart, counted from the start, and
/// later turns come to the same one. The last is as late as can be. No result is parted from its call.
fn cuts(messages: &[Message], step_bytes: usize) -> Vec<usize> {
    let is_start = |message: &Message| matches!(message, Message::User(_) | Message::Assistant(_));
    let mut cuts = Vec::new();
    let mut bytes = 0;
    for (place, message) in messages.iter().enumerate() {
        if bytes >= step_bytes && is_start(message) {
            cuts.push(place);
            bytes = 0;
        }
        bytes += match message {
            Message::System(_) => 0,
            Message::User(content) | Message::ToolResult { content, .. } => content.text.len(),
            Message::Assistant(turn) => {
                let arguments = turn.calls.iter().flat_map(|call| call.arguments.values());
                turn.text.len() + arguments.map(|value| value.to_string().len()).sum::<usize>()
            }
        };
    }
    cuts.extend(messages.iter().rposition(is_start));
    cuts
}

/// The leading system messages stay, and so does the user's last, which has the task.
fn from_cut(conversation: &Conversation, cut: usize) -> Conversation {
    let messages = &conversation.messages;
    let leading = messages.iter().take_while(|message| matches!(message, Message::System(_))).count();
    let task = messages.iter().rposition(|message| matches!(message, Message::User(_)));
    let mut shorter = conversation.clone();
    let mut places = 0..;
    shorter
        .messages
        .retain(|_| places.next().is_some_and(|place| place < leading || place >= cut || Some(place) == task));
    shorter
}

//! A schema, on the input's first line, and an answer to check against it, on the second.

use serde_json::Value;
use strata_core::chat::{Conversation, Event, Interest, Message, Tool, ToolChoice, ToolInput};

use crate::output::MODELS;

pub fn read(input: &[u8]) {
    let input = String::from_utf8_lossy(input);
    let (schema, answer) = input.split_once('\n').unwrap_or((&input, "{}"));
    let Ok(schema @ Value::Object(_)) = serde_json::from_str(schema) else { return };
    let interest = Interest::default();
    let plain = Conversation { messages: vec![Message::User(String::new().into())], ..Conversation::default() };

    let tool = Tool { name: "f".into(), description: None, input: ToolInput::Json(schema.clone()), strict: false };
    let forced = Conversation { tools: vec![tool], tool_choice: ToolChoice::Required, ..plain.clone() };
    for model in &MODELS[..2] {
        assert!(
            model.prompt(&forced, usize::MAX >> 8, &interest).is_ok(),
            "a tool that is not strict failed a request"
        );
    }
    if let Ok(mut prompt) = MODELS[1].prompt(&Conversation { format: Some(schema), ..plain }, 4096, &interest) {
        for claim in prompt.promises.follow(&[Event::Text(answer.into())], true) {
            let _either_way = claim.check(&interest);
        }
    }
}

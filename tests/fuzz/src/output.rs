//! A model's answer. The input's first byte chooses the call syntax and the request's options.

use std::sync::LazyLock;

use serde_json::{Value, json};
use strata_core::chat::{ChatModel, Conversation, Event, Interest, Message, Tool, ToolInput};
use strata_core::model;
use strata_core::protocol::engine::Token;

/// Each holds what tells a syntax, and leaves the model in its reasoning, free to start it, or in its answer.
const TEMPLATES: [&str; 8] = [
    "{{ messages }}<function=<parameter=<think>",
    r#"{{ messages }}<think><tool_call>"arguments""#,
    "{{ messages }}<|tool_call|>",
    r#"{{ messages }}<|start_header_id|>"parameters""#,
    "{{ messages }}<|tool_list_start|>",
    include_str!("../../fixtures/templates/gemma.jinja"),
    include_str!("../../fixtures/templates/glm.jinja"),
    include_str!("../../fixtures/templates/harmony.jinja"),
];

pub static MODELS: LazyLock<[ChatModel; 8]> = LazyLock::new(|| {
    let header = model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/models/llama/model.gguf").as_ref());
    TEMPLATES.map(|template| ChatModel::load(header.as_ref().unwrap(), Some(template)).unwrap())
});

static BYTE_TOKENS: LazyLock<[Token; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| (0..).find(|&token| MODELS[0].tokenizer.bytes(token) == [byte as u8]).unwrap())
});

pub fn read(input: &[u8]) {
    let Some((&options, answer)) = input.split_first() else { return };
    let bytewise = events(options, answer.iter().map(|&byte| BYTE_TOKENS[usize::from(byte)]));
    let tokenizer = &MODELS[0].tokenizer;
    let merged = tokenizer.encode_literally(&String::from_utf8_lossy(answer));
    // Tokenizing normalizes, which may change the text.
    if merged.iter().flat_map(|&token| tokenizer.bytes(token)).eq(answer) {
        assert_eq!(events(options, merged), bytewise, "the events depend on the tokens");
    }
    for call in bytewise.windows(3) {
        if let [Event::Call(name), Event::Arguments(text), Event::CallEnd] = call {
            // Values may be nested more deeply than serde_json follows them.
            let is_object = serde_json::from_str::<Value>(text)
                .map_or_else(|error| error.to_string().starts_with("recursion"), |value| value.is_object());
            assert!(name == "patch" || is_object, "a whole call has the arguments {text:?}");
        }
    }
}

/// With neighbours of one kind joined.
fn events(options: u8, tokens: impl IntoIterator<Item = Token>) -> Vec<Event> {
    let model = &MODELS[usize::from(options & 3 | options >> 3 & 4)];
    let single_call = options & 4 > 0;
    let has_stops = options & 8 > 0;
    let is_cut = options & 16 > 0;
    let conversation = Conversation {
        messages: vec![Message::User(String::new().into())],
        tools: tools(),
        single_call,
        ..Conversation::default()
    };
    let mut parser = model.prompt(&conversation, 4096, &Interest::default()).unwrap().parser;
    if has_stops {
        parser.stop_at(&["abab".into(), "é<".into()]);
    }
    let mut events: Vec<_> = tokens.into_iter().flat_map(|token| parser.push(token, &model.tokenizer)).collect();
    events.extend(parser.finish(is_cut));
    events.dedup_by(|next, kept| match (next, kept) {
        (Event::Text(more), Event::Text(text))
        | (Event::Reasoning(more), Event::Reasoning(text))
        | (Event::Arguments(more), Event::Arguments(text)) => {
            text.push_str(more);
            true
        }
        _ => false,
    });
    events
}

fn tools() -> Vec<Tool> {
    let schema = json!({ "properties": {
        "s": { "type": "string" },
        "n": { "type": "integer" },
        "o": { "type": ["string", "null"] },
        "l": { "type": "array", "items": { "$ref": "#" } },
    }});
    let inputs = [("edit", ToolInput::Json(schema)), ("patch", ToolInput::Text { grammar: None })];
    inputs.map(|(name, input)| Tool { name: name.into(), description: None, input, strict: false }).into()
}

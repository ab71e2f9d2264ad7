//! Message content, which is a string or a list of parts in every dialect.

use serde_json::{Map, Value};
use strata_core::chat::{Call, Content, Conversation, Message, Turn, note};

use super::field::Field;
use super::image;
use crate::error::ApiError;

/// Claude Code's first line of system text. It changes with every request, so no prefix would ever be reused.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
const MEDIA: [&str; 9] =
    ["audio", "audio_url", "input_audio", "video", "video_url", "input_video", "file", "input_file", "document"];

pub fn text(content: &Field) -> Result<String, ApiError> {
    match content.value {
        Value::Null | Value::String(_) => content.string(),
        Value::Array(_) => content.items()?.try_fold(String::new(), |all, each| Ok(joined(all, &part(&each)?))),
        _ => Err(content.must_be("a string or a list of parts")),
    }
}

/// What a user said, which may hold images.
pub fn said(content: &Field) -> Result<Content, ApiError> {
    if !content.value.is_array() {
        return text(content).map(Content::from);
    }
    let mut all = Content::default();
    for part in content.items()? {
        all.append(said_part(&part)?);
    }
    Ok(all)
}

/// A part that cannot be read becomes a note.
pub fn said_part(field: &Field) -> Result<Content, ApiError> {
    let source = field.get("source");
    let (read, what) = match field.kind() {
        _ if image::is_image(field) => (image::read(field).map(Content::from), "an image"),
        Some("document") if source.kind() == Some("content") => return said(&source.get("content")),
        Some(kind) if kind.contains("audio") => (part(field).map(Content::from), "a recording"),
        Some(kind) if kind.contains("video") => (part(field).map(Content::from), "a video"),
        Some(kind) if MEDIA.contains(&kind) => (part(field).map(Content::from), "a document"),
        _ => return part(field).map(Content::from),
    };
    match read {
        Err(ApiError::Invalid { message, param, .. }) => {
            let mut noted = Content::from(note(what));
            noted.unreadable = Some((param.unwrap_or_default(), message));
            Ok(noted)
        }
        read => read,
    }
}

/// The text of an earlier turn, in which only text can be shown.
pub fn earlier(content: &Field) -> Result<String, ApiError> {
    if !content.value.is_array() {
        return text(content);
    }
    content.items()?.try_fold(String::new(), |all, each| Ok(joined(all, &earlier_part(&each)?)))
}

pub fn earlier_part(part: &Field) -> Result<String, ApiError> {
    if image::is_image(part) { Ok(note("an image")) } else { Ok(said_part(part)?.text) }
}

/// The user can still take back a part of the newest message, so there a note is no answer.
pub fn refuse_unreadable(conversation: &Conversation) -> Result<(), ApiError> {
    let newest = conversation.newest().map(|place| &conversation.messages[place]);
    let Some(Message::User(Content { unreadable: Some((param, message)), .. })) = newest else { return Ok(()) };
    Err(ApiError::invalid_field(param, "is neither text nor an image that can be read").quoting(message))
}

/// A tool's result. Scripts often pass the tool's JSON as it is.
pub fn result(content: &Field) -> Result<Content, ApiError> {
    let is_part = |item: &Value| item["type"].is_string() || item["text"].is_string();
    match content.value {
        Value::Null | Value::String(_) => said(content),
        Value::Array(items) if items.iter().all(is_part) => said(content),
        json => Ok(json.to_string().into()),
    }
}

pub fn part(part: &Field) -> Result<String, ApiError> {
    let source = part.get("source");
    match part.kind() {
        Some("text" | "input_text" | "output_text" | "summary_text" | "reasoning_text") => part.get("text").string(),
        Some("refusal") => part.get("refusal").string(),
        Some("document") if source.kind() == Some("text") => source.get("data").string(),
        Some("document") if source.kind() == Some("content") => text(&source.get("content")),
        _ if image::is_image(part) => {
            Err(part.error("is an image, which only a user's message or a tool's result may hold"))
        }
        Some(kind) if MEDIA.contains(&kind) => {
            Err(part.error(format_args!("is `{kind}`, and this server reads only text and images")))
        }
        // A kind of part that is newer than this server still reaches the model.
        Some(_) => Ok(part.value.to_string()),
        None => {
            let text = part.value.as_str().or(part.value["text"].as_str());
            text.map(String::from).ok_or_else(|| part.must_be("a part with a `type`"))
        }
    }
}

/// Parts are joined by a line break.
pub fn joined(all: String, part: &str) -> String {
    let gap = if all.is_empty() || part.is_empty() { "" } else { "\n" };
    all + gap + part
}

pub fn append(all: &mut String, part: &str) {
    *all = joined(std::mem::take(all), part);
}

/// A past call's arguments, as an object or as JSON in a string.
pub fn arguments(field: &Field) -> Result<Map<String, Value>, ApiError> {
    Ok(match field.value {
        Value::Null => Map::new(),
        Value::Object(arguments) => arguments.clone(),
        Value::String(text) => {
            field.count_values_in(text)?;
            Call::parse_arguments(text)
        }
        other => Call::parse_arguments(&other.to_string()),
    })
}

/// The system prompt beside the messages, under either API's name for it.
pub fn system(request: &Field) -> Result<Option<Message>, ApiError> {
    let text = joined(text(&request.get("system"))?, &text(&request.get("instructions"))?);
    let text: String = text.split_inclusive('\n').filter(|line| !line.starts_with(BILLING_HEADER)).collect();
    Ok((!text.is_empty()).then_some(Message::System(text)))
}

/// The assistant's turn at the end of `messages`, which is started if there is none.
pub fn open_turn(messages: &mut Vec<Message>) -> &mut Turn {
    if !matches!(messages.last(), Some(Message::Assistant(_))) {
        messages.push(Message::Assistant(Turn::default()));
    }
    let Some(Message::Assistant(turn)) = messages.last_mut() else { unreachable!("just pushed") };
    turn
}

/// Takes a last message of the assistant's that holds only text, for the model to continue.
pub fn take_prefill(messages: &mut Vec<Message>) -> String {
    let is_text = |last: &mut Message| matches!(last, Message::Assistant(turn) if turn.calls.is_empty());
    match messages.pop_if(is_text) {
        Some(Message::Assistant(turn)) => turn.text,
        _ => String::new(),
    }
}

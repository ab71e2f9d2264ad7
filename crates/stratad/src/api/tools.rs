//! Tool definitions, the choice among them, and output formats.

use std::collections::HashSet;

use serde_json::{Value, json};
use strata_core::chat::{Conversation, Tool, ToolChoice, ToolInput};

use super::field::Field;
use crate::error::ApiError;

const MAX_NAME_BYTES: usize = 256;
/// Tools' schemas are part of the prompt, so the context bounds them. An output format's is not.
const MAX_SCHEMA_BYTES: usize = 1 << 20;

/// A function whose schema is under `schema_key`.
pub fn function(field: &Field, schema_key: &str) -> Result<Tool, ApiError> {
    let schema = field.get(schema_key).object()?.filter(|schema| !schema.is_empty());
    let schema = schema.map_or_else(|| json!({ "type": "object", "properties": {} }), |schema| schema.clone().into());
    named(field, ToolInput::Json(schema))
}

pub fn named(field: &Field, input: ToolInput) -> Result<Tool, ApiError> {
    let description = field.get("description").text()?.map(String::from);
    Ok(Tool { name: name(&field.get("name"))?, description, input, strict: field.get("strict").is_on()? })
}

/// A name that a model can write in every call syntax.
pub fn name(field: &Field) -> Result<String, ApiError> {
    let name = field.string()?;
    let is_odd = |character: char| character.is_control() || "<>".contains(character);
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(is_odd) || name.trim() != name {
        return Err(
            field.must_be(format_args!("a name of 1 to {MAX_NAME_BYTES} bytes without `<`, `>` or line breaks"))
        );
    }
    Ok(name)
}

/// Sets the tool choice. Hosted tools are left out of the conversation, so a call of one cannot be forced.
pub fn choose(conversation: &mut Conversation, choice: ToolChoice, request: &Field) -> Result<(), ApiError> {
    let field = request.get("tool_choice");
    let hosted = "this server runs no tool itself";
    match &choice {
        ToolChoice::Named(name) if !conversation.tools.iter().any(|tool| tool.name == *name) => {
            let problem = format!("is not among the `tools` that the client runs; {hosted}");
            let error = field.error(format_args!("names one that {problem}"));
            Err(error.quoting(format_args!("`tool_choice` names `{name}`, which {problem}")))
        }
        ToolChoice::Required if conversation.tools.is_empty() => {
            Err(field
                .error(format_args!("requires a tool call, but there are no `tools` that the client runs; {hosted}")))
        }
        _ => {
            conversation.tool_choice = choice;
            Ok(())
        }
    }
}

/// Reads OpenAI's `tool_choice`. `name_of` reads a reference to a function. Any other tool is named by its type.
pub fn choose_as_openai(
    conversation: &mut Conversation,
    request: &Field,
    name_of: impl Fn(&Field) -> Result<String, ApiError>,
) -> Result<(), ApiError> {
    let mode = |field: &Field| match field.text() {
        Ok(None | Some("auto")) => Ok(ToolChoice::Auto),
        Ok(Some("none")) => Ok(ToolChoice::None),
        Ok(Some("required" | "any")) => Ok(ToolChoice::Required),
        _ => Err(field.must_be("\"auto\", \"none\", \"required\" or a tool")),
    };
    let named = |tool: &Field| match tool.kind() {
        Some("function" | "custom") => name_of(tool),
        _ => tool.get("type").string(),
    };
    let field = request.get("tool_choice");
    let choice = match field.kind() {
        None => mode(&field)?,
        Some("auto" | "none" | "required" | "any") => mode(&field.get("type"))?,
        Some("allowed_tools") => {
            let allowed = if field.get("allowed_tools").is_given() { field.get("allowed_tools") } else { field };
            let names = allowed.get("tools").items()?.map(|tool| named(&tool)).collect::<Result<HashSet<_>, _>>()?;
            conversation.tools.retain(|tool| names.contains(&tool.name));
            mode(&allowed.get("mode"))?
        }
        Some(_) => ToolChoice::Named(named(&field)?),
    };
    choose(conversation, choice, request)
}

/// Where each API has the output format.
pub fn format_fields<'a>(request: &Field<'a>) -> [Field<'a>; 4] {
    let text = request.get("text").get("format");
    let config = request.get("output_config").get("format");
    [request.get("response_format"), text, config, request.get("output_format")]
}

/// The schema that the answer must follow, under any API's name for it.
pub fn format(request: &Field) -> Result<Option<Value>, ApiError> {
    let mut found = None;
    for field in format_fields(request) {
        let schema = schema_of(&field)?;
        if found.is_some() && schema.is_some() && found != schema {
            return Err(field.error("differs from another output format in this request; give only one"));
        }
        found = found.or(schema);
    }
    Ok(found)
}

pub fn schema_of(field: &Field) -> Result<Option<Value>, ApiError> {
    field.object()?;
    let schema =
        if field.get("json_schema").is_given() { field.get("json_schema") } else { field.clone() }.get("schema");
    if schema.value.to_string().len() > MAX_SCHEMA_BYTES {
        return Err(schema.error(format_args!("is over the limit of {MAX_SCHEMA_BYTES} bytes")));
    }
    let given = schema.object()?.map(|schema| Value::Object(schema.clone()));
    match field.kind() {
        _ if !field.is_given() => Ok(None),
        Some("text") => Ok(None),
        Some("json_object") => Ok(given.or_else(|| Some(json!({ "type": "object" })))),
        Some("json_schema") => given.map(Some).ok_or_else(|| schema.must_be("a JSON schema")),
        _ => Err(field.get("type").must_be("\"text\", \"json_object\" or \"json_schema\"")),
    }
}

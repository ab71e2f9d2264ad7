//! Tools that the client runs, and that a request names only by their type, because the APIs' own models know them.
//! Any other model needs a description and a schema. The parameters are those of Anthropic's and OpenAI's references.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Map, Value};
use strata_core::chat::{Tool, ToolInput};

use super::field::Field;
use super::{content, tools};
use crate::error::ApiError;

/// Fields of a declaration that the model should know of.
const SETTINGS: [&str; 7] = [
    "display_width_px",
    "display_height_px",
    "display_width",
    "display_height",
    "environment",
    "max_characters",
    "max_wait_seconds",
];

static KNOWN: LazyLock<Known> =
    LazyLock::new(|| serde_json::from_str(include_str!("client_tools.json")).expect("a file of ours"));

#[derive(Deserialize)]
struct Known {
    anthropic: Vec<ClientTool>,
    openai: Vec<ClientTool>,
}

#[derive(Deserialize)]
pub struct ClientTool {
    /// Without Anthropic's date.
    #[serde(rename = "type")]
    pub kind: String,
    description: String,
    parameters: Value,
    /// The type of a call's item in Responses, and its field for the arguments.
    #[serde(default)]
    pub item: String,
    #[serde(default)]
    pub field: String,
    /// The item's other fields.
    #[serde(default)]
    pub extras: Map<String, Value>,
    /// What clients require of the arguments even while there are none.
    #[serde(default)]
    blank: Map<String, Value>,
}

impl ClientTool {
    pub fn tool(&self, name: String, declaration: &Field) -> Result<Tool, ApiError> {
        let mut description = declaration.get("description").text()?.unwrap_or(&self.description).to_owned();
        for key in SETTINGS.into_iter().filter(|key| declaration.get(key).is_given()) {
            description += &format!("\n{key}: {}", declaration.value[key]);
        }
        let parameters =
            declaration.get("parameters").object()?.map_or(self.parameters.clone(), |own| own.clone().into());
        let strict = declaration.get("strict").is_on()?;
        Ok(Tool { name, description: Some(description), input: ToolInput::Json(parameters), strict })
    }

    /// A call's field, from the arguments that the model wrote. A parameter of the field's own name is the field.
    pub fn field_value(&self, arguments: &str) -> Value {
        let mut all: Map<_, _> = serde_json::from_str(arguments).unwrap_or_default();
        for (name, blank) in &self.blank {
            all.entry(name).or_insert(blank.clone());
        }
        if self.blank.contains_key(&self.field) { all[&self.field].take() } else { all.into() }
    }

    /// The reverse, for a past call.
    pub fn arguments(&self, item: &Field) -> Result<Map<String, Value>, ApiError> {
        let field = item.get(&self.field);
        if self.blank.contains_key(&self.field) {
            return Ok(Map::from_iter([(self.field.clone(), field.value.clone())]));
        }
        // SDKs sort the fields and add some. Undoing that lets the prompt start with what the model wrote.
        let mut sent = content::arguments(&field)?;
        let mut arguments = Map::new();
        for name in self.parameters["properties"].as_object().into_iter().flat_map(Map::keys) {
            arguments.extend(sent.shift_remove_entry(name));
        }
        arguments.extend(sent.into_iter().filter(|(name, _)| !self.blank.contains_key(name)));
        arguments.retain(|_, value| !value.is_null());
        Ok(arguments)
    }
}

fn find(among: &'static [ClientTool], declaration: &Field) -> Option<&'static ClientTool> {
    let kind = declaration.kind()?.trim_end_matches(|each: char| each.is_ascii_digit()).trim_end_matches('_');
    among.iter().find(|tool| tool.kind == kind)
}

pub fn is_one(declaration: &Field) -> bool {
    find(&KNOWN.anthropic, declaration).or(openai(declaration)).is_some()
}

/// `None` for a hosted tool.
pub fn anthropic(declaration: &Field) -> Result<Option<Tool>, ApiError> {
    if declaration
        .kind()
        .is_some_and(|kind| kind.starts_with("computer_toolset") || kind.starts_with("browser_toolset"))
    {
        return Err(declaration.error("is a toolset, whose members this server does not know; declare each as a tool"));
    }
    let Some(known) = find(&KNOWN.anthropic, declaration) else { return Ok(None) };
    known.tool(tools::name(&declaration.get("name"))?, declaration).map(Some)
}

/// `None` for a hosted tool, as a shell in a container and a search on the server are.
pub fn openai(declaration: &Field) -> Option<&'static ClientTool> {
    let is_hosted = match declaration.kind()? {
        "shell" => declaration.get("environment").kind().is_some_and(|place| place != "local"),
        "tool_search" => declaration.value["execution"] != "client",
        _ => false,
    };
    if is_hosted { None } else { find(&KNOWN.openai, declaration) }
}

/// The tool that a Responses item is a call of.
pub fn called_by(item: &Field) -> Option<&'static ClientTool> {
    let mut called = KNOWN.openai.iter().filter(|tool| item.kind() == Some(&tool.item));
    called.find(|tool| item.get(&tool.field).is_given() && item.value["execution"] != "server")
}

//! The ways in which models write tool calls.

use serde_json::{Value, json};

use super::Call;
use super::jinja::dumps;

pub(super) const THINK: &str = "<think>";
pub(super) const END_THINK: &str = "</think>";
pub(super) const CALL: &str = "<tool_call>";
pub(super) const END_CALL: &str = "</tool_call>";
pub(super) const FUNCTION: &str = "<function=";
pub(super) const END_FUNCTION: &str = "</function>";
pub(super) const PARAMETER: &str = "<parameter=";
pub(super) const END_PARAMETER: &str = "</parameter>";
pub(super) const GRANITE_CALL: &str = "<|tool_call|>";
pub(super) const LLAMA_CALL: &str = "<|python_tag|>";

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub(super) enum Syntax {
    /// `<tool_call><function=NAME><parameter=KEY>value</parameter></function></tool_call>`, a line each.
    Xml,
    /// `<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`.
    Hermes,
    /// `<|tool_call|>[{"name": NAME, "arguments": {...}}, ...]`.
    Granite,
    /// `{"name": NAME, "parameters": {...}}` as the whole answer.
    Llama3,
}

impl Syntax {
    pub fn of_template(source: &str) -> Option<Self> {
        let has = |text| source.contains(text);
        if has(FUNCTION) && has(PARAMETER) {
            Some(Self::Xml)
        } else if has(GRANITE_CALL) {
            Some(Self::Granite)
        } else if has(CALL) && (has(r#""arguments""#) || has(r#"\"arguments\""#)) {
            Some(Self::Hermes)
        } else if has("<|start_header_id|>") && has(r#""parameters""#) {
            Some(Self::Llama3)
        } else {
            None
        }
    }

    /// The texts that start a call. Models stray from their templates: Qwen may skip the outer tag, and Granite 3.1
    /// writes Hermes' tag.
    pub fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Xml => &[CALL, FUNCTION],
            Self::Hermes => &[CALL],
            Self::Granite => &[GRANITE_CALL, CALL],
            Self::Llama3 => &[LLAMA_CALL],
        }
    }

    pub fn arguments_key(self) -> &'static str {
        if self == Self::Llama3 { "parameters" } else { "arguments" }
    }

    /// Past calls as the model would have written them, for templates that leave them out.
    pub fn write(self, calls: &[Call]) -> String {
        let object = |call: &Call| json!({ "name": call.name, self.arguments_key(): call.arguments });
        let lines = |write: &dyn Fn(&Call) -> String| calls.iter().map(write).collect::<Vec<_>>().join("\n");
        match self {
            Self::Xml => lines(&|call| {
                let parameters: String = call.arguments.iter().map(xml_parameter).collect();
                format!("{CALL}\n{FUNCTION}{}>\n{parameters}{END_FUNCTION}\n{END_CALL}", call.name)
            }),
            Self::Hermes => lines(&|call| format!("{CALL}\n{}\n{END_CALL}", dumps(&object(call)))),
            // Shown its template's own tag, Granite 3.1 goes on to call without any.
            Self::Granite => format!("{CALL}{}", dumps(&calls.iter().map(object).collect())),
            Self::Llama3 => lines(&|call| dumps(&object(call))),
        }
    }

    /// Describes the tools to a model whose template does not.
    pub fn instructions(self, tools: &[Value]) -> String {
        let arguments = serde_json::Map::from_iter([("PARAMETER".into(), "VALUE".into())]);
        let example = self.write(&[Call { id: String::new(), name: "NAME".into(), arguments }]);
        let tools: Vec<_> = tools.iter().map(dumps).collect();
        format!("You can call these tools:\n{}\n\nTo call one, answer in this form:\n{example}", tools.join("\n"))
    }
}

fn xml_parameter((key, value): (&String, &Value)) -> String {
    let value = value.as_str().map_or_else(|| dumps(value), String::from);
    format!("{PARAMETER}{key}>\n{value}\n{END_PARAMETER}\n")
}

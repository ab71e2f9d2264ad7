//! The ways in which models write tool calls. Each is one file here.

mod granite;
mod hermes;
mod llama3;
mod xml;

pub(super) use granite::GRANITE;
pub(super) use hermes::HERMES;
pub(super) use llama3::LLAMA3;
use serde_json::{Map, Value, json};
pub(super) use xml::XML;

use super::Call;
use super::grammar::CallGrammar;
use super::jinja::dumps;
use super::output::CallMarkup;

pub(super) type Syntax = &'static dyn ToolSyntax;

/// The first that detects itself in a template is that template's.
pub(super) const SYNTAXES: [Syntax; 4] = [XML, GRANITE, HERMES, LLAMA3];
/// What a model is told to use if its template has none.
pub(super) const FALLBACK: Syntax = HERMES;

pub(super) trait ToolSyntax: std::fmt::Debug + Sync {
    fn detect(&self, template: &str) -> bool;
    /// Past calls as the model would have written them, for templates that leave them out.
    fn write(&self, calls: &[Call]) -> String;
    /// How calls must be written when a grammar holds the answer.
    fn grammar(&self) -> CallGrammar;
    /// What the output parser takes for a call, which is more than the grammar allows.
    fn parser(&self) -> CallMarkup;
    /// The text that starts every call, if banning it as a token is enough to prevent them.
    fn call_token(&self) -> Option<&'static str> {
        None
    }
}

/// Describes the tools to a model whose template does not.
pub(super) fn instructions(syntax: Syntax, tools: &[Value]) -> String {
    let arguments = Map::from_iter([("PARAMETER".into(), "VALUE".into())]);
    let example = syntax.write(&[Call { id: String::new(), name: "NAME".into(), arguments }]);
    let tools: Vec<_> = tools.iter().map(dumps).collect();
    format!("You can call these tools:\n{}\n\nTo call one, answer in this form:\n{example}", tools.join("\n"))
}

/// A model may write one of these although it has no tools.
pub(super) fn hidden_openers() -> Vec<&'static str> {
    SYNTAXES.iter().flat_map(|syntax| syntax.parser().hidden).copied().collect()
}

/// A call in a syntax that writes it as JSON.
fn json_call(call: &Call, arguments_key: &str) -> Value {
    json!({ "name": call.name, arguments_key: call.arguments })
}

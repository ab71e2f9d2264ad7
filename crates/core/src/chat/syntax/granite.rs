//! `<|tool_call|>[{"name": NAME, "arguments": {...}}, ...]`. Granite 3.1 also writes Hermes' tag, or none.

use super::xml::CALL;
use super::{Syntax, ToolSyntax, XML, json_call};
use crate::chat::Call;
use crate::chat::grammar::{CallGrammar, JsonBody, Opener};
use crate::chat::jinja::dumps;
use crate::chat::output::{CallMarkup, Untagged};

const OWN_CALL: &str = "<|tool_call|>";

pub const GRANITE: Syntax = &Granite;

#[derive(Debug)]
struct Granite;

impl ToolSyntax for Granite {
    fn detect(&self, template: &str) -> bool {
        template.contains(OWN_CALL)
    }

    /// Shown its template's own tag, Granite 3.1 goes on to call without any.
    fn write(&self, calls: &[Call]) -> String {
        format!("{CALL}{}", dumps(&calls.iter().map(|call| json_call(call, "arguments")).collect()))
    }

    fn grammar(&self) -> CallGrammar {
        CallGrammar {
            openers: &[
                Opener { marker: OWN_CALL, lead: "[{", is_usual: true },
                Opener { marker: CALL, lead: "[{", is_usual: true },
            ],
            untagged: false,
            between: Some(", {"),
            end: "]",
            body: &JsonBody { arguments_key: "arguments" },
        }
    }

    fn parser(&self) -> CallMarkup {
        CallMarkup { openers: &[OWN_CALL, CALL], hidden: &[OWN_CALL], untagged: Untagged::Tolerated, ..XML.parser() }
    }
}

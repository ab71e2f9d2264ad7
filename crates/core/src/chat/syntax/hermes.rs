//! `<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`, a line each.

use super::xml::{CALL, END_CALL};
use super::{Syntax, ToolSyntax, XML, json_call};
use crate::chat::Call;
use crate::chat::grammar::{CallGrammar, JsonBody, Opener};
use crate::chat::jinja::dumps;
use crate::chat::output::CallMarkup;

pub const HERMES: Syntax = &Hermes;

#[derive(Debug)]
struct Hermes;

impl ToolSyntax for Hermes {
    fn detect(&self, template: &str) -> bool {
        template.contains(CALL) && (template.contains(r#""arguments""#) || template.contains(r#"\"arguments\""#))
    }

    fn write(&self, calls: &[Call]) -> String {
        let write = |call| format!("{CALL}\n{}\n{END_CALL}", dumps(&json_call(call, "arguments")));
        Vec::from_iter(calls.iter().map(write)).join("\n")
    }

    fn grammar(&self) -> CallGrammar {
        CallGrammar {
            openers: &[Opener { marker: CALL, lead: "\n{", is_usual: true }],
            untagged: false,
            between: Some("\n</tool_call>\n<tool_call>\n{"),
            end: "\n</tool_call>",
            body: &JsonBody { arguments_key: "arguments" },
        }
    }

    fn parser(&self) -> CallMarkup {
        CallMarkup { openers: &[CALL], ..XML.parser() }
    }

    fn call_token(&self) -> Option<&'static str> {
        Some(CALL)
    }
}

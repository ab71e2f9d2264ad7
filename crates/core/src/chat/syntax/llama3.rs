//! `{"name": NAME, "parameters": {...}}` as the whole answer, perhaps after `<|python_tag|>`.

use super::{Syntax, ToolSyntax, XML, json_call};
use crate::chat::Call;
use crate::chat::grammar::{CallGrammar, JsonBody, Opener};
use crate::chat::jinja::dumps;
use crate::chat::output::{CallMarkup, Untagged};

const CALL: &str = "<|python_tag|>";

pub const LLAMA3: Syntax = &Llama3;

#[derive(Debug)]
struct Llama3;

impl ToolSyntax for Llama3 {
    fn detect(&self, template: &str) -> bool {
        template.contains("<|start_header_id|>") && template.contains(r#""parameters""#)
    }

    fn write(&self, calls: &[Call]) -> String {
        Vec::from_iter(calls.iter().map(|call| dumps(&json_call(call, "parameters")))).join("\n")
    }

    fn grammar(&self) -> CallGrammar {
        CallGrammar {
            openers: &[Opener { marker: CALL, lead: "{", is_usual: true }],
            untagged: true,
            between: None,
            end: "",
            body: &JsonBody { arguments_key: "parameters" },
        }
    }

    fn parser(&self) -> CallMarkup {
        CallMarkup { openers: &[CALL], hidden: &[CALL], untagged: Untagged::Usual, ..XML.parser() }
    }
}

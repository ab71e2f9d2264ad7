//! Syntaxes for templates that describe calls and never render one, and the names of syntaxes.

use std::sync::Arc;

use super::{Body, Parameter, Syntax, Tagged};
use crate::chat::notation::Notation;
use crate::chat::pattern::Pattern;

const JSON: Body = Body::Json { may_be_compact: false };

/// A syntax has the name of the first of these that its markup contains.
const NAMES: [(&str, &str); 16] = [
    ("to=functions.", "Harmony"),
    ("<arg_key", "GLM"),
    ("｜DSML｜", "DeepSeek DSML"),
    ("<｜tool▁call", "DeepSeek"),
    ("<|tool_call_argument_begin|>", "Kimi"),
    ("<|open|>call", "Kimi XTML"),
    ("<minimax:", "MiniMax"),
    ("[TOOL_CALLS]", "Mistral"),
    ("<|tool_call>", "Gemma"),
    ("<|START_ACTION|>", "Cohere"),
    ("<|tool_call|>", "Granite"),
    ("<|python_tag|>", "Llama 3"),
    ("<tool_call>\n{", "Hermes"),
    ("<function={name}>\n", "Qwen XML"),
    ("{name}(", "Python"),
    ("{key}", "tagged"),
];

pub fn name(syntax: &Syntax) -> &'static str {
    let is_own = |mark: &str| syntax.openings.iter().any(|opening| opening.text.contains(mark));
    // The parser also takes the calls of other syntaxes, which must not name this one.
    let fits = |mark: &str| if mark.starts_with("<function=") { is_own(mark) } else { syntax.spells(mark) };
    NAMES.iter().find(|(mark, _)| fits(mark)).map_or("JSON", |(_, name)| name)
}

/// The syntax that a template's text tells of.
pub fn mentioned_in(template: &str) -> Option<Syntax> {
    let has = |text: &str| template.contains(text);
    if has("<function=") && has("<parameter=") {
        Some(xml())
    } else if has("<|tool_call|>") {
        Some(granite())
    } else if has("<tool_call>") && (has(r#""arguments""#) || has(r#"\"arguments\""#)) {
        Some(hermes())
    } else if has("<|start_header_id|>") && has(r#""parameters""#) {
        Some(llama3())
    } else if has("<|tool_list_start|>") {
        Some(python())
    } else {
        None
    }
}

/// What a model is told to use if its template has no syntax.
pub fn hermes() -> Syntax {
    let opening = "<tool_call>\n{\"name\": \"{name}\", \"arguments\": ";
    let closing = "}\n</tool_call>";
    Syntax::new(opening, Some(&format!("{closing}\n{opening}")), closing, JSON)
}

const XML_CLOSING: &str = "</function>\n</tool_call>";

pub fn xml() -> Syntax {
    let opening = "<tool_call>\n<function={name}>\n";
    Syntax::new(opening, Some(&format!("{XML_CLOSING}\n{opening}")), XML_CLOSING, xml_body())
}

pub(super) fn xml_body() -> Body {
    let parameter = Parameter { start: Pattern::new("<parameter={key}>\n"), end: Pattern::new("\n</parameter>\n") };
    Body::Tagged(Arc::new(Tagged::new(vec![parameter.clone()], parameter, XML_CLOSING)))
}

/// Shown its template's own tag, `<|tool_call|>`, Granite 3.1 goes on to call without any.
pub fn granite() -> Syntax {
    let call = r#"{"name": "{name}", "arguments": "#;
    Syntax::new(&format!("<tool_call>[{call}"), Some(&format!("}}, {call}")), "}]", JSON)
}

pub fn llama3() -> Syntax {
    Syntax::new(r#"{"name": "{name}", "parameters": "#, None, "}", JSON)
}

fn python() -> Syntax {
    Syntax::new("<|tool_call_start|>[{name}", Some(", {name}"), "]<|tool_call_end|>", Body::Literal(Notation::Python))
}

/// The syntaxes that tests try, as they would be learned.
#[cfg(test)]
pub mod samples {
    use std::sync::LazyLock;

    use super::*;

    pub type Sample = &'static LazyLock<Arc<Syntax>>;

    macro_rules! samples {
        ($($name:ident = $syntax:expr;)*) => {
            $(pub static $name: Sample = {
                static ONCE: LazyLock<Arc<Syntax>> = LazyLock::new(|| $syntax.into());
                &ONCE
            };)*
            pub static ALL: &[Sample] = &[$($name),*];
        };
    }

    samples! {
        XML = xml();
        HERMES = hermes();
        GRANITE = granite();
        LLAMA3 = llama3();
        PYTHON = python();
        GEMMA = {
            let body = Body::Literal(Notation::Gemma { quote: "<|\"|>".into() });
            Syntax::new("<|tool_call>call:{name}", Some("<tool_call|><|tool_call>call:{name}"), "<tool_call|>", body)
        };
        MISTRAL = {
            let opening = "[TOOL_CALLS]{name}[CALL_ID]{word}[ARGS]";
            Syntax::new(opening, Some(opening), "", JSON)
        };
        GLM = {
            let start = Pattern::new("<arg_key>{key}</arg_key><arg_value>");
            let parameter = Parameter { start, end: Pattern::new("</arg_value>") };
            let body = Body::Tagged(Tagged::new(vec![parameter.clone()], parameter, "</tool_call>").into());
            Syntax::new("<tool_call>{name}", Some("</tool_call><tool_call>{name}"), "</tool_call>", body)
        };
    }
}

//! Writes the Lark grammar, in llguidance's dialect, that makes an answer's JSON and tool calls valid.

mod json;
#[cfg(test)]
mod tests;
mod xml;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar, ValidationResult};
use serde_json::{Map, Value, json};

use self::json::Spacing;
use self::xml::{parameter_end, parameter_start};
use super::output::Opening;
use super::syntax::{CALL, END_CALL, END_FUNCTION, END_THINK, FUNCTION, LLAMA_CALL, Syntax, THINK};
use super::{Conversation, Tool, ToolChoice, ToolInput};

const TERMINALS: &str = "ANY: /(?s:.*)/\nGAP: /\\n{1,2}/\n";
/// llguidance follows a grammar's rules by recursion, on the caller's stack.
const MAX_CUSTOM_RULES: usize = 200;

/// `None` if the answer is free.
pub(super) fn write(conversation: &Conversation, syntax: Syntax, opening: Opening) -> Option<String> {
    let choice = &conversation.tool_choice;
    let callable = |tool: &&Tool| match choice {
        ToolChoice::Auto | ToolChoice::Required => true,
        ToolChoice::None => false,
        ToolChoice::Named(name) => tool.name == *name,
    };
    let tools: Vec<_> = conversation.tools.iter().filter(callable).collect();
    if conversation.format.is_none() && !choice.is_forced() && !tools.iter().any(|tool| tool.strict) {
        return None;
    }

    let mut rules = Rules { text: TERMINALS.into(), count: 0, syntax };
    let single = conversation.single_call || matches!(choice, ToolChoice::Named(_));
    let calls = (!tools.is_empty()).then(|| rules.calls(&tools, single));
    let format = conversation.format.as_ref().map(|schema| rules.add(&json::rule(schema, Spacing::Free)));
    let opener = rules.opener();
    let answer = match (calls, format) {
        (Some(calls), _) if choice.is_forced() => format!("{opener} {calls}"),
        (Some(calls), Some(format)) => format!("{format} | {opener} {calls}"),
        (Some(calls), None) => rules.text_or(&calls),
        (None, format) => format?,
    };
    let thought = || format!("ANY {}", literal(END_THINK));
    let reasoning = match opening {
        Opening::Answer => String::new(),
        Opening::Reasoning => format!("{} GAP?", rules.add_lazy(&thought())),
        Opening::Either => format!("({} {} GAP?)?", literal(THINK), rules.add_lazy(&thought())),
    };
    Some(format!("start: {reasoning} ({answer})\n{}", rules.text))
}

/// A Lark grammar for exactly the texts that match `pattern`.
pub fn regex_grammar(pattern: &str) -> String {
    format!("start: /{}/", llguidance::regex_to_lark(pattern, ""))
}

struct Rules {
    text: String,
    count: usize,
    syntax: Syntax,
}

impl Rules {
    fn add(&mut self, body: &str) -> String {
        self.define("", body)
    }

    /// A lazy rule ends at its first match.
    fn add_lazy(&mut self, body: &str) -> String {
        self.define("[lazy]", body)
    }

    fn define(&mut self, options: &str, body: &str) -> String {
        self.count += 1;
        self.text += &format!("r{}{options}: {body}\n", self.count);
        format!("r{}", self.count)
    }

    /// Free text, unless the model starts a call.
    fn text_or(&mut self, calls: &str) -> String {
        let (text, mut choices) = match self.syntax {
            Syntax::Llama3 => (r"/[^{\s](?s:.*)/?", vec![format!("\"{{\" {calls}")]),
            Syntax::Xml | Syntax::Hermes | Syntax::Granite => ("ANY", Vec::new()),
        };
        choices.push(text.into());
        for &opener in self.syntax.openers() {
            let start = self.add_lazy(&format!("{text} {}", literal(opener)));
            choices.push(format!("{start} {} {calls}", literal(self.lead(opener))));
        }
        any_of(choices)
    }

    /// The start of a forced call, up to where [`Self::calls`] goes on.
    fn opener(&self) -> String {
        let whole = |opener: &str| literal(&[opener, self.lead(opener)].concat());
        match self.syntax {
            Syntax::Xml | Syntax::Hermes => whole(CALL),
            Syntax::Granite => any_of(self.syntax.openers().iter().copied().map(whole)),
            Syntax::Llama3 => any_of([whole(LLAMA_CALL), whole("")]),
        }
    }

    /// What comes between an opener and the first call's name.
    fn lead(&self, opener: &str) -> &'static str {
        match self.syntax {
            Syntax::Xml if opener == FUNCTION => "",
            Syntax::Xml => "\n<function=",
            Syntax::Hermes => "\n{",
            Syntax::Granite => "[{",
            Syntax::Llama3 => "{",
        }
    }

    /// Everything from the first call's name on.
    fn calls(&mut self, tools: &[&Tool], single: bool) -> String {
        let each: Vec<_> = tools.iter().map(|tool| self.call(tool)).collect();
        let call = self.add(&each.join(" | "));
        let (between, after) = match self.syntax {
            Syntax::Xml | Syntax::Hermes => {
                (format!("\n{END_CALL}\n{CALL}{}", self.lead(CALL)), format!("\n{END_CALL}"))
            }
            Syntax::Granite => (", {".into(), "]".into()),
            Syntax::Llama3 => return call,
        };
        let more = if single { String::new() } else { format!("({} {call})*", literal(&between)) };
        self.add(&format!("{call} {more} {}", literal(&after)))
    }

    fn call(&mut self, tool: &Tool) -> String {
        let mut schema = tool.parameters();
        if let Some(schema) = schema.as_object_mut() {
            schema.insert("type".into(), "object".into());
            // A model that lists no more than the named parameters loses nothing, and it cannot ramble.
            if names_every_parameter(schema) {
                schema.entry("additionalProperties").or_insert(false.into());
            }
        }
        let custom = match &tool.input {
            ToolInput::Text { grammar: Some(grammar) } => self.embed(grammar),
            _ => None,
        };
        let body = if self.syntax == Syntax::Xml {
            let parameters = match custom {
                Some(text) => format!("{} {text} {}", parameter_start(Tool::TEXT_PARAMETER), parameter_end()),
                None => self.parameters(&schema),
            };
            format!("{} {parameters} {}", literal(&format!("{}>\n", tool.name)), literal(END_FUNCTION))
        } else {
            let arguments = match custom {
                Some(text) => {
                    format!("{} {text} {}", literal(&format!("{{\"{}\": \"", Tool::TEXT_PARAMETER)), literal("\"}"))
                }
                None => self.add(&json::rule(&schema, Spacing::Python)),
            };
            let head = format!("\"name\": {}, \"{}\": ", json!(tool.name), self.syntax.arguments_key());
            format!("{} {arguments} \"}}\"", literal(&head))
        };
        self.add(&body)
    }

    /// A custom tool's own grammar as a rule. Inside a JSON string that works only for one whose texts need no escapes.
    fn embed(&mut self, grammar: &str) -> Option<String> {
        let is_plain = !grammar.contains(['/', '\\', '%', '~', '<']) && !grammar.contains("..");
        let fits = (self.syntax == Syntax::Xml || is_plain) && grammar.lines().count() <= MAX_CUSTOM_RULES;
        let body = format!("%lark {{\n{grammar}\n}}");
        (fits && compiles(grammar) && compiles(&format!("start: {body}"))).then(|| self.add(&body))
    }
}

fn names_every_parameter(schema: &Map<String, Value>) -> bool {
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    schema.get("properties").is_some_and(|properties| required.all(|name| properties.get(name).is_some()))
        && !["patternProperties", "allOf", "anyOf", "oneOf", "$ref"].iter().any(|&key| schema.contains_key(key))
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

fn any_of(choices: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(choices).join(" | "))
}

fn compiles(lark: &str) -> bool {
    let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark.into()));
    let verdict =
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| grammar.validate(None, ParserLimits::default())));
    matches!(verdict, Ok(ValidationResult::Valid | ValidationResult::Warnings(_)))
}

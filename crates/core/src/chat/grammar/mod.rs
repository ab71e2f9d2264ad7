//! Writes the Lark grammar, in llguidance's dialect, that makes an answer's JSON and tool calls valid.

mod json;
#[cfg(test)]
mod tests;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar, ValidationResult};
use serde_json::{Value, json};

use self::json::Spacing;
use super::output::Opening;
use super::schema::{Schema, types_of};
use super::syntax::{CALL, END_CALL, END_FUNCTION, END_PARAMETER, END_THINK, FUNCTION, PARAMETER, Syntax, THINK};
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

    fn opener(&self) -> String {
        match self.syntax {
            Syntax::Xml | Syntax::Hermes => literal(CALL),
            Syntax::Granite => any_of(self.syntax.openers().iter().copied().map(literal)),
            Syntax::Llama3 => format!("{}? \"{{\"", literal(self.syntax.openers()[0])),
        }
    }

    /// Free text, unless the model starts a call.
    fn text_or(&mut self, calls: &str) -> String {
        let opener = self.opener();
        let openers = any_of(self.syntax.openers().iter().copied().map(literal));
        match self.syntax {
            Syntax::Llama3 => format!("~(/\\s*\\{{/ ANY | ANY {openers} ANY) | {opener} {calls}"),
            // The calls begin after the outer tag, so the inner one cannot come first.
            Syntax::Xml => {
                let before = format!("(~(ANY {} ANY))", literal(FUNCTION));
                format!("{before} | {} {calls}", self.add_lazy(&format!("{before} {opener}")))
            }
            Syntax::Hermes | Syntax::Granite => format!("ANY | {} {calls}", self.add_lazy(&format!("ANY {opener}"))),
        }
    }

    /// Everything after the opener of the first call.
    fn calls(&mut self, tools: &[&Tool], single: bool) -> String {
        let each: Vec<_> = tools.iter().map(|tool| self.call(tool)).collect();
        let call = self.add(&each.join(" | "));
        let (before, between, after) = match self.syntax {
            Syntax::Xml => ("\n".into(), format!("\n{END_CALL}\n{CALL}\n"), format!("\n{END_CALL}")),
            Syntax::Hermes => ("\n{".into(), format!("\n{END_CALL}\n{CALL}\n{{"), format!("\n{END_CALL}")),
            Syntax::Granite => ("[{".to_string(), ", {".into(), "]".into()),
            Syntax::Llama3 => return call,
        };
        let more = if single { String::new() } else { format!("({} {call})*", literal(&between)) };
        self.add(&format!("{} {call} {more} {}", literal(&before), literal(&after)))
    }

    fn call(&mut self, tool: &Tool) -> String {
        let mut schema = tool.parameters();
        if let Some(schema) = schema.as_object_mut() {
            schema.insert("type".into(), "object".into());
            // A model that lists no more than the named parameters loses nothing, and it cannot ramble.
            if schema.contains_key("properties") && !schema.contains_key("patternProperties") {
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
            format!("{} {parameters} {}", literal(&format!("{FUNCTION}{}>\n", tool.name)), literal(END_FUNCTION))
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

    /// XML parameters, in the schema's order.
    fn parameters(&mut self, root: &Value) -> String {
        let schema = Schema::new(root);
        let Some(properties) = schema.branches.iter().find_map(|branch| branch["properties"].as_object()) else {
            let value = self.add_lazy(&format!("ANY {}", parameter_end()));
            return format!("({} /[^<>\\n]+>\\n/ {value})*", literal(PARAMETER));
        };
        let required: Vec<_> =
            schema.branches.iter().filter_map(|branch| branch["required"].as_array()).flatten().collect();
        let mut sequence = String::new();
        for (key, property) in properties {
            let value = self.value(root, property, &schema.member(key));
            let optional = if required.iter().any(|name| *name == key) { "" } else { "?" };
            sequence += &format!(" ({} {value}){optional}", parameter_start(key));
        }
        sequence
    }

    /// A parameter's value and closing tag. Strings are bare, and everything else is JSON.
    fn value(&mut self, root: &Value, property: &Value, schema: &Schema) -> String {
        let mut others = schema.types();
        let is_untyped = others.is_empty();
        others.retain(|&name| name != "string");
        others.sort_unstable();
        others.dedup();

        let mut choices = Vec::new();
        for branch in schema.branches.iter().filter(|branch| types_of(branch).contains(&"string")) {
            choices.push(self.add_lazy(&format!("{} {}", bare_string(branch), parameter_end())));
        }
        if is_untyped {
            choices.push(self.add_lazy(&format!("ANY {}", parameter_end())));
        }
        if !others.is_empty() {
            let mut part = json!({ "type": others, "allOf": [property] });
            if property.to_string().contains("\"$ref\"") {
                for key in ["$defs", "definitions"].into_iter().filter(|&key| root.get(key).is_some()) {
                    part[key] = root[key].clone();
                }
            }
            choices.push(format!("{} {}", self.add(&json::rule(&part, Spacing::Python)), parameter_end()));
        }
        any_of(choices)
    }
}

/// A terminal for the strings that a schema allows, written without quotes.
fn bare_string(schema: &Value) -> String {
    let listed = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
    let listed: Vec<_> = listed.filter_map(Value::as_str).map(literal).collect();
    if !listed.is_empty() {
        return any_of(listed);
    }
    let mut limits = Vec::new();
    let bound = |key| schema[key].as_u64().filter(|&bound| bound <= json::MAX_BOUND);
    if bound("minLength").or(bound("maxLength")).is_some() {
        let most = bound("maxLength").map(|most| most.to_string()).unwrap_or_default();
        limits.push(format!("/(?s:.){{{},{most}}}/", bound("minLength").unwrap_or(0)));
    }
    if let Some(pattern) = schema["pattern"].as_str() {
        let (before, pattern) = pattern.strip_prefix('^').map_or(("ANY", pattern), |rest| ("", rest));
        let (after, pattern) = pattern.strip_suffix('$').map_or(("ANY", pattern), |rest| ("", rest));
        limits.push(format!("({before} /{}/ {after})", llguidance::regex_to_lark(pattern, "dw")));
    }
    let terminal = format!("({} & ~(ANY {} ANY))", limits.join(" & "), literal(END_PARAMETER));
    let works = !limits.is_empty() && compiles(&format!("start: VALUE\nVALUE: {terminal}\n{TERMINALS}"));
    if works { terminal } else { "ANY".into() }
}

fn parameter_start(key: &str) -> String {
    literal(&format!("{PARAMETER}{key}>\n"))
}

fn parameter_end() -> String {
    literal(&format!("\n{END_PARAMETER}\n"))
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

//! The rules for an answer: its format, its calls, and the choice between them.

use serde_json::{Map, Value, json};

use super::shapes::{NEVER, Shapes};
use super::xml::{parameter_end, parameter_start};
use super::{Request, Rules, Spacing, any_of, custom, literal};
use crate::chat::schema::keywords::list;
use crate::chat::schema::{Allowance, Fault, MAX_DEPTH, survey};
use crate::chat::syntax::{CALL, END_CALL, END_FUNCTION, FUNCTION, LLAMA_CALL, Syntax};
use crate::chat::{Error, Tool, ToolInput};

/// A tool that is past the budget keeps the names and types of its parameters, or else only its own name.
const SHALLOW_LEVELS: usize = 2;

pub(super) fn write(request: &Request, allowance: &mut Allowance) -> Result<String, Error> {
    let mut rules = Rules::new("r".into());
    let format = request.format.map(|schema| rules.format(schema, allowance)).transpose();
    let format = format.map_err(|fault| Error::Schema { owner: "the output format".into(), fault })?;

    // Promises have the first claim on the allowance.
    let mut tools = request.tools.clone();
    tools.sort_by_key(|tool| !tool.strict);
    let mut each = Vec::new();
    for (number, tool) in tools.into_iter().enumerate() {
        let arguments = rules.arguments(format!("t{number}x"), tool, request.syntax, allowance)?;
        each.push(call(tool, &arguments, request.syntax));
    }

    let syntax = request.syntax;
    let calls = (!each.is_empty()).then(|| rules.calls(&each, request));
    let answer = match (calls, format) {
        (Some(calls), _) if request.is_forced => format!("{} {calls}", opener(syntax)),
        (Some(calls), Some(format)) => format!("{format} | {} {calls}", opener(syntax)),
        (Some(calls), None) => rules.text_or(&calls, syntax),
        (None, format) => format.expect("a request without either needs no grammar"),
    };
    Ok(format!("answer: {answer}\n{}", rules.text))
}

impl Rules {
    fn format(&mut self, schema: &Value, allowance: &mut Allowance) -> Result<String, Fault> {
        survey(schema, allowance)?;
        let rule = self.json(&shapes(schema, MAX_DEPTH, allowance)?, Spacing::Free, allowance)?;
        self.compile(&rule)?;
        Ok(rule)
    }

    fn json(&mut self, shapes: &Shapes, spacing: Spacing, allowance: &mut Allowance) -> Result<String, Fault> {
        let options = shapes.options(shapes.root, allowance)?;
        Ok(self.add(&super::json::rule(shapes, &options, spacing, allowance)?))
    }

    /// The rule for a tool's arguments. A failed attempt leaves the allowance to the other tools.
    fn arguments(
        &mut self,
        prefix: String,
        tool: &Tool,
        syntax: Syntax,
        allowance: &mut Allowance,
    ) -> Result<String, Error> {
        for levels in [MAX_DEPTH, SHALLOW_LEVELS] {
            let mut own = Self::new(prefix.clone());
            let mut left = allowance.clone();
            match own.try_arguments(tool, syntax, levels, &mut left) {
                Ok(rule) => {
                    *allowance = left;
                    self.text += &own.text;
                    return Ok(rule);
                }
                Err(fault) if tool.strict => {
                    return Err(Error::Schema { owner: format!("the strict tool `{}`", tool.name), fault });
                }
                Err(_) => {}
            }
        }
        Ok(match syntax {
            Syntax::Xml => self.any_parameters(),
            _ => self.add(&super::json::rule_for(json!({ "type": "object" }), Spacing::Python)),
        })
    }

    fn try_arguments(
        &mut self,
        tool: &Tool,
        syntax: Syntax,
        levels: usize,
        allowance: &mut Allowance,
    ) -> Result<String, Fault> {
        allowance.spend(1)?;
        let body = match &tool.input {
            ToolInput::Text { grammar: Some(grammar) } if levels > SHALLOW_LEVELS => {
                let text = self.add(&custom::rule(grammar, syntax, allowance)?);
                match syntax {
                    Syntax::Xml => format!("{} {text} {}", parameter_start(Tool::TEXT_PARAMETER), parameter_end()),
                    _ => {
                        format!("{} {text} {}", literal(&format!("{{\"{}\": \"", Tool::TEXT_PARAMETER)), literal("\"}"))
                    }
                }
            }
            _ => {
                let mut schema = tool.parameters();
                if tool.strict {
                    survey(&schema, allowance)?;
                }
                schema["type"] = "object".into();
                // A model that lists no more than the named parameters loses nothing, and it cannot ramble.
                if let Some(schema) = schema.as_object_mut().filter(|schema| names_every_parameter(schema)) {
                    schema.entry("additionalProperties").or_insert(false.into());
                }
                let shapes = shapes(&schema, levels, allowance)?;
                match syntax {
                    Syntax::Xml => self.parameters(&shapes, allowance)?,
                    _ => self.json(&shapes, Spacing::Python, allowance)?,
                }
            }
        };
        let rule = self.add(&body);
        self.compile(&rule)?;
        Ok(rule)
    }

    /// Free text, unless the model starts a call.
    fn text_or(&mut self, calls: &str, syntax: Syntax) -> String {
        let (text, mut choices) = match syntax {
            Syntax::Llama3 => (r"/[^{\s](?s:.*)/?", vec![format!("\"{{\" {calls}")]),
            Syntax::Xml | Syntax::Hermes | Syntax::Granite => ("ANY", Vec::new()),
        };
        choices.push(text.into());
        for &opener in syntax.openers() {
            let start = self.add_lazy(&format!("{text} {}", literal(opener)));
            choices.push(format!("{start} {} {calls}", literal(lead(opener, syntax))));
        }
        any_of(choices)
    }

    /// Everything from the first call's name on.
    fn calls(&mut self, each: &[String], request: &Request) -> String {
        let call = self.add(&each.join(" | "));
        let (between, after) = match request.syntax {
            Syntax::Xml | Syntax::Hermes => {
                (format!("\n{END_CALL}\n{CALL}{}", lead(CALL, request.syntax)), format!("\n{END_CALL}"))
            }
            Syntax::Granite => (", {".into(), "]".into()),
            Syntax::Llama3 => return call,
        };
        let more = if request.is_single { String::new() } else { format!("({} {call})*", literal(&between)) };
        self.add(&format!("{call} {more} {}", literal(&after)))
    }
}

fn shapes(schema: &Value, levels: usize, allowance: &mut Allowance) -> Result<Shapes, Fault> {
    Some(Shapes::of(schema, levels, allowance)?).filter(|shapes| shapes.root != NEVER).ok_or(Fault::Unsatisfiable)
}

/// One call, from its name on.
fn call(tool: &Tool, arguments: &str, syntax: Syntax) -> String {
    if syntax == Syntax::Xml {
        return format!("{} {arguments} {}", literal(&format!("{}>\n", tool.name)), literal(END_FUNCTION));
    }
    let head = format!("\"name\": {}, \"{}\": ", json!(tool.name), syntax.arguments_key());
    format!("{} {arguments} \"}}\"", literal(&head))
}

/// The start of a forced call, up to its name.
fn opener(syntax: Syntax) -> String {
    let whole = |opener: &str| literal(&[opener, lead(opener, syntax)].concat());
    match syntax {
        Syntax::Xml | Syntax::Hermes => whole(CALL),
        Syntax::Granite => any_of(syntax.openers().iter().copied().map(whole)),
        Syntax::Llama3 => any_of([whole(LLAMA_CALL), whole("")]),
    }
}

/// What comes between an opener and the first call's name.
fn lead(opener: &str, syntax: Syntax) -> &'static str {
    match syntax {
        Syntax::Xml if opener == FUNCTION => "",
        Syntax::Xml => "\n<function=",
        Syntax::Hermes => "\n{",
        Syntax::Granite => "[{",
        Syntax::Llama3 => "{",
    }
}

fn names_every_parameter(schema: &Map<String, Value>) -> bool {
    let mut required = schema.get("required").into_iter().flat_map(list).filter_map(Value::as_str);
    let may_name_more =
        ["patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas", "dependencies"];
    schema.get("properties").is_some_and(|properties| required.all(|name| properties.get(name).is_some()))
        && !may_name_more.iter().any(|&key| schema.contains_key(key))
}

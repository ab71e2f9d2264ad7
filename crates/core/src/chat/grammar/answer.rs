//! The rules for an answer: its format, its calls, and the choice between them.

use serde_json::{Map, Value};

use super::calls::{CallBody, CallGrammar};
use super::shapes::{NEVER, Shapes};
use super::{Request, Rules, Spacing, any_of, custom, literal};
use crate::chat::schema::keywords::list;
use crate::chat::schema::{Allowance, Fault, MAX_DEPTH, survey};
use crate::chat::{Error, Tool, ToolInput};

/// A tool that is past the budget keeps the names and types of its parameters, or else only its own name.
const SHALLOW_LEVELS: usize = 2;

pub(super) fn write(request: &Request, grammar: &CallGrammar, allowance: &mut Allowance) -> Result<String, Error> {
    let mut rules = Rules::new("r".into());
    let format = request.format.map(|schema| rules.format(schema, allowance)).transpose();
    let format = format.map_err(|fault| Error::Schema { owner: "the output format".into(), fault })?;

    // Promises have the first claim on the allowance.
    let mut tools = request.tools.clone();
    tools.sort_by_key(|tool| !tool.strict);
    let mut each = Vec::new();
    for (number, tool) in tools.into_iter().enumerate() {
        let arguments = rules.arguments(format!("t{number}x"), tool, grammar.body, allowance)?;
        each.push(grammar.body.call(&tool.name, &arguments));
    }

    let calls = (!each.is_empty()).then(|| rules.calls(&each, grammar, request.is_single));
    let answer = match (calls, format) {
        (Some(calls), _) if request.is_forced => format!("{} {calls}", forced_start(grammar)),
        (Some(calls), Some(format)) => format!("{format} | {} {calls}", forced_start(grammar)),
        (Some(calls), None) => rules.text_or(&calls, grammar),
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

    pub(super) fn json(
        &mut self,
        shapes: &Shapes,
        spacing: Spacing,
        allowance: &mut Allowance,
    ) -> Result<String, Fault> {
        let options = shapes.options(shapes.root, allowance)?;
        Ok(self.add(&super::json::rule(shapes, &options, spacing, allowance)?))
    }

    /// The rule for a tool's arguments. A failed attempt leaves the allowance to the other tools.
    fn arguments(
        &mut self,
        prefix: String,
        tool: &Tool,
        body: &dyn CallBody,
        allowance: &mut Allowance,
    ) -> Result<String, Error> {
        for levels in [MAX_DEPTH, SHALLOW_LEVELS] {
            let mut own = Self::new(prefix.clone());
            let mut left = allowance.clone();
            match own.try_arguments(tool, body, levels, &mut left) {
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
        Ok(body.any_arguments(self))
    }

    fn try_arguments(
        &mut self,
        tool: &Tool,
        body: &dyn CallBody,
        levels: usize,
        allowance: &mut Allowance,
    ) -> Result<String, Fault> {
        allowance.spend(1)?;
        let arguments = match &tool.input {
            ToolInput::Text { grammar: Some(grammar) } if levels > SHALLOW_LEVELS => {
                body.text_argument(&self.add(&custom::rule(grammar, body.escapes_text(), allowance)?))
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
                body.arguments(self, &shapes(&schema, levels, allowance)?, allowance)?
            }
        };
        let rule = self.add(&arguments);
        self.compile(&rule)?;
        Ok(rule)
    }

    /// Free text, unless the model starts a call.
    fn text_or(&mut self, calls: &str, grammar: &CallGrammar) -> String {
        let mut choices = Vec::new();
        let mut text = "ANY";
        if grammar.untagged {
            choices.push(format!("\"{{\" {calls}"));
            text = r"/[^{\s](?s:.*)/?";
        }
        choices.push(text.into());
        for opener in grammar.openers {
            let start = self.add_lazy(&format!("{text} {}", literal(opener.marker)));
            choices.push(format!("{start} {} {calls}", literal(opener.lead)));
        }
        any_of(choices)
    }

    /// Everything from the first call's name on.
    fn calls(&mut self, each: &[String], grammar: &CallGrammar, is_single: bool) -> String {
        let call = self.add(&each.join(" | "));
        let more = match grammar.between {
            Some(between) if !is_single => format!("({} {call})*", literal(between)),
            _ => String::new(),
        };
        self.add(&format!("{call} {more} {}", literal(grammar.end)))
    }
}

fn shapes(schema: &Value, levels: usize, allowance: &mut Allowance) -> Result<Shapes, Fault> {
    Some(Shapes::of(schema, levels, allowance)?).filter(|shapes| shapes.root != NEVER).ok_or(Fault::Unsatisfiable)
}

/// The start of a forced call, up to its name.
fn forced_start(grammar: &CallGrammar) -> String {
    let mut starts = Vec::new();
    for opener in grammar.openers.iter().filter(|opener| opener.is_usual) {
        starts.push(literal(&[opener.marker, opener.lead].concat()));
    }
    if grammar.untagged {
        starts.push(literal("{"));
    }
    any_of(starts)
}

fn names_every_parameter(schema: &Map<String, Value>) -> bool {
    let mut required = schema.get("required").into_iter().flat_map(list).filter_map(Value::as_str);
    let may_name_more =
        ["patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas", "dependencies"];
    schema.get("properties").is_some_and(|properties| required.all(|name| properties.get(name).is_some()))
        && !may_name_more.iter().any(|&key| schema.contains_key(key))
}

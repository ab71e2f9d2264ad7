//! The rules for an answer: its format, its calls, and the choice between them.

use serde_json::{Map, Value};

use super::calls::{CallBody, Callable, call_body};
use super::shapes::{NEVER, Shapes};
use super::{Request, Rules, Spacing, any_of, custom, literal};
use crate::chat::framing::Framing;
use crate::chat::pattern::{Pattern, is_tag, lexemes, shared_start};
use crate::chat::schema::keywords::list;
use crate::chat::schema::{Allowance, Fault, MAX_DEPTH, survey};
use crate::chat::syntax::{Place, Syntax};
use crate::chat::{Error, Tool, ToolInput};

/// A tool that is past the budget keeps the names and types of its parameters, or else only its own name.
const SHALLOW_LEVELS: usize = 2;

pub(super) fn write(
    request: &Request,
    syntax: &Syntax,
    framing: &Framing,
    allowance: &mut Allowance,
) -> Result<String, Error> {
    let mut rules = Rules::new("r".into());
    let format = request.format.map(|schema| rules.format(schema, allowance)).transpose();
    let format = format.map_err(|fault| Error::Schema { owner: "the output format".into(), fault })?;

    // Promises have the first claim on the allowance.
    let mut tools = request.tools.clone();
    tools.sort_by_key(|tool| !tool.strict);
    let mut callable = Callable { syntax, tools: Vec::new(), is_single: request.is_single };
    let mut free_arguments = None;
    for (number, tool) in tools.into_iter().enumerate() {
        let arguments = if tool.strict || request.is_forced {
            rules.arguments(format!("t{number}x"), tool, call_body(syntax), allowance)?
        } else {
            free_arguments.get_or_insert_with(|| call_body(syntax).any_arguments(&mut rules)).clone()
        };
        callable.tools.push((&tool.name, arguments));
    }

    let mut choices = Vec::new();
    if !callable.tools.is_empty() {
        for opening in &syntax.openings {
            choices.push(format!("GAP? {}", callable.calls(&opening.text, &mut rules)));
        }
    }
    if let Some(format) = format {
        choices.push(format!("{} {format} {}?", literal(framing.text_start()), literal(&framing.text_end.text)));
    } else if !request.is_forced {
        // Free text may end in a call, so only a call that must come first is a choice of its own.
        let mut openings = syntax.openings.iter();
        choices.retain(|_| openings.next().is_some_and(|opening| framing.has_headers() || !is_tag(opening.first())));
        choices.extend(rules.text_or(&callable, framing));
    }
    Ok(format!("answer: {}\n{}", any_of(choices), rules.text))
}

/// Any text in which the parser would find no call.
pub(super) fn without_calls(syntax: &Syntax, framing: &Framing) -> String {
    if framing.has_headers() {
        let end = literal(framing.reasoning_end.text.trim());
        return format!("answer: {} TEXT\nTEXT: ANY & ~(ANY {end} ANY)\n", literal(framing.text_start()));
    }
    let mut brackets = String::new();
    let mut triggers = Vec::new();
    for start in &syntax.starts {
        match start.place {
            Place::Anywhere => triggers.push(literal(trigger(&start.pattern, framing))),
            Place::First | Place::FirstIfFree => brackets += &regex::escape(start.pattern.first()),
            Place::AfterCall => {}
        }
    }
    format!("answer: TEXT\nTEXT: /\\s*([^{brackets}\\s](?s:.*))?/ & ~(ANY {} ANY)\n", any_of(triggers))
}

/// The start of an opening, far enough to tell it from the end of a text.
pub(super) fn trigger<'a>(opening: &'a Pattern, framing: &Framing) -> &'a str {
    let shared = shared_start(&opening.text, &framing.text_end.text);
    let rest = &opening.text[shared..];
    let first = lexemes(rest.trim_start()).next().unwrap_or_default();
    &opening.text[..opening.text.len() - rest.trim_start().len() + first.len()]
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
    fn text_or(&mut self, callable: &Callable, framing: &Framing) -> Vec<String> {
        let syntax = callable.syntax;
        if framing.has_headers() {
            let header = any_of(framing.text_starts.iter().map(|start| literal(&start.text)));
            let ended = self.add_lazy(&format!("ANY {}", literal(framing.reasoning_end.text.trim())));
            let calls = any_of(syntax.openings.iter().map(|opening| callable.calls(&opening.text, self)));
            return vec![format!("({header} {ended})* {header} ANY"), format!("({header} {ended})+ {calls}?")];
        }
        let is_untagged = syntax.openings.iter().any(|opening| !is_tag(opening.first()));
        let text = if is_untagged { r"/[^{\s](?s:.*)/?" } else { "ANY" };
        let mut choices = vec![text.into()];
        for opening in syntax.openings.iter().chain(&syntax.rare_openings).filter(|opening| is_tag(opening.first())) {
            let trigger = trigger(opening, framing);
            let start = self.add_lazy(&format!("{text} {}", literal(trigger)));
            choices.push(format!("{start} {}", callable.calls(&opening.text[trigger.len()..], self)));
        }
        choices
    }
}

fn shapes(schema: &Value, levels: usize, allowance: &mut Allowance) -> Result<Shapes, Fault> {
    Some(Shapes::of(schema, levels, allowance)?).filter(|shapes| shapes.root != NEVER).ok_or(Fault::Unsatisfiable)
}

fn names_every_parameter(schema: &Map<String, Value>) -> bool {
    let mut required = schema.get("required").into_iter().flat_map(list).filter_map(Value::as_str);
    let may_name_more =
        ["patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas", "dependencies"];
    schema.get("properties").is_some_and(|properties| required.all(|name| properties.get(name).is_some()))
        && !may_name_more.iter().any(|&key| schema.contains_key(key))
}

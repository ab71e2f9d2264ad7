//! The body of a call whose parameters stand between tags, with strings bare and every other value as JSON.

use std::collections::HashMap;

use serde_json::Value;

use super::calls::CallBody;
use super::shapes::{NEVER, Plain, ShapeId, Shapes};
use super::{Rules, Spacing, TERMINALS, any_of, compile, json, limits, literal};
use crate::chat::Tool;
use crate::chat::schema::keywords::{TYPES, count, list};
use crate::chat::schema::{Allowance, Fault};

/// Beside a pattern, a larger bound on a bare string's length exhausts llguidance's lexer.
const MAX_PATTERN_BOUND: usize = 32;

const DATE: &str = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
const TIME: &str = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const UUID: &str = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}";

/// `NAME>`, then for each parameter `<parameter=KEY>`, its value and `</parameter>`, a line each.
pub struct TaggedBody {
    /// The start of a parameter's opening tag, up to its key.
    pub parameter: &'static str,
    pub end_parameter: &'static str,
    pub end_call: &'static str,
}

impl CallBody for TaggedBody {
    fn call(&self, name: &str, arguments: &str) -> String {
        format!("{} {arguments} {}", literal(&format!("{name}>\n")), literal(self.end_call))
    }

    /// In the schema's order.
    fn arguments(&self, rules: &mut Rules, shapes: &Shapes, allowance: &mut Allowance) -> Result<String, Fault> {
        let mut values = HashMap::new();
        let mut choices = Vec::new();
        for object in shapes.options(shapes.root, allowance)? {
            object.spend(allowance)?;
            if object.properties.is_empty()
                && (object.other_properties != NEVER || !object.pattern_properties.is_empty())
            {
                choices.push(self.any_arguments(rules));
                continue;
            }
            let mut sequence = String::from("\"\"");
            for property in object.properties.iter().filter(|property| property.shape != NEVER) {
                let value = match values.get(&property.shape) {
                    Some(value) => String::clone(value),
                    None => self.value(rules, shapes, property.shape, allowance)?,
                };
                let optional = if property.is_required { "" } else { "?" };
                sequence += &format!(" ({} {value}){optional}", self.parameter_start(&property.name));
                values.insert(property.shape, value);
            }
            choices.push(sequence);
        }
        Ok(any_of(choices))
    }

    fn any_arguments(&self, rules: &mut Rules) -> String {
        format!("({} /[^<>\\n]+>\\n/ {})*", literal(self.parameter), self.bare(rules, "ANY"))
    }

    fn text_argument(&self, text: &str) -> String {
        format!("{} {text} {}", self.parameter_start(Tool::TEXT_PARAMETER), self.parameter_end())
    }

    fn escapes_text(&self) -> bool {
        false
    }
}

impl TaggedBody {
    fn parameter_start(&self, key: &str) -> String {
        literal(&format!("{}{key}>\n", self.parameter))
    }

    fn parameter_end(&self) -> String {
        literal(&format!("\n{}\n", self.end_parameter))
    }

    /// A parameter's value and closing tag.
    fn value(
        &self,
        rules: &mut Rules,
        shapes: &Shapes,
        id: ShapeId,
        allowance: &mut Allowance,
    ) -> Result<String, Fault> {
        let mut choices = Vec::new();
        let mut others = Vec::new();
        for option in shapes.options(id, allowance)? {
            let mut other = option.clone();
            if option.types.len() == TYPES.len() {
                // Without a type, a value is an object if it has properties, and otherwise any text.
                other.types = vec![if option.properties.is_empty() { "string" } else { "object" }];
            }
            if other.types.contains(&"string") {
                option.spend(allowance)?;
                choices.push(self.bare(rules, &bare_string(option, self.end_parameter)));
            }
            drop_strings(&mut other);
            if !other.types.is_empty() {
                others.push(other);
            }
        }
        if !others.is_empty() {
            let rule = json::rule(shapes, &Vec::from_iter(&others), Spacing::Python, allowance)?;
            choices.push(format!("{} {}", rules.add(&rule), self.parameter_end()));
        }
        Ok(rules.add(&any_of(choices)))
    }

    fn bare(&self, rules: &mut Rules, terminal: &str) -> String {
        rules.add_lazy(&format!("{terminal} {}", self.parameter_end()))
    }
}

fn drop_strings(plain: &mut Plain) {
    plain.types.retain(|&name| name != "string");
    for (_, limit) in &mut plain.limits {
        if let Value::Array(values) = limit {
            values.retain(|value| !value.is_string());
        }
    }
}

/// A terminal for the strings that a shape allows, written without quotes.
fn bare_string(plain: &Plain, end_tag: &str) -> String {
    let listed: Vec<_> = plain.limit("enum").flat_map(list).filter_map(Value::as_str).map(literal).collect();
    if !listed.is_empty() {
        return any_of(listed);
    }
    let mut patterns = Vec::new();
    for pattern in plain.limit("pattern").filter_map(Value::as_str) {
        let (before, pattern) = pattern.strip_prefix('^').map_or(("ANY", pattern), |rest| ("", rest));
        let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
        let (after, pattern) = anchored.map_or(("ANY", pattern), |rest| ("", rest));
        patterns.push(format!("({before} /{}/ {after})", llguidance::regex_to_lark(pattern, "dw")));
    }
    for format in plain.limit("format") {
        patterns.extend(match format.as_str() {
            Some("date") => Some(format!("/{DATE}/")),
            Some("time") => Some(format!("/{TIME}/")),
            Some("date-time") => Some(format!("/{DATE}T{TIME}/")),
            Some("uuid") => Some(format!("/{UUID}/")),
            _ => None,
        });
    }
    let length = |largest: usize| {
        let bounds = |keyword| plain.limit(keyword).filter_map(count).filter(|&bound| bound <= largest);
        let min = bounds("minLength").max().unwrap_or(0);
        let more = bounds("maxLength").min().map(|max| max.saturating_sub(min).to_string()).unwrap_or_default();
        // No line ends, and so no closing tag starts, before the value is long enough.
        format!("/[^\\n]{{{min}}}(?s:.){{0,{more}}}/")
    };
    let terminal =
        format!("({} & {} & ~(ANY {} ANY))", patterns.join(" & "), length(MAX_PATTERN_BOUND), literal(end_tag));
    let works = !patterns.is_empty() && compile(&format!("start: VALUE\nVALUE: {terminal}\n{TERMINALS}")).is_ok();
    if works { terminal } else { length(limits::MAX_COUNT) }
}

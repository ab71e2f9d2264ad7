//! The body of a call whose parameters stand between tags, with strings bare and every other value as JSON.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use serde_json::Value;

use super::calls::{CallBody, markup};
use super::shapes::{NEVER, Plain, ShapeId, Shapes};
use super::{Rules, Spacing, TERMINALS, any_of, compile, json, limits, literal};
use crate::chat::Tool;
use crate::chat::pattern::KEY;
use crate::chat::schema::keywords::{TYPES, count, list};
use crate::chat::schema::{Allowance, Fault};
use crate::chat::syntax::{Parameter, Tagged};

/// Beside a pattern, a larger bound on a bare string's length exhausts llguidance's lexer.
const MAX_PATTERN_BOUND: usize = 32;

const DATE: &str = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
const TIME: &str = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const UUID: &str = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}";

impl CallBody for Tagged {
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
                if let Entry::Vacant(entry) = values.entry(property.shape) {
                    entry.insert(value(self, rules, shapes, property.shape, allowance)?);
                }
                let forms = values[&property.shape].iter();
                let forms = forms.map(|(form, value)| format!("{} {value}", parameter_start(form, &property.name)));
                let optional = if property.is_required { "" } else { "?" };
                sequence += &format!(" {}{optional}", any_of(forms));
            }
            choices.push(sequence);
        }
        Ok(any_of(choices))
    }

    fn any_arguments(&self, rules: &mut Rules) -> String {
        let mut forms = Vec::new();
        for form in self.parameters() {
            let (before, after) = form.start.text.split_once(KEY).unwrap_or_default();
            forms.push(format!(
                "{} {} {}",
                literal(before),
                markup(r#"[^<>"\n]+"#, after, ""),
                bare(form, rules, "ANY")
            ));
        }
        format!("{}*", any_of(forms))
    }

    fn text_argument(&self, text: &str) -> String {
        let form = &self.strings[0];
        format!("{} {text} {}", parameter_start(form, Tool::TEXT_PARAMETER), literal(&form.end.text))
    }

    fn escapes_text(&self) -> bool {
        false
    }
}

fn parameter_start(form: &Parameter, key: &str) -> String {
    markup("", &form.start.text.replace(KEY, key), "")
}

/// The forms that a parameter of this shape may have, each with the rule for its value and closing tag.
fn value<'a>(
    syntax: &'a Tagged,
    rules: &mut Rules,
    shapes: &Shapes,
    id: ShapeId,
    allowance: &mut Allowance,
) -> Result<Vec<(&'a Parameter, String)>, Fault> {
    let mut strings = Vec::new();
    let mut others = Vec::new();
    for option in shapes.options(id, allowance)? {
        let mut other = option.clone();
        if option.types.len() == TYPES.len() {
            // Without a type, a value is an object if it has properties, and otherwise any text.
            other.types = vec![if option.properties.is_empty() { "string" } else { "object" }];
        }
        if other.types.contains(&"string") {
            option.spend(allowance)?;
            strings.push(option);
        }
        drop_strings(&mut other);
        if !other.types.is_empty() {
            others.push(other);
        }
    }
    let mut forms = Vec::new();
    for form in syntax.strings.iter().filter(|_| !strings.is_empty()) {
        let end = form.end.text.trim();
        let choices = any_of(strings.iter().map(|string| bare(form, rules, &bare_string(string, end))));
        forms.push((form, rules.add(&choices)));
    }
    if !others.is_empty() {
        let json = rules.add(&json::rule(shapes, &Vec::from_iter(&others), Spacing::Python, allowance)?);
        forms.push((&syntax.others, rules.add(&format!("{json} {}", literal(&syntax.others.end.text)))));
    }
    Ok(forms)
}

fn bare(form: &Parameter, rules: &mut Rules, terminal: &str) -> String {
    rules.add_lazy(&format!("{terminal} {}", literal(&form.end.text)))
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
pub(super) fn bare_string(plain: &Plain, end_tag: &str) -> String {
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
        // No closing tag starts before the value is long enough.
        format!("/[^\\n<]{{{min}}}(?s:.){{0,{more}}}/")
    };
    let terminal =
        format!("({} & {} & ~(ANY {} ANY))", patterns.join(" & "), length(MAX_PATTERN_BOUND), literal(end_tag));
    let works = !patterns.is_empty() && compile(&format!("start: VALUE\nVALUE: {terminal}\n{TERMINALS}")).is_ok();
    if works { terminal } else { length(limits::MAX_COUNT) }
}

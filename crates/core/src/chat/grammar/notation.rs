//! The body of a call in Gemma's or Python's notation.

use std::collections::HashSet;

use super::calls::CallBody;
use super::shapes::{ANY, NEVER, Plain, ShapeId, Shapes};
use super::tagged::bare_string;
use super::{Rules, Spacing, any_of, json, literal};
use crate::chat::Tool;
use crate::chat::notation::Notation;
use crate::chat::schema::keywords::{count, list};
use crate::chat::schema::{Allowance, Fault};

const BARE_KEY: &str = r#"/[^\s:=,(){}<"']+/"#;

impl CallBody for Notation {
    fn arguments(&self, rules: &mut Rules, shapes: &Shapes, allowance: &mut Allowance) -> Result<String, Fault> {
        let mut writer = Writer { notation: self, shapes, rules, known: HashSet::new(), open: Vec::new() };
        let mut choices = Vec::new();
        for object in shapes.options(shapes.root, allowance)? {
            object.spend(allowance)?;
            choices.push(writer.object(object, true));
        }
        while let Some(id) = writer.open.pop() {
            writer.define(id, allowance)?;
        }
        Ok(any_of(choices))
    }

    fn any_arguments(&self, rules: &mut Rules) -> String {
        let mut allowance = Allowance::new(&Default::default());
        let shapes = Shapes::of(&serde_json::json!({ "type": "object" }), 1, &mut allowance).expect("a schema of ours");
        let mut own = Rules::new(format!("{}a{}x", rules.prefix, rules.text.len()));
        let arguments = self.arguments(&mut own, &shapes, &mut allowance).expect("a schema of ours");
        rules.text += &own.text;
        arguments
    }

    fn text_argument(&self, text: &str) -> String {
        let marks = self.punctuation(true);
        let quote = if let Self::Gemma { quote } = self { quote } else { "\"" };
        let start = [marks.open, Tool::TEXT_PARAMETER, marks.colon, quote].concat();
        format!("{} {text} {}", literal(&start), literal(&[quote, marks.close].concat()))
    }

    fn escapes_text(&self) -> bool {
        *self == Self::Python
    }
}

/// Each shape has one rule, named before it is written, since shapes may refer to each other in circles.
struct Writer<'a> {
    notation: &'a Notation,
    shapes: &'a Shapes,
    rules: &'a mut Rules,
    known: HashSet<ShapeId>,
    /// Named and not yet written.
    open: Vec<ShapeId>,
}

impl Writer<'_> {
    fn value(&mut self, id: ShapeId) -> String {
        if self.known.insert(id) {
            self.open.push(id);
        }
        format!("{}s{id}", self.rules.prefix)
    }

    fn define(&mut self, id: ShapeId, allowance: &mut Allowance) -> Result<(), Fault> {
        let mut choices = Vec::new();
        for option in self.shapes.options(id, allowance)? {
            option.spend(allowance)?;
            // Here each listed item is a rule of its own, which takes three times the memory that it does in JSON.
            allowance.spend(2 * option.first_items.len())?;
            if let Some(values) = option.limit("enum").next() {
                choices.extend(list(values).iter().map(|value| self.constant(value)));
                continue;
            }
            for &kind in &option.types {
                match kind {
                    "object" => choices.push(self.object(option, false)),
                    "array" => choices.push(self.array(option)),
                    "boolean" => choices.extend([true, false].map(|value| self.constant(&value.into()))),
                    "null" => choices.push(self.constant(&().into())),
                    "string" => choices.push(self.string(option, allowance)?),
                    _ => choices.push(self.as_json(option, kind, allowance)?),
                }
            }
        }
        let name = self.value(id);
        self.rules.text += &format!("{name}: {}\n", any_of(choices));
        Ok(())
    }

    fn constant(&self, value: &serde_json::Value) -> String {
        let written = self.notation.write_value(value);
        match value.as_str() {
            Some(text) if *self.notation == Notation::Python && !written.contains(['\\', '\'']) => {
                any_of([literal(&written), literal(&format!("'{text}'"))])
            }
            // The quote is a lexeme of its own, as it is before any other string.
            Some(text) if let Notation::Gemma { quote } = self.notation => {
                format!("{} {}", literal(quote), literal(&[text, quote].concat()))
            }
            _ => literal(&written),
        }
    }

    fn string(&mut self, shape: &Plain, allowance: &mut Allowance) -> Result<String, Fault> {
        let quote = match self.notation {
            Notation::Gemma { quote } => quote,
            Notation::Python if shape.limits.is_empty() => return Ok(r#"/"([^"\\]|\\.)*"|'([^'\\]|\\.)*'/"#.into()),
            Notation::Python => return self.as_json(shape, "string", allowance),
        };
        let text = self.rules.add_lazy(&format!("{} {}", bare_string(shape, quote), literal(quote)));
        Ok(format!("{} {text}", literal(quote)))
    }

    fn as_json(&mut self, shape: &Plain, kind: &'static str, allowance: &mut Allowance) -> Result<String, Fault> {
        let only = Plain { types: vec![kind], ..shape.clone() };
        Ok(self.rules.add(&json::rule(self.shapes, &[&only], Spacing::Python, allowance)?))
    }

    fn array(&mut self, shape: &Plain) -> String {
        let comma = literal(self.notation.punctuation(false).comma);
        let min = shape.limit("minItems").filter_map(count).max().unwrap_or(0);
        let max = shape.limit("maxItems").filter_map(count).min();
        let mut fixed = shape.first_items.clone();
        if fixed.is_empty() {
            fixed.push(shape.other_items);
        }
        fixed.truncate(fixed.iter().position(|&id| id == NEVER).unwrap_or(fixed.len()).min(max.unwrap_or(usize::MAX)));

        // From the last item back to the first, each with all that may follow it.
        let mut rest = String::from("\"\"");
        if shape.other_items != NEVER && max.is_none_or(|max| max > fixed.len()) {
            let most = max.map(|max| (max - fixed.len()).to_string()).unwrap_or_default();
            rest = format!("({comma} {}){{{},{most}}}", self.value(shape.other_items), min.saturating_sub(fixed.len()));
        }
        for (place, &id) in fixed.iter().enumerate().rev() {
            let before = if place == 0 { "" } else { &comma };
            let optional = if place < min { "" } else { "?" };
            let item = format!("({before} {} {rest}){optional}", self.value(id));
            rest = self.rules.add(&item);
        }
        format!("\"[\" {rest} \"]\"")
    }

    fn object(&mut self, shape: &Plain, is_call: bool) -> String {
        let marks = self.notation.punctuation(is_call);
        let comma = literal(marks.comma);
        let mut properties = Vec::from_iter(shape.properties.iter().filter(|property| property.shape != NEVER));
        if matches!(self.notation, Notation::Gemma { .. }) {
            properties.sort_by_key(|property| property.name.to_lowercase());
        }

        // The members from each property on: where none came before it, and where a comma must.
        let mut first = String::from("\"\"");
        let mut later = first.clone();
        if properties.is_empty() && (shape.other_properties != NEVER || !shape.pattern_properties.is_empty()) {
            let key = if marks.quotes_keys { r#"/"[^"\\]*"|'[^'\\]*'/"# } else { BARE_KEY };
            let value = self.value(if shape.pattern_properties.is_empty() { shape.other_properties } else { ANY });
            let member = format!("{key} {} {value}", literal(marks.colon));
            first = format!("({member} ({comma} {member})*)?");
        }
        for property in properties.into_iter().rev() {
            let name = &property.name;
            let key = if marks.quotes_keys { self.constant(&name.as_str().into()) } else { literal(name) };
            let member = format!("{key} {} {} {later}", literal(marks.colon), self.value(property.shape));
            if property.is_required {
                later = self.rules.add(&format!("{comma} {member}"));
                first = self.rules.add(&member);
            } else {
                later = self.rules.add(&format!("{comma} {member} | {later}"));
                first = self.rules.add(&format!("{member} | {first}"));
            }
        }
        format!("{} {first} {}", literal(marks.open), literal(marks.close))
    }
}

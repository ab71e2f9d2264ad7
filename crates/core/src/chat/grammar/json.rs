//! Shapes as a grammar rule for JSON: a schema again, but one that llguidance compiles as it stands.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::Spacing;
use super::shapes::{ANY, NEVER, Plain, Shape, ShapeId, Shapes};
use crate::chat::schema::{Allowance, Fault};

/// Numbers the shapes that a rule needs, in the order in which they are met.
#[derive(Default)]
struct Definitions {
    order: Vec<ShapeId>,
    numbers: HashMap<ShapeId, usize>,
}

impl Definitions {
    fn refer_to(&mut self, id: ShapeId) -> Value {
        if id == ANY || id == NEVER {
            return (id == ANY).into();
        }
        let number = self.numbers.entry(id).or_insert_with(|| {
            self.order.push(id);
            self.order.len() - 1
        });
        json!({ "$ref": format!("#/$defs/{number}") })
    }
}

/// A rule for the values of any of the `options`.
pub(super) fn rule(
    shapes: &Shapes,
    options: &[&Plain],
    spacing: Spacing,
    allowance: &mut Allowance,
) -> Result<String, Fault> {
    let mut definitions = Definitions::default();
    let mut listed = Vec::new();
    for option in options {
        option.spend(allowance)?;
        listed.push(plain_schema(option, &mut |id| definitions.refer_to(id)));
    }
    let mut defined = Map::new();
    while let Some(&id) = definitions.order.get(defined.len()) {
        let schema = match &shapes.all[id] {
            Shape::Choice(options) => {
                allowance.spend(1 + options.len())?;
                json!({ "anyOf": Vec::from_iter(options.iter().map(|&id| definitions.refer_to(id))) })
            }
            Shape::Plain(plain) => {
                plain.spend(allowance)?;
                plain_schema(plain, &mut |id| definitions.refer_to(id))
            }
        };
        defined.insert(defined.len().to_string(), schema);
    }
    Ok(rule_for(json!({ "anyOf": listed, "$defs": defined }), spacing))
}

/// `inner` writes the schema of a member or an item.
pub(super) fn plain_schema(plain: &Plain, inner: &mut impl FnMut(ShapeId) -> Value) -> Value {
    if let [("enum", values)] = &plain.limits[..] {
        return json!({ "enum": values });
    }
    let has_fractions = plain.types.contains(&"number");
    let types = plain.types.iter().filter(|&&name| name != "integer" || !has_fractions);
    let mut schema = json!({ "type": Vec::from_iter(types) });
    if plain.types.contains(&"object") {
        let required = plain.properties.iter().filter(|property| property.is_required);
        schema["required"] = required.map(|property| property.name.as_str()).collect();
        schema["properties"] =
            plain.properties.iter().map(|property| (&property.name, inner(property.shape))).collect();
        schema["patternProperties"] =
            plain.pattern_properties.iter().map(|(pattern, id)| (pattern, inner(*id))).collect();
        schema["additionalProperties"] = inner(plain.other_properties);
    }
    if plain.types.contains(&"array") {
        schema["prefixItems"] = plain.first_items.iter().map(|&id| inner(id)).collect();
        schema["items"] = inner(plain.other_items);
    }
    let mut later = Vec::new();
    for (keyword, limit) in &plain.limits {
        if schema.get(keyword).is_some() {
            later.push(json!({ *keyword: limit }));
        } else {
            schema[keyword] = limit.clone();
        }
    }
    if !later.is_empty() {
        schema["allOf"] = later.into();
    }
    schema
}

pub(super) fn rule_for(mut schema: Value, spacing: Spacing) -> String {
    schema["x-guidance"] = match spacing {
        Spacing::Free => json!({ "whitespace_pattern": r" |\n{1,2}[ \t]{0,32}" }),
        Spacing::Python => json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": " }),
        Spacing::PythonOrCompact => {
            json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" })
        }
    };
    format!("%json {schema}")
}

//! The keywords of drafts 4 to 2020-12, and what each must hold. A null is the same as no keyword, except in `const`.

use serde_json::{Map, Value};

pub const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
pub const BOUNDS: [&str; 4] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
pub const COUNTS: [&str; 6] = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Schema,
    Schemas,
    /// One schema or, before draft 2020-12, a list.
    Items,
    NamedSchemas,
    /// For each name, a schema or a list of names.
    Dependencies,
    Types,
    Names,
    Values,
    Text,
    Flag,
    Count,
    Bound,
    Divisor,
}

const FORMS: [(Form, &str); 13] = [
    (
        Form::Schema,
        "additionalItems additionalProperties contains else if not propertyNames then unevaluatedItems unevaluatedProperties",
    ),
    (Form::Schemas, "allOf anyOf oneOf prefixItems"),
    (Form::Items, "items"),
    (Form::NamedSchemas, "dependentSchemas patternProperties properties"),
    (Form::Dependencies, "dependencies dependentRequired"),
    (Form::Types, "type"),
    (Form::Names, "required"),
    (Form::Values, "enum"),
    (Form::Text, "$dynamicRef $recursiveRef $ref format pattern"),
    (Form::Flag, "uniqueItems"),
    (Form::Count, "maxContains maxItems maxLength maxProperties minContains minItems minLength minProperties"),
    (Form::Bound, "exclusiveMaximum exclusiveMinimum maximum minimum"),
    (Form::Divisor, "multipleOf"),
];

impl Form {
    /// `None` for an annotation, or a word that no draft knows.
    pub fn of(key: &str) -> Option<(&'static str, Self)> {
        FORMS.iter().find_map(|&(form, keywords)| Some((keywords.split(' ').find(|&keyword| keyword == key)?, form)))
    }

    /// An error says what the value should have been.
    pub fn check(self, value: &Value) -> Result<(), &'static str> {
        let is_list_of = |value: &Value, is_item: fn(&Value) -> bool| {
            value.as_array().is_some_and(|items| items.iter().all(is_item))
        };
        let has_items = value.as_array().is_some_and(|items| !items.is_empty());
        let is_type: fn(&Value) -> bool = |name| TYPES.iter().any(|known| name == known);
        let is_dependency = |value: &Value| is_schema(value) || is_list_of(value, Value::is_string);
        let named = value.as_object().map(Map::values);
        let (fits, expected) = match self {
            Self::Schema => (is_schema(value), "a schema"),
            Self::Schemas => (has_items && is_list_of(value, is_schema), "a list of schemas"),
            Self::Items => (is_schema(value) || is_list_of(value, is_schema), "a schema"),
            Self::NamedSchemas => (named.is_some_and(|mut all| all.all(is_schema)), "an object of schemas"),
            Self::Dependencies => (named.is_some_and(|mut all| all.all(is_dependency)), "an object of lists of names"),
            Self::Types => (is_type(value) || (has_items && is_list_of(value, is_type)), "one of JSON Schema's types"),
            Self::Names => (is_list_of(value, Value::is_string), "a list of names"),
            Self::Values => (has_items, "a list of values"),
            Self::Text => (value.is_string(), "a string"),
            Self::Flag => (value.is_boolean(), "true or false"),
            Self::Count => (count(value).is_some(), "a whole number from 0"),
            Self::Bound => (value.is_number() || value.is_boolean(), "a number"),
            Self::Divisor => (value.as_f64().is_some_and(|number| number > 0.0), "a number above 0"),
        };
        if fits { Ok(()) } else { Err(expected) }
    }

    pub fn subschemas(self, value: &Value) -> Vec<&Value> {
        match (self, value) {
            (Self::Schemas | Self::Items, Value::Array(listed)) => listed.iter().collect(),
            (Self::Schema | Self::Items, _) => vec![value],
            (Self::NamedSchemas | Self::Dependencies, Value::Object(named)) => named.values().collect(),
            _ => Vec::new(),
        }
    }
}

pub fn is_schema(value: &Value) -> bool {
    value.is_object() || value.is_boolean()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

pub fn count(value: &Value) -> Option<usize> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as usize)
}

/// One of [`BOUNDS`]. In draft 4, the exclusive ones are switches beside the others.
pub fn bound<'a>(schema: &'a Value, keyword: &str) -> Option<&'a Value> {
    let value = match (keyword, &schema[keyword]) {
        ("exclusiveMinimum", Value::Bool(true)) => &schema["minimum"],
        ("exclusiveMaximum", Value::Bool(true)) => &schema["maximum"],
        (_, value) => value,
    };
    value.is_number().then_some(value)
}

/// The schemas of an array's first items, and the schema of the rest or null.
pub fn items(schema: &Value) -> (&[Value], &Value) {
    match &schema["items"] {
        Value::Array(first) => (first, &schema["additionalItems"]),
        rest => (list(&schema["prefixItems"]), rest),
    }
}

/// Whether `type` allows values of this one of [`TYPES`].
pub fn allows_type(schema: &Value, name: &str) -> bool {
    let names = &schema["type"];
    let covers = |named: &Value| named == name || (named == "number" && name == "integer");
    Form::Types.check(names).is_err() || covers(names) || list(names).iter().any(covers)
}

/// The narrowest of [`TYPES`]. 1.0 is an integer.
pub fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// A text that two values share if JSON Schema calls them equal.
pub fn identity(value: &Value) -> String {
    match value {
        Value::Number(number) if number.is_f64() => (number.as_f64().unwrap_or_default() + 0.0).to_string(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(identity)).join(",")),
        Value::Object(members) => {
            let mut members =
                Vec::from_iter(members.iter().map(|(name, value)| format!("{name:?}:{}", identity(value))));
            members.sort_unstable();
            format!("{{{}}}", members.join(","))
        }
        plain => plain.to_string(),
    }
}

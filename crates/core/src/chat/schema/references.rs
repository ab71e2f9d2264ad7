//! Where a schema's references lead. Nothing outside the schema is fetched.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::keywords::{list, members};

/// A dynamic reference leads where a plain one would, which is exact unless one schema extends another.
pub const KEYWORDS: [&str; 3] = ["$ref", "$dynamicRef", "$recursiveRef"];

pub struct References<'a> {
    root: &'a Value,
    /// Subschemas by the last segment of their `$id`, and by `#` and their anchor.
    named: HashMap<String, &'a Value>,
    /// For each subschema that has a reference, the nearest one around it with an `$id`.
    bases: HashMap<*const Value, &'a Value>,
}

impl<'a> References<'a> {
    pub fn new(root: &'a Value) -> Self {
        let mut references = Self { root, named: HashMap::new(), bases: HashMap::new() };
        references.index(root, root);
        references
    }

    /// The schemas that this one refers to. An error is a reference that leads nowhere.
    pub fn targets(&self, schema: &'a Value) -> Vec<Result<&'a Value, &'a str>> {
        let written = KEYWORDS.iter().filter_map(|&keyword| schema[keyword].as_str());
        written.map(|reference| self.resolve(schema, reference).ok_or(reference)).collect()
    }

    fn resolve(&self, from: &Value, reference: &str) -> Option<&'a Value> {
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let base = match document {
            "" => self.bases.get(&std::ptr::from_ref(from))?,
            _ => self.named.get(last_segment(document))?,
        };
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self.named.get(&format!("#{fragment}")).copied();
        }
        // Generators often give a subschema an `$id`, and still point into the root.
        follow(base, fragment).or_else(|| follow(self.root, fragment))
    }

    fn index(&mut self, value: &'a Value, mut base: &'a Value) {
        match value["$id"].as_str().or(value["id"].as_str()) {
            Some(anchor) if anchor.starts_with('#') => self.name(anchor.into(), value),
            Some(id) => {
                base = value;
                self.name(last_segment(id).into(), value);
            }
            None => {}
        }
        if let Some(anchor) = value["$anchor"].as_str().or(value["$dynamicAnchor"].as_str()) {
            self.name(format!("#{anchor}"), value);
        }
        if KEYWORDS.iter().any(|&keyword| value[keyword].is_string()) {
            self.bases.insert(value, base);
        }
        for inner in members(value).map(|(_, member)| member).chain(list(value)) {
            self.index(inner, base);
        }
    }

    fn name(&mut self, name: String, schema: &'a Value) {
        self.named.entry(name).or_insert(schema);
    }
}

/// `pointer` is a URI's fragment.
pub fn follow<'a>(base: &'a Value, pointer: &str) -> Option<&'a Value> {
    base.pointer(&percent_decode_str(pointer).decode_utf8_lossy())
}

fn last_segment(id: &str) -> &str {
    id.trim_end_matches('#').rsplit('/').next().unwrap_or(id)
}

//! What a tool syntax tells the grammar, and the body of a call that is JSON.

use serde_json::json;

use super::shapes::Shapes;
use super::{Rules, Spacing, json, literal};
use crate::chat::Tool;
use crate::chat::schema::{Allowance, Fault};

pub struct CallGrammar {
    pub openers: &'static [Opener],
    /// An answer that starts with `{` is a call too.
    pub untagged: bool,
    /// From the end of one call's body to the next one's name. `None` if an answer has only one call.
    pub between: Option<&'static str>,
    /// After the last call's body.
    pub end: &'static str,
    pub body: &'static dyn CallBody,
}

pub struct Opener {
    pub marker: &'static str,
    /// What comes between it and the first call's name.
    pub lead: &'static str,
    /// A forced call starts with one of the usual openers.
    pub is_usual: bool,
}

/// Writes the rules for one call, from its name on.
pub trait CallBody {
    fn call(&self, name: &str, arguments: &str) -> String;
    /// Arguments of these shapes.
    fn arguments(&self, rules: &mut Rules, shapes: &Shapes, allowance: &mut Allowance) -> Result<String, Fault>;
    fn any_arguments(&self, rules: &mut Rules) -> String;
    /// The only argument of a tool that takes bare text, given the rule for that.
    fn text_argument(&self, text: &str) -> String;
    /// Whether that text stands in a JSON string.
    fn escapes_text(&self) -> bool;
}

/// `"name": NAME, "KEY": {...}}`
pub struct JsonBody {
    pub arguments_key: &'static str,
}

impl CallBody for JsonBody {
    fn call(&self, name: &str, arguments: &str) -> String {
        let head = format!("\"name\": {}, \"{}\": ", json!(name), self.arguments_key);
        format!("{} {arguments} \"}}\"", literal(&head))
    }

    fn arguments(&self, rules: &mut Rules, shapes: &Shapes, allowance: &mut Allowance) -> Result<String, Fault> {
        rules.json(shapes, Spacing::Python, allowance)
    }

    fn any_arguments(&self, rules: &mut Rules) -> String {
        rules.add(&json::rule_for(json!({ "type": "object" }), Spacing::Python))
    }

    fn text_argument(&self, text: &str) -> String {
        format!("{} {text} {}", literal(&format!("{{\"{}\": \"", Tool::TEXT_PARAMETER)), literal("\"}"))
    }

    fn escapes_text(&self) -> bool {
        true
    }
}

//! The rules for calls: their markup, and the body of one that is JSON.

use super::shapes::Shapes;
use super::{Rules, Spacing, any_of, literal};
use crate::chat::Tool;
use crate::chat::pattern::{MAX_WORD_BYTES, NAME, WORD};
use crate::chat::schema::{Allowance, Fault};
use crate::chat::syntax::{Body, Syntax};

/// Templates differ in the line breaks around calls, and models do not keep to them.
const BREAKS: &str = r"\n{0,2}";

/// Writes the rules for a call's arguments.
pub(super) trait CallBody {
    /// Arguments of these shapes.
    fn arguments(&self, rules: &mut Rules, shapes: &Shapes, allowance: &mut Allowance) -> Result<String, Fault>;
    fn any_arguments(&self, rules: &mut Rules) -> String;
    /// The only argument of a tool that takes bare text, given the rule for that.
    fn text_argument(&self, text: &str) -> String;
    /// Whether that text stands in a string with escapes.
    fn escapes_text(&self) -> bool;
}

pub(super) fn call_body(syntax: &Syntax) -> &dyn CallBody {
    match &syntax.body {
        Body::Json { may_be_compact: false } => &Spacing::Python,
        Body::Json { may_be_compact: true } => &Spacing::PythonOrCompact,
        Body::Tagged(tagged) => &**tagged,
        Body::Literal(notation) => notation,
    }
}

/// The tools that may be called, each with the rule for its arguments.
pub(super) struct Callable<'a> {
    pub syntax: &'a Syntax,
    pub tools: Vec<(&'a str, String)>,
    pub is_single: bool,
}

impl Callable<'_> {
    /// All of an answer's calls. `opening` is what remains of one of the syntax's.
    pub fn calls(&self, opening: &str, rules: &mut Rules) -> String {
        let gap = if matches!(self.syntax.body, Body::Tagged(_)) { BREAKS } else { "" };
        let first = self.call("", opening, rules);
        let more = match &self.syntax.between {
            Some(between) if !self.is_single => format!("({})*", self.call(gap, &between.text, rules)),
            _ => String::new(),
        };
        // One lexeme with its line breaks, or the lexer would take them for the start of another call.
        let closing = self.syntax.closing.text.trim_end();
        let closing = if closing.is_empty() { "\"\"".into() } else { markup(gap, closing, BREAKS) };
        rules.add(&format!("{first} {more} {closing}"))
    }

    fn call(&self, gap: &str, head: &str, rules: &mut Rules) -> String {
        let (lead, named) = head.split_at(head.find(NAME).unwrap_or(head.len()));
        let mut each = Vec::new();
        for (name, arguments) in &self.tools {
            each.push(format!("{} {arguments}", markup("", &named.replace(NAME, name), "")));
        }
        format!("{} {}", markup(gap, lead, ""), rules.add(&any_of(each)))
    }
}

/// One lexeme for text that may have holes for words, between two regular expressions.
pub(super) fn markup(before: &str, text: &str, after: &str) -> String {
    if before.is_empty() && after.is_empty() && !text.contains(WORD) {
        return literal(text);
    }
    format!("/{before}{}{after}/", pattern(text))
}

/// The same text as a regular expression in Lark.
pub(super) fn pattern(text: &str) -> String {
    let word = format!("[A-Za-z0-9_-]{{1,{MAX_WORD_BYTES}}}");
    Vec::from_iter(text.split(WORD).map(regex::escape)).join(&word).replace('\n', r"\n").replace('/', r"\/")
}

/// llguidance's own JSON has fewer escapes than models use. The parser mends a wrong one, but only in a parameter's
/// own string.
const ANY_OBJECT: &str = r#"%lark {
start: /\s{0,16}\{/ (KEY (LOOSE | value) ("," KEY (LOOSE | value))*)? /\s{0,64}\}/
value: SCALAR | /\s{0,64}\[/ (value ("," value)*)? /\s{0,64}\]/ | /\s{0,64}\{/ (KEY value ("," KEY value)*)? /\s{0,64}\}/
KEY: /\s{0,64}/ STRING / ?:/
SCALAR: /\s{0,64}/ (STRING | /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null/)
STRING: /"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/
LOOSE: /\s{0,64}"([^"\\\n]|\\.)*"/
}"#;

impl CallBody for Spacing {
    fn arguments(&self, rules: &mut Rules, shapes: &Shapes, allowance: &mut Allowance) -> Result<String, Fault> {
        rules.json(shapes, *self, allowance)
    }

    fn any_arguments(&self, rules: &mut Rules) -> String {
        rules.add(ANY_OBJECT)
    }

    fn text_argument(&self, text: &str) -> String {
        format!("{} {text} {}", literal(&format!("{{\"{}\": \"", Tool::TEXT_PARAMETER)), literal("\"}"))
    }

    fn escapes_text(&self) -> bool {
        true
    }
}

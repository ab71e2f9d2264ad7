//! The Lark grammar of a tool that takes bare text.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use super::compile;
use crate::chat::schema::{Allowance, Fault, MAX_DEPTH, MAX_PATTERN_BYTES};

/// These bring in a schema, a list or limits of their own, which the allowance would not see.
const DIRECTIVES: [&str; 4] = ["%json", "%lark", "%llguidance", "%regex"];

/// A string, a comment, a pattern, the head of a definition, a terminal's name, or any other word or character.
static LEXEME: LazyLock<Regex> = LazyLock::new(|| {
    let head = r"(?m:^[ \t]*[!?]?(?<head>[\w-]+)[^:\n\x22/|]*:)";
    let pattern =
        [r#""(?:[^"\\]|\\.)*""#, r"(?<comment>(?://|#).*)", r"/(?:[^/\\]|\\.)+/", head, r"[\w-]+|\S"].join("|");
    Regex::new(&pattern).expect("a pattern of ours")
});

/// A Lark grammar for exactly the texts that match `pattern`.
pub fn regex_grammar(pattern: &str) -> String {
    format!("start: /{}/", llguidance::regex_to_lark(pattern, ""))
}

/// The grammar as a rule. Inside a JSON string that works only for one whose texts need no escapes.
pub(super) fn rule(grammar: &str, in_json: bool, allowance: &mut Allowance) -> Result<String, Fault> {
    allowance.spend_pattern(grammar.len())?;
    if in_json && (grammar.contains(['/', '\\', '%', '~', '<']) || grammar.contains("..")) {
        return Err(Fault::Uncompilable(
            "this model writes calls as JSON, where only plain words can be enforced".into(),
        ));
    }
    if let Some(directive) = DIRECTIVES.iter().find(|&directive| grammar.contains(directive)) {
        return Err(Fault::Uncompilable(format!("{directive} is not supported")));
    }
    let mut definitions: HashMap<&str, Vec<&str>> = HashMap::new();
    let mut head = "";
    for lexeme in LEXEME.captures_iter(grammar).filter(|lexeme| lexeme.name("comment").is_none()) {
        match lexeme.name("head") {
            Some(name) => head = name.as_str(),
            None => definitions.entry(head).or_default().push(lexeme.get_match().as_str()),
        }
    }
    for (name, body) in &definitions {
        // Its cost is exponential in its operands.
        if body.contains(&"&") {
            return Err(Fault::Uncompilable("`&` is not supported".into()));
        }
        // A rule's parts stay apart, unless it has options, which make it one lexeme.
        let is_lexeme = is_terminal(name) || grammar.contains(&format!("{name}["));
        for parts in body.chunks(if is_lexeme { body.len() } else { 1 }) {
            let mut bytes = 0;
            weigh(parts, &definitions, 0, &mut bytes)?;
            allowance.spend_text(bytes)?;
        }
    }
    compile(grammar)?;
    Ok(format!("%lark {{\n{grammar}\n}}"))
}

fn is_terminal(name: &str) -> bool {
    name.trim_start_matches('_').starts_with(char::is_uppercase)
}

/// Counts the bytes of the pattern that these parts make once their terminals are written out.
fn weigh(parts: &[&str], definitions: &HashMap<&str, Vec<&str>>, depth: usize, bytes: &mut usize) -> Result<(), Fault> {
    if depth > MAX_DEPTH {
        return Err(Fault::TooDeep);
    }
    for part in parts {
        // A plain string costs a lexer no more than one character of a pattern.
        *bytes += if part.starts_with('/') { part.len() - part.len().min(2) } else { 1 };
        if *bytes > MAX_PATTERN_BYTES {
            return Err(Fault::LongPattern);
        }
        if is_terminal(part)
            && let Some(body) = definitions.get(part)
        {
            weigh(body, definitions, depth + 1, bytes)?;
        }
    }
    Ok(())
}

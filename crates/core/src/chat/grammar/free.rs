//! The rules for an answer that nothing was promised of: any text, but a call that the model opens is well formed.
//!
//! They hold the names of the tools and the brackets of the arguments. They leave the model its own spacing, and
//! whatever the parser can do without.

use super::answer::trigger;
use super::calls::{call_body, pattern};
use super::{Rules, any_of, literal};
use crate::chat::Tool;
use crate::chat::framing::Framing;
use crate::chat::pattern::{KEY, NAME, Pattern, is_tag, lexemes};
use crate::chat::syntax::{Body, Syntax, Tagged};

const SPACES: &str = r"\s{0,16}";

pub(super) fn write(tools: &[&Tool], syntax: &Syntax, framing: &Framing) -> String {
    let mut rules = Rules::new("r".into());
    let mut between = syntax.between.as_ref().map(|between| between.text.as_str());
    let arguments = match &syntax.body {
        Body::Tagged(tagged) => {
            between = between.and_then(|between| between.strip_prefix(tagged.ends.first()?.first()));
            parameters(tagged, &mut rules)
        }
        Body::Json { .. } | Body::Literal(_) => call_body(syntax).any_arguments(&mut rules),
    };
    let arguments = rules.add(&arguments);
    let named = |head: &str, rules: &mut Rules| {
        let heads = tools.iter().map(|tool| format!("/{}/", loosely(head).replace(NAME, &pattern(&tool.name))));
        rules.add(&format!("{} {arguments}", any_of(heads)))
    };

    let mut calls = Vec::new();
    for opening in syntax.openings.iter().chain(&syntax.rare_openings) {
        let Some(trigger) = distinct_start(opening, framing) else { continue };
        let opened = rules.add_lazy(&format!("ANY {}", literal(trigger)));
        let gap =
            if trigger.ends_with(['>', ']']) && !opening.text[trigger.len()..].starts_with(NAME) { SPACES } else { "" };
        let (lead, head) = split_at_name(&opening.text[trigger.len()..]);
        let lead = if lead.is_empty() { String::new() } else { format!("/{gap}{}/", loosely(lead)) };
        calls.push(format!("{opened} {lead} {}", named(head, &mut rules)));
    }
    // Free text may follow a call too, so only a lazy rule can take the start of the next from it.
    let mut more = String::new();
    if let Some((lead, head)) = between.map(split_at_name).filter(|(lead, _)| !lead.is_empty()) {
        let next = rules.add_lazy(&format!("/{SPACES}{}/", loosely(lead.trim_start())));
        more = format!("({next} {})*", named(head, &mut rules));
    }
    let calls = if calls.is_empty() { String::new() } else { format!("({} {more})*", any_of(calls)) };
    format!("answer: {calls} ANY\n{}", rules.text)
}

/// The start of an opening that shows a call to be meant, if it has one before its name.
fn distinct_start<'a>(opening: &'a Pattern, framing: &Framing) -> Option<&'a str> {
    let start = trigger(opening, framing);
    let lead = split_at_name(&opening.text).0;
    if is_tag(opening.first()) && !framing.spells(start) {
        Some(start)
    } else {
        lead.ends_with("functions.").then_some(lead)
    }
}

/// Spaces before the name go with it.
fn split_at_name(head: &str) -> (&str, &str) {
    let name = head.find(NAME).unwrap_or(head.len());
    head.split_at(head[..name].trim_end().len())
}

/// The parameters and the first tag after them. Only that tag tells the end of a value from the same text within one.
fn parameters(tagged: &Tagged, rules: &mut Rules) -> String {
    let ends = Vec::from_iter(tagged.ends.iter().map(|end| pattern(&end.text))).join("|");
    let mut closings =
        Vec::from_iter(tagged.parameters().map(|form| format!(r"{}\s*({ends})", loosely(form.end.text.trim()))));
    closings.extend(tagged.early_end().map(pattern));
    let values = rules.add_lazy(&format!("ANY /{}/", closings.join("|")));
    let starts = tagged.parameters().map(|form| loosely(form.start.text.trim()).replace(KEY, r#"[^<>"\n]+"#));
    format!("(/{SPACES}({ends})/ | /{SPACES}({})/ {values})", Vec::from_iter(starts).join("|"))
}

/// A regular expression for this markup with any spacing between its parts. A name's or a key's hole stays.
fn loosely(text: &str) -> String {
    let mut loose = String::new();
    let mut last = "";
    for lexeme in lexemes(text.trim_end()) {
        let is_space = lexeme.trim().is_empty();
        let may_part = is_space
            || (matches!(last, "[" | "{") && matches!(lexeme, "{" | "\""))
            || (!last.is_empty() && is_tag(lexeme));
        if may_part && !loose.ends_with(SPACES) {
            loose += SPACES;
        }
        if lexeme == NAME || lexeme == KEY {
            loose += lexeme;
        } else if !is_space {
            loose += &pattern(lexeme);
        }
        last = lexeme;
    }
    loose
}

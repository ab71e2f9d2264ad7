//! Where models write calls in other ways than their templates do.

use std::sync::LazyLock;

use regex::Regex;

use super::{Body, Place, Start, Syntax, known};
use crate::chat::pattern::{NAME, Pattern, is_tag};

/// An opening that leads into an object with the name and the arguments, which models write in either order.
static OBJECT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\[?\s*\{\s*"name":\s*"\{name\}",\s*"(arguments|parameters)":\s*$"#).expect("a pattern of ours")
});

/// Completes a syntax that has only its template's opening.
pub(super) fn add(syntax: &mut Syntax) {
    let own = syntax.openings[0].text.clone();
    let is_granite = own.starts_with("<tool_call>[");
    if is_granite {
        syntax.openings.push(Pattern::new(&own.replace("<tool_call>", "<|tool_call|>")));
    }
    if own.starts_with('{') && OBJECT.is_match(&own) {
        syntax.openings.push(Pattern::new(&format!("<|python_tag|>{own}")));
    }
    if own.contains("[CALL_ID]") {
        syntax.openings.push(Pattern::new(&own.replace("[CALL_ID]{word}", "")));
    }
    // Qwen may skip the outer tag.
    if let Some(at) = own.find("<function=").filter(|&at| at > 0) {
        syntax.rare_openings.push(Pattern::new(&own[at..]));
    }
    if own.contains("to=functions.") {
        add_harmony(syntax);
    }

    for opening in syntax.openings.iter().chain(&syntax.rare_openings) {
        let place = if is_tag(opening.first()) { Place::Anywhere } else { Place::First };
        match OBJECT.find(&opening.text) {
            Some(object) if object.start() == 0 => syntax.starts.push(start("", "{", None, place)),
            Some(object) => syntax.starts.extend(objects(&opening.text[..object.start()], place)),
            None => syntax.starts.extend(named(&opening.text, &syntax.body, place)),
        }
    }
    if let Some(between) = syntax.between.as_ref().filter(|_| !OBJECT.is_match(&own)) {
        syntax.starts.extend(named(&between.text, &syntax.body, Place::AfterCall));
    }
    // Many syntaxes share this tag, and models stray from one into another.
    if own.starts_with("<tool_call>") {
        syntax.starts.extend(objects("<tool_call>", Place::Anywhere));
        syntax.starts.extend(named("<tool_call><function={name}>", &known::xml_body(), Place::Anywhere));
    }
    if is_granite {
        syntax.starts.extend(objects("", Place::FirstIfFree));
    }
}

/// OpenAI's guide to Harmony allows the recipient before or after the channel, and a format or none.
fn add_harmony(syntax: &mut Syntax) {
    syntax.body = Body::Json { may_be_compact: true };
    for channel in ["commentary", "analysis"] {
        for recipient in ["functions.{name}", "{name}"] {
            for format in ["", " json", " <|constrain|>json", " code"] {
                let is_usual = channel == "commentary" && recipient != "{name}" && format.ends_with("json");
                let list = if is_usual { &mut syntax.openings } else { &mut syntax.rare_openings };
                list.push(Pattern::new(&format!("<|channel|>{channel} to={recipient}{format}<|message|>")));
                list.push(Pattern::new(&format!(" to={recipient}<|channel|>{channel}{format}<|message|>")));
            }
        }
    }
}

/// One object after the `tag`, or a list of them.
fn objects(tag: &str, place: Place) -> [Start; 2] {
    ["{", "["].map(|bracket| start(tag, bracket, None, place))
}

/// A head that has the tool's name, and then the arguments.
fn named(head: &str, body: &Body, place: Place) -> Vec<Start> {
    match body {
        Body::Json { .. } => vec![start(&format!("{head}{{"), "", Some(body), place)],
        Body::Literal(notation) => {
            vec![start(&[head, notation.punctuation(true).open].concat(), "", Some(body), place)]
        }
        // Only the next tag shows where the name ends, and that it is one.
        Body::Tagged(tagged) if head.trim_end().ends_with(NAME) => {
            tagged.next_tags().map(|next| start(head, next.first(), Some(body), place)).collect()
        }
        Body::Tagged(_) => vec![start(head, "", Some(body), place)],
    }
}

fn start(head: &str, ahead: &str, body: Option<&Body>, place: Place) -> Start {
    Start { pattern: Pattern::new(&[head, ahead].concat()), lookahead: ahead.len(), body: body.cloned(), place }
}

//! Which markup the parser looks for at each point of an answer, and what it means.

use super::{Opening, Rules};
use crate::chat::pattern::{Pattern, is_control};
use crate::chat::syntax::{Body, Place, Syntax};

#[derive(Clone)]
pub(super) enum Cue {
    Reasoning,
    Text,
    /// With the fields of a [`Start`](crate::chat::syntax::Start).
    Call {
        body: Option<Body>,
        lookahead: usize,
    },
    /// Markup that is only dropped.
    Nothing,
}

#[derive(Clone, Copy)]
pub(super) struct Situation {
    pub is_reasoning: bool,
    /// The prompt left it to the model, which has written no markup yet.
    pub may_reason: bool,
    /// Whether the present stretch of reasoning or text has a word yet.
    pub has_words: bool,
    pub has_called: bool,
}

/// Of two that match the same text, the first counts.
pub(super) fn cues(rules: &Rules, now: Situation) -> Vec<(Pattern, Cue)> {
    let framing = &rules.framing;
    let is_first = !now.has_words && !now.is_reasoning;
    let mut cues = Vec::new();
    if is_first && (now.may_reason || framing.has_headers()) {
        cues.push((framing.reasoning_start.clone(), Cue::Reasoning));
    }
    if is_first {
        cues.extend(framing.text_starts.iter().map(|start| (start.clone(), Cue::Text)));
    }
    if now.is_reasoning || framing.has_headers() {
        cues.push((framing.reasoning_end.clone(), Cue::Text));
    } else if now.has_called && rules.opening != Opening::Answer {
        // A call ended the reasoning, and the model does so once more.
        cues.push((framing.reasoning_end.clone(), Cue::Nothing));
    }
    if framing.has_headers() {
        cues.push((Pattern::new(framing.reasoning_end.first()), Cue::Text));
    }
    if !now.is_reasoning {
        cues.push((framing.text_end.clone(), Cue::Nothing));
    }
    if let Some(syntax) = &rules.syntax {
        let may_call = if now.is_reasoning { !rules.constrained } else { !(rules.json_text && now.has_words) };
        if may_call {
            add_starts(syntax, rules.constrained, now, &mut cues);
        }
        if now.has_called && is_first {
            cues.push((syntax.closing.clone(), Cue::Nothing));
        }
        if now.has_called {
            let strays = ["</tool_call>", "</function>"];
            cues.extend(syntax.closing.tags().chain(strays).map(|tag| (Pattern::new(tag), Cue::Nothing)));
        }
    }
    cues.retain(|(pattern, _)| !pattern.is_empty());
    cues
}

fn add_starts(syntax: &Syntax, is_constrained: bool, now: Situation, cues: &mut Vec<(Pattern, Cue)>) {
    let is_first = !now.has_words && !now.is_reasoning;
    for start in &syntax.starts {
        let counts = match start.place {
            Place::Anywhere => true,
            Place::First => is_first,
            Place::FirstIfFree => is_first && !is_constrained,
            Place::AfterCall => is_first && now.has_called,
        };
        if counts {
            cues.push((start.pattern.clone(), Cue::Call { body: start.body.clone(), lookahead: start.lookahead }));
        }
    }
    // These are never shown, even if no call follows.
    for tag in syntax.openings.iter().map(Pattern::first).filter(|tag| is_control(tag)) {
        cues.push((Pattern::new(tag), Cue::Nothing));
    }
}

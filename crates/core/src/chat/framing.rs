//! The markup that a model puts around its reasoning and its text.

use super::output::Opening;
use super::pattern::{Pattern, is_tag, lexemes, shared_start, tag_starts};

/// For templates that ask for reasoning and never show any. The first is the usual one.
const KNOWN: [(&str, &str); 3] =
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|START_THINKING|>", "<|END_THINKING|>")];

/// Models with channels also start text in these ways: to announce a call, and for JSON.
const OTHER_TEXT_STARTS: [(&str, &str); 3] =
    [("|>final<|", "|>commentary<|"), ("|>final<|", "|>final <|constrain|>json<|"), ("to=user<|", "to=commentary<|")];

#[derive(Debug, Clone, Default)]
pub(super) struct Framing {
    /// Both are empty for a model that does not reason.
    pub reasoning_start: Pattern,
    pub reasoning_end: Pattern,
    /// None, unless every part of a turn has a header, as Harmony's channels do. The first is the template's.
    pub text_starts: Vec<Pattern>,
    pub text_end: Pattern,
}

/// What a template writes, from the end of the user's words on.
pub(super) struct Samples<'a> {
    /// The generation prompt.
    pub prompt: &'a str,
    /// Around the text of a turn without reasoning, up to the token that ends it.
    pub before_text: &'a str,
    pub after_text: &'a str,
    /// What comes before the reasoning, and what from there to the text.
    pub reasoning: Option<(&'a str, &'a str)>,
}

impl Framing {
    pub fn learn(samples: &Samples, source: &str) -> Self {
        let known = KNOWN.iter().find(|(start, end)| source.contains(start) || source.contains(end));
        let (start, end) = match (samples.reasoning, known) {
            (Some((before, after)), _) if !after.trim().is_empty() => {
                (reasoning_start(samples.prompt, before, after), after.into())
            }
            (_, Some((start, end))) => (*start, format!("\n{end}\n\n")),
            (_, None) => ("", String::new()),
        };
        let mut framing =
            Self { reasoning_start: Pattern::new(start), reasoning_end: Pattern::new(&end), ..Self::default() };

        let header = framing.after_prompt(samples.prompt, samples.before_text).trim_matches('\n');
        if lexemes(header).last().is_some_and(is_tag) && header.trim() != start.trim() {
            framing.reasoning_end = Pattern::new(end.strip_suffix(header).unwrap_or(&end));
            framing.text_starts.push(Pattern::new(header));
            for (usual, other) in OTHER_TEXT_STARTS {
                if header.contains(usual) {
                    framing.text_starts.push(Pattern::new(&header.replace(usual, other)));
                }
            }
        }
        if lexemes(samples.after_text.trim_start()).next().is_some_and(is_tag) {
            framing.text_end = Pattern::new(samples.after_text);
        }
        framing
    }

    /// What the model would write of a turn that the template rendered: not the prompt, nor an empty reasoning.
    pub fn after_prompt<'a>(&self, prompt: &str, turn: &'a str) -> &'a str {
        let written = &turn[shared_start(prompt, turn)..];
        let start = self.reasoning_start.text.trim();
        let end = self.reasoning_end.text.trim();
        let opened = written.trim_start().strip_prefix(start).unwrap_or(written);
        match opened.trim_start().strip_prefix(end) {
            Some(rest) if !end.is_empty() => rest,
            _ => written,
        }
    }

    pub fn has_reasoning(&self) -> bool {
        !self.reasoning_end.is_empty()
    }

    pub fn has_headers(&self) -> bool {
        !self.text_starts.is_empty()
    }

    pub fn text_start(&self) -> &str {
        self.text_starts.first().map_or("", |start| &start.text)
    }

    /// Whether the text is part of this markup.
    pub fn spells(&self, text: &str) -> bool {
        let ends = [&self.reasoning_start, &self.reasoning_end, &self.text_end];
        ends.into_iter().chain(&self.text_starts).any(|pattern| pattern.text.contains(text))
    }

    /// Where a prompt leaves the model.
    pub fn opening(&self, prompt: &str) -> Opening {
        let ends_with = |pattern: &Pattern| !pattern.is_empty() && prompt.trim_end().ends_with(pattern.text.trim());
        if ends_with(&self.reasoning_start) {
            Opening::Reasoning
        } else if self.has_reasoning() && (self.has_headers() || !ends_with(&self.reasoning_end)) {
            Opening::Either
        } else {
            Opening::Answer
        }
    }

    #[cfg(test)]
    pub fn think() -> Self {
        Self::learn(&Samples { prompt: "", before_text: "", after_text: "", reasoning: None }, KNOWN[0].0)
    }
}

/// What opens the reasoning, which stands between `before` and `after`.
fn reasoning_start<'a>(prompt: &'a str, before: &'a str, after: &str) -> &'a str {
    let written = &before[shared_start(prompt, before)..];
    if !written.trim().is_empty() {
        return written;
    }
    // The prompt has opened it, and perhaps closed it too.
    let opened = if prompt.contains(after.trim()) { before } else { prompt };
    let tells_apart = |&at: &usize| !after.contains(opened[at..].trim_end());
    tag_starts(opened).into_iter().rfind(tells_apart).map_or("", |at| &opened[at..])
}

//! Tries a template out, to learn what it renders and how its model writes.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::framing::{Framing, Samples};
use super::guard::Guard;
use super::output::{Rules, read_turn};
use super::pattern::{is_tag, lexemes};
use super::shaper::{Caps, Ids, Quirks, ReasoningField};
use super::syntax::{self, Syntax, known};
use super::template::Template;
use super::{Call, Interest, Message, Tool, ToolInput, Turn};
use crate::store::vocab::TURN_ENDS;

/// No template has these words.
const USER: &str = "probeuser";
const SYSTEM: &str = "probesystem";
const TEXT: &str = "probeanswer";
const REASONING: &str = "probereasoning";
const RESULT: &str = "proberesult";
const TOOLS: [&str; 2] = ["probefirst", "probesecond"];

pub(super) struct Findings {
    pub caps: Caps,
    pub framing: Framing,
    /// `None` if the template has none that can be read.
    pub syntax: Option<Syntax>,
}

#[derive(Clone, Copy)]
pub(super) struct Probe<'a> {
    pub template: &'a Template,
    pub guard: &'a Guard,
    /// The spellings of the tokens that end a turn.
    pub stops: &'a [String],
    pub caps: Caps,
}

impl Probe<'_> {
    pub fn run(self) -> Findings {
        let probe = self.with_content_form();
        let mut with_calls = Quirks::all().into_iter().map(|quirks| probe.with(Caps { quirks, ..probe.caps }));
        let shows_calls = |probe: &Probe| probe.shows(&[user(), calling(1), result()], &[], &[TOOLS[0]]);
        let mut plainest = None;
        while let Some(probe) = with_calls.find(shows_calls) {
            let (probe, framing) = probe.with_framing();
            if let Some(syntax) = probe.syntax(&framing) {
                return Findings { caps: probe.caps(true), framing, syntax: Some(syntax) };
            }
            plainest = plainest.or(Some(probe));
        }
        let (probe, framing) = plainest.unwrap_or(probe).with_framing();
        let syntax = known::mentioned_in(&self.template.source);
        Findings { caps: probe.caps(syntax.is_some()), framing, syntax }
    }

    /// How many messages of the user's a conversation may have before the template leaves one out.
    /// A template that refuses a conversation loses nothing in silence.
    pub fn shown_turns(&self) -> usize {
        let words = ["70000001", "70000002"];
        let [first, second] = words.map(|word| Message::User(String::from(word).into()));
        let messages = [first, Message::Assistant(Turn { text: "-".into(), ..Turn::default() }), second];
        for turns in 1..=words.len() {
            let text = self.render(&messages[..2 * turns - 1], &[], Map::new());
            if text.is_some_and(|text| !words[..turns].iter().all(|word| text.contains(word))) {
                return turns - 1;
            }
        }
        usize::MAX
    }

    fn with(self, caps: Caps) -> Self {
        Self { caps, ..self }
    }

    fn render(&self, messages: &[Message], tools: &[Tool], more: Map<String, Value>) -> Option<String> {
        let mut variables = self.template.variables(messages, tools, self.caps, self.guard);
        variables.extend(more);
        self.template.jinja.render(&variables, &Interest::default()).ok()
    }

    /// Whether the prompt has these words, in this order.
    fn shows(&self, messages: &[Message], tools: &[Tool], words: &[&str]) -> bool {
        let text = self.render(messages, tools, Map::new()).unwrap_or_default();
        words.iter().try_fold(text.as_str(), |rest, word| Some(rest.split_once(word)?.1)).is_some()
    }

    /// What follows the user's words when this turn ends the conversation, or with none, the generation prompt.
    fn ending(&self, turn: Option<Turn>) -> Option<String> {
        let mut more = Map::from_iter([("add_generation_prompt".into(), turn.is_none().into())]);
        more.extend(["enable_thinking", "thinking"].map(|name| (name.into(), true.into())));
        let messages = Vec::from_iter([user()].into_iter().chain(turn.map(Message::Assistant)));
        Some(self.render(&messages, &TOOLS.map(tool), more)?.rsplit_once(USER)?.1.into())
    }

    fn before_stop<'t>(&self, text: &'t str) -> Option<&'t str> {
        let stops = self.stops.iter().map(String::as_str).chain(TURN_ENDS);
        stops.filter_map(|stop| text.find(stop)).min().map(|at| &text[..at])
    }

    fn with_content_form(self) -> Self {
        let lists = self.with(Caps { strings: false, parts: true, ..self.caps });
        // A template that prints the list itself shows the word too.
        let text = lists.render(&[user()], &[], Map::new()).unwrap_or_default();
        let parts = text.contains(USER) && !text.contains("'type'") && !text.contains("\"type\"");
        self.with(Caps { strings: !parts || self.shows(&[user()], &[], &[USER]), parts, ..self.caps })
    }

    /// Also finds the field from which the template takes a turn's reasoning.
    fn with_framing(self) -> (Self, Framing) {
        let fields = ReasoningField::ALL.into_iter().map(|reasoning| self.with(Caps { reasoning, ..self.caps }));
        let found = fields.into_iter().find_map(|probe| Some((probe, probe.around_reasoning()?)));
        let prompt = self.ending(None).unwrap_or_default();
        let answer = self.ending(Some(saying(TEXT))).unwrap_or_default();
        let (before_text, after_text) = answer.split_once(TEXT).unwrap_or_default();
        let samples = Samples {
            prompt: &prompt,
            before_text,
            after_text: self.before_stop(after_text).unwrap_or_default(),
            reasoning: found.as_ref().map(|(_, (before, after))| (before.as_str(), after.as_str())),
        };
        let framing = Framing::learn(&samples, &self.template.source);
        (found.map_or(self, |(probe, _)| probe), framing)
    }

    fn around_reasoning(&self) -> Option<(String, String)> {
        let around = |turn: Turn| {
            let text = self.ending(Some(Turn { reasoning: REASONING.into(), ..turn }))?;
            // A template that prints the list of parts itself shows the word too.
            let (before, after) = text.split_once(REASONING).filter(|_| !text.contains("'type'"))?;
            Some((before.to_string(), after.to_string()))
        };
        if let Some((before, after)) = around(saying(TEXT)) {
            return Some((before, after.split_once(TEXT)?.0.into()));
        }
        // Some keep it only beside calls, so it ends with the next tag.
        let (before, after) = around(Turn { calls: calls(1), ..Turn::default() })?;
        let tag = lexemes(&after).find(|lexeme| is_tag(lexeme))?;
        Some((before, after.split_inclusive(tag).next()?.into()))
    }

    /// A syntax counts only if the parser can read the template's own calls with it.
    fn syntax(&self, framing: &Framing) -> Option<Syntax> {
        let prompt = self.ending(None)?;
        let answer = self.ending(Some(saying(TEXT))).unwrap_or_default();
        let turn_end = answer.split_once(TEXT).unwrap_or_default().1;
        let written = |calls| {
            let turn = self.ending(Some(Turn { calls, ..Turn::default() }))?;
            let turn = framing.after_prompt(&prompt, &turn);
            Some(self.before_stop(turn).or(turn.trim_end().strip_suffix(turn_end.trim())).unwrap_or(turn).to_string())
        };
        let syntax = syntax::learn(&written)?;
        // Without a mark of its own, any word could start a call.
        if !framing.has_headers() && !is_tag(syntax.openings[0].first()) && syntax.openings[0].first() != "{" {
            return None;
        }

        let arguments = json!({ "a": " <b>\n x", "b": [{ "c": "d" }, true] });
        let mut calls = calls(if syntax.between.is_some() { 2 } else { 1 });
        calls[0].arguments = arguments.as_object()?.clone();
        let rules = Rules {
            framing: Arc::new(framing.clone()),
            syntax: Some(Arc::new(syntax.clone())),
            tools: TOOLS.map(tool).into(),
            ..Rules::default()
        };
        let read = read_turn(rules, &written(calls.clone())?);
        let is_same = |(read, call): (&Call, &Call)| read.name == call.name && read.arguments == call.arguments;
        let is_whole = read.calls.len() == calls.len() && read.calls.iter().zip(&calls).all(is_same);
        (is_whole && read.text.is_empty()).then_some(syntax)
    }

    fn caps(&self, has_syntax: bool) -> Caps {
        let system = || Message::System(SYSTEM.into());
        let answer = Message::Assistant(saying(TEXT));
        let calls = has_syntax && self.shows(&[user(), calling(1), result()], &[], &[TOOLS[0]]);
        let both = Turn { reasoning: REASONING.into(), calls: self::calls(1), ..saying(TEXT) };
        let with_both = [user(), Message::Assistant(both), result()];
        let round = [user(), calling(1), result()];
        Caps {
            system: self.shows(&[system(), user()], &[], &[SYSTEM, USER]),
            late_system: self.shows(&[user(), answer, system(), user()], &[], &[TEXT, SYSTEM, USER]),
            // A model that is told to call in a syntax that the parser lacks would have its calls read as text.
            tools: has_syntax && self.shows(&[user()], &[tool(TOOLS[0])], &[TOOLS[0]]),
            bare_tools: self.render(&[user()], &[Tool { description: None, ..tool(TOOLS[0]) }], Map::new()).is_some(),
            calls,
            several_calls: self.shows(&[user(), calling(2), result()], &[], &TOOLS),
            text_with_reasoning: self.shows(&with_both, &[], &[TOOLS[0]]),
            text_before_results: !self.shows(&with_both, &[], &[RESULT, TEXT]),
            // Some templates show a result only beside a call that they rendered themselves.
            results: self.with(Caps { calls, ..self.caps }).shows(&round, &[], &[RESULT]),
            quirks: self.quirks_for_results(),
            ..self.caps
        }
    }

    /// Kimi's results name their call as the call names itself, which some of its templates leave to the ids.
    fn quirks_for_results(&self) -> Quirks {
        let is_named = self.shows(&[user(), calling(1)], &[], &[&Ids::named(TOOLS[0], 0)]);
        Quirks { ids: if is_named { Ids::Named } else { self.caps.quirks.ids }, ..self.caps.quirks }
    }
}

fn user() -> Message {
    Message::User(String::from(USER).into())
}

fn saying(text: &str) -> Turn {
    Turn { text: text.into(), ..Turn::default() }
}

fn calls(count: usize) -> Vec<Call> {
    let call = |name: &&str| Call { id: format!("call_{name}"), name: name.to_string(), arguments: Map::new() };
    TOOLS.iter().take(count).map(call).collect()
}

fn calling(count: usize) -> Message {
    Message::Assistant(Turn { calls: calls(count), ..Turn::default() })
}

fn result() -> Message {
    Message::ToolResult { call_id: format!("call_{}", TOOLS[0]), content: String::from(RESULT).into() }
}

fn tool(name: &str) -> Tool {
    let member = |kind| json!({ "type": kind, "description": "" });
    let properties = json!({ "a": member("string"), "b": member("array") });
    let input = ToolInput::Json(json!({ "type": "object", "properties": properties, "required": [] }));
    Tool { name: name.into(), description: Some(String::new()), input, strict: false }
}

//! Renders a conversation with the model's chat template.
//!
//! Templates differ in what they accept, and some drop what they do not know. Each is tried out once, and what it
//! would lose is written into plain messages instead.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::framing::Framing;
use super::guard::{Guard, guarded, guarded_members};
use super::jinja::{Jinja, is_out_of_fuel};
use super::probe::Probe;
use super::shaper::{Caps, Shaper};
use super::syntax::{Syntax, known};
use super::{Conversation, Error, Interest, Message, Thinking, Tool};

pub(super) struct Template {
    pub source: String,
    pub syntax: Arc<Syntax>,
    /// If not, the model is told to use `syntax`.
    pub has_own_syntax: bool,
    pub framing: Arc<Framing>,
    /// How many messages of the user's a conversation may have before the template leaves one out.
    pub shown_turns: usize,
    pub jinja: Jinja,
    caps: Caps,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
}

impl Template {
    /// `stops` are the spellings of the tokens that end a turn.
    pub fn new(
        source: &str,
        special_tokens: Map<String, Value>,
        stops: &[String],
        guard: &Guard,
    ) -> Result<Self, minijinja::Error> {
        let mut template = Self {
            source: source.into(),
            syntax: known::hermes().into(),
            has_own_syntax: false,
            framing: Arc::default(),
            shown_turns: 0,
            jinja: Jinja::compile(source)?,
            caps: Caps::ALL,
            special_tokens,
        };
        let probe = Probe { template: &template, guard, stops, caps: Caps::ALL };
        let found = probe.run();
        template.shown_turns = Probe { caps: found.caps, ..probe }.shown_turns();
        template.caps = found.caps;
        template.framing = found.framing.into();
        if let Some(syntax) = found.syntax {
            template.syntax = syntax.into();
            template.has_own_syntax = true;
        }
        Ok(template)
    }

    /// The prompt up to where the answer starts, with users' text guarded.
    pub fn render(&self, conversation: &Conversation, guard: &Guard, interest: &Interest) -> Result<String, Error> {
        if conversation.messages.iter().filter(|message| matches!(message, Message::User(_))).count() > self.shown_turns
        {
            return Err(Error::LossyTemplate);
        }
        let mut thinking = conversation.thinking.resolved();
        if !conversation.prefill.is_empty() {
            thinking = Thinking { enabled: Some(false), ..Thinking::default() };
        }
        let mut tools = conversation.tools.clone();
        tools.retain(|tool| !conversation.unlisted_tools.contains(&tool.name));
        let attempt = |caps, thinking| {
            let mut variables = self.variables(&conversation.messages, &tools, caps, guard);
            self.hint(thinking, &mut variables);
            variables.extend(guarded_members(&conversation.template_kwargs, &|text| guard.user(text)));
            self.jinja.render(&variables, interest)
        };
        // Clients replay their history forever, so a template's objection to a hint or a turn must not end it.
        let no_effort = Thinking { effort: None, ..thinking };
        let plain = Caps { late_system: false, calls: false, results: false, any_order: false, ..self.caps };
        let mut objection = None;
        for (caps, thinking) in [(self.caps, thinking), (self.caps, no_effort), (plain, no_effort)] {
            match attempt(caps, thinking) {
                Ok(text) => return Ok(text),
                Err(error) if is_out_of_fuel(&error) => return Err(Error::Refused(error.to_string())),
                Err(error) => objection = objection.or(Some(error.to_string())),
            }
        }
        Err(Error::Refused(objection.unwrap_or_default()))
    }

    fn hint(&self, thinking: Thinking, variables: &mut Map<String, Value>) {
        if let Some(enabled) = thinking.enabled {
            variables.extend(["enable_thinking", "thinking"].map(|name| (name.into(), enabled.into())));
        }
        if let Some(effort) = thinking.effort {
            let is_known =
                |word: &&&str| ['"', '\''].iter().any(|quote| self.source.contains(&format!("{quote}{word}{quote}")));
            let word = effort.words().iter().find(is_known).unwrap_or(&effort.words()[0]);
            variables.insert("reasoning_effort".into(), (*word).into());
        }
        variables.extend(thinking.budget_tokens.map(|tokens| ("thinking_budget".into(), tokens.into())));
    }

    pub fn variables(&self, messages: &[Message], tools: &[Tool], caps: Caps, guard: &Guard) -> Map<String, Value> {
        let mut tools: Vec<_> =
            tools.iter().map(|tool| guarded(&tool.definition(), &|text| guard.user(text))).collect();
        for tool in &mut tools {
            if caps.tools && !caps.bare_tools && tool["function"]["description"].is_null() {
                tool["function"]["description"] = "".into();
            }
        }
        let mut shaped = Shaper::new(caps, &self.syntax, guard);
        for message in messages.iter() {
            shaped.add(message);
        }
        if !caps.tools && !tools.is_empty() {
            shaped.instruct(&self.syntax.instructions(&tools));
        }
        let mut variables = self.special_tokens.clone();
        variables.insert("messages".into(), shaped.finish().into());
        variables.insert("tools".into(), Some(tools).filter(|tools| caps.tools && !tools.is_empty()).into());
        variables.insert("documents".into(), Value::Null);
        variables.insert("add_generation_prompt".into(), true.into());
        variables
    }
}

//! Renders a conversation with the model's chat template.
//!
//! Templates differ in what they accept, and some drop what they do not know. Each is tried out once, and what it
//! would lose is written into plain messages instead.

use serde_json::{Map, Value, json};

use super::guard::{Guard, guarded, guarded_members};
use super::jinja::{Jinja, is_out_of_fuel};
use super::reasoning::ReasoningMarkers;
use super::shaper::Shaper;
use super::syntax::{self, FALLBACK, SYNTAXES, Syntax};
use super::{Call, Conversation, Error, Interest, Message, Thinking, Tool, Turn};

pub(super) struct Template {
    pub source: String,
    pub syntax: Syntax,
    pub reasoning: ReasoningMarkers,
    pub caps: Caps,
    /// How many messages of the user's a conversation may have before the template leaves one out.
    pub shown_turns: usize,
    jinja: Jinja,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
}

/// What a template renders by itself.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Caps {
    pub system: bool,
    /// A system message after the first message, in its place.
    pub late_system: bool,
    pub tools: bool,
    /// A turn with text and several calls.
    pub calls: bool,
    pub results: bool,
    /// Neighbours with one role, and a conversation that no user opens.
    pub any_order: bool,
    pub reasoning: bool,
    /// Content as a string, and as a list of parts.
    pub strings: bool,
    pub parts: bool,
}

impl Template {
    pub fn new(source: &str, special_tokens: Map<String, Value>, guard: &Guard) -> Result<Self, minijinja::Error> {
        let known = SYNTAXES.into_iter().find(|syntax| syntax.detect(source));
        let mut template = Self {
            source: source.into(),
            syntax: known.unwrap_or(FALLBACK),
            reasoning: ReasoningMarkers::of_template(source).unwrap_or_default(),
            caps: Caps::default(),
            shown_turns: 0,
            jinja: Jinja::compile(source)?,
            special_tokens,
        };
        template.caps = template.probe(guard, known.is_some());
        template.shown_turns = template.probe_turns(guard);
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
        let attempt = |caps, thinking| {
            let mut variables = self.variables(&conversation.messages, &conversation.tools, caps, guard);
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

    fn variables(&self, messages: &[Message], tools: &[Tool], caps: Caps, guard: &Guard) -> Map<String, Value> {
        let tools: Vec<_> = tools.iter().map(|tool| guarded(&definition(tool), &|text| guard.user(text))).collect();
        let mut shaped = Shaper::new(caps, self.syntax, guard);
        for message in messages.iter() {
            shaped.add(message);
        }
        if !caps.tools && !tools.is_empty() {
            shaped.instruct(&syntax::instructions(self.syntax, &tools));
        }
        let mut variables = self.special_tokens.clone();
        variables.insert("messages".into(), shaped.finish().into());
        variables.insert("tools".into(), Some(tools).filter(|tools| caps.tools && !tools.is_empty()).into());
        variables.insert("documents".into(), Value::Null);
        variables.insert("add_generation_prompt".into(), true.into());
        variables
    }

    fn try_out(&self, messages: &[Message], tools: &[Tool], caps: Caps, guard: &Guard) -> Option<String> {
        self.jinja.render(&self.variables(messages, tools, caps, guard), &Interest::default()).ok()
    }

    /// A template that refuses a conversation loses nothing in silence.
    fn probe_turns(&self, guard: &Guard) -> usize {
        let words = ["70000001", "70000002"];
        let [first, second] = words.map(|word| Message::User(String::from(word).into()));
        let messages = [first, Message::Assistant(Turn { text: "-".into(), ..Turn::default() }), second];
        for turns in 1..=words.len() {
            let text = self.try_out(&messages[..2 * turns - 1], &[], self.caps, guard);
            if text.is_some_and(|text| !words[..turns].iter().all(|word| text.contains(word))) {
                return turns - 1;
            }
        }
        usize::MAX
    }

    fn probe(&self, guard: &Guard, known_syntax: bool) -> Caps {
        let all = Caps {
            system: true,
            late_system: true,
            tools: true,
            calls: true,
            results: true,
            any_order: true,
            reasoning: true,
            strings: true,
            parts: false,
        };
        let word = |number: usize| format!("probe000{number}");
        let shows = |caps, messages: &[Message], tools: &[Tool], numbers: &[usize]| {
            let text = self.try_out(messages, tools, caps, guard).unwrap_or_default();
            numbers.iter().try_fold(text.as_str(), |rest, &number| Some(rest.split_once(&word(number))?.1)).is_some()
        };
        let user = || Message::User(word(0).into());
        let lists = Caps { strings: false, parts: true, ..all };
        // A template that prints the list itself shows the word too.
        let text = self.try_out(&[user()], &[], lists, guard).unwrap_or_default();
        let parts = text.contains(&word(0)) && !text.contains("'type'") && !text.contains("\"type\"");
        let all = Caps { strings: !parts || shows(all, &[user()], &[], &[0]), parts, ..all };
        let system = || Message::System(word(1));
        let call = |number| Call { id: "call00000".into(), name: word(number), arguments: Map::new() };
        let turn = |calls| Message::Assistant(Turn { text: word(2), calls, ..Turn::default() });
        let result = || Message::ToolResult { call_id: "call00000".into(), content: word(5).into() };
        let input = super::ToolInput::Json(json!({ "type": "object", "properties": {} }));
        let tool = Tool { name: word(6), description: Some(String::new()), input, strict: false };
        let calls = known_syntax && shows(all, &[user(), turn(vec![call(3), call(4)]), result()], &[], &[2, 3, 4]);
        Caps {
            system: shows(all, &[system(), user()], &[], &[1, 0]),
            late_system: shows(all, &[user(), turn(vec![]), system(), user()], &[], &[2, 1, 0]),
            // A model that is told to call in a syntax that the parser lacks would have its calls read as text.
            tools: known_syntax && shows(all, &[user()], &[tool], &[6]),
            calls,
            // Some templates show a result only beside a call that they rendered themselves.
            results: shows(Caps { calls, ..all }, &[user(), turn(vec![call(3)]), result()], &[], &[5]),
            reasoning: ReasoningMarkers::of_template(&self.source).is_some(),
            ..all
        }
    }
}

fn definition(tool: &Tool) -> Value {
    let mut function = Map::from_iter([("name".into(), tool.name.as_str().into())]);
    function.extend(tool.description.as_deref().map(|text| ("description".into(), text.into())));
    function.insert("parameters".into(), tool.parameters());
    json!({ "type": "function", "function": function })
}

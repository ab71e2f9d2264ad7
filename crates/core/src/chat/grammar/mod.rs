//! Writes the Lark grammar, in llguidance's dialect, that makes an answer's JSON and tool calls valid.

mod answer;
mod calls;
mod custom;
mod free;
mod json;
mod limits;
mod notation;
mod shapes;
mod tagged;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use llguidance::api::{GrammarInit, TopLevelGrammar};
use serde_json::Value;
use sha2::{Digest, Sha256};

pub use self::custom::regex_grammar;
use super::framing::Framing;
use super::output::Opening;
use super::schema::{Allowance, Fault};
use super::syntax::Syntax;
use super::{Conversation, Error, Interest, Tool, ToolChoice};
use crate::protocol::engine::Grammar;
use crate::system::with_deep_stack;

const TERMINALS: &str = "ANY: /(?s:.*)/\nGAP: /\\n{1,2}/\n";
/// An agent sends the same tools with every request, so the latest grammars are kept.
const KEPT_GRAMMARS: usize = 16;
const KEPT_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
enum Spacing {
    /// Any layout, with gaps short enough that a model cannot get lost in one.
    Free,
    /// As templates show past calls, so that the next prompt starts with what the model wrote.
    Python,
    /// For models that may leave out those spaces.
    PythonOrCompact,
}

/// All that a grammar depends on, beside the model's syntax.
#[derive(serde::Serialize)]
struct Request<'a> {
    format: Option<&'a Value>,
    /// Those that may be called.
    tools: Vec<&'a Tool>,
    is_forced: bool,
    is_single: bool,
}

/// The rules for what follows the reasoning. The first is `answer`.
pub(super) struct AnswerRules {
    text: String,
    is_promised: bool,
    /// They allow any text, so the answer may also end within its reasoning.
    pub is_free: bool,
}

/// One model's, so all are in one syntax.
#[derive(Default)]
pub(super) struct Grammars {
    /// By the digest of their request, the latest first.
    kept: Mutex<VecDeque<([u8; 32], Arc<AnswerRules>)>>,
}

impl Grammars {
    /// `None` if there is nothing to hold the answer to.
    pub fn get(
        &self,
        conversation: &Conversation,
        syntax: &Syntax,
        framing: &Framing,
        interest: &Interest,
    ) -> Result<Option<Arc<AnswerRules>>, Error> {
        let choice = &conversation.tool_choice;
        let is_callable = |tool: &&Tool| match choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::None => false,
            ToolChoice::Named(name) => tool.name == *name,
        };
        let request = Request {
            format: if choice.is_forced() { None } else { conversation.format.as_ref() },
            tools: conversation.tools.iter().filter(is_callable).collect(),
            is_forced: choice.is_forced(),
            is_single: conversation.single_call || matches!(choice, ToolChoice::Named(_)),
        };
        let is_promised = request.format.is_some() || request.tools.iter().any(|tool| tool.strict);
        if !is_promised && !request.is_forced {
            let text = (!request.tools.is_empty()).then(|| free::write(&request.tools, syntax, framing));
            return Ok(text.map(|text| Arc::new(AnswerRules { text, is_promised, is_free: true })));
        }
        let digest = Sha256::digest(serde_json::to_vec(&request).expect("its keys are strings")).into();
        if let Some(rules) = self.recall(digest) {
            return Ok(Some(rules));
        }
        let mut allowance = Allowance::new(interest);
        let text = with_deep_stack(|| answer::write(&request, syntax, framing, &mut allowance))?;
        let rules = Arc::new(AnswerRules { text, is_promised, is_free: false });
        // What was loosened for lack of time may fare better at the next try.
        if allowance.check_time().is_ok() && rules.text.len() <= KEPT_BYTES {
            let mut kept = self.kept.lock().expect("no holder panics");
            kept.push_front((digest, rules.clone()));
            kept.truncate(KEPT_GRAMMARS);
        }
        Ok(Some(rules))
    }

    fn recall(&self, digest: [u8; 32]) -> Option<Arc<AnswerRules>> {
        let mut kept = self.kept.lock().expect("no holder panics");
        let index = kept.iter().position(|(known, _)| *known == digest)?;
        kept.make_contiguous()[..=index].rotate_right(1);
        Some(kept[0].1.clone())
    }
}

impl AnswerRules {
    /// Any text in which the parser would find no call.
    pub fn without_calls(syntax: &Syntax, framing: &Framing) -> Self {
        Self { text: answer::without_calls(syntax, framing), is_promised: false, is_free: false }
    }

    pub fn grammar(&self, opening: Opening, framing: &Framing) -> Grammar {
        let start = framing.reasoning_start.text.trim_start_matches('\n').trim_end();
        let gap = if framing.reasoning_start.text.starts_with('\n') || self.is_free { r"/\n{0,2}/" } else { "" };
        let thought = if self.is_free { "(ANY | thought answer)" } else { "thought GAP? answer" };
        let mut lark = match opening {
            // Lazy, or free text would swallow it.
            Opening::Either if !start.is_empty() => {
                format!("start: opened {thought} | answer\nopened[lazy]: {gap} {}\n", literal(start))
            }
            Opening::Reasoning => format!("start: {thought}\n"),
            Opening::Answer | Opening::Either => "start: answer\n".into(),
        };
        if lark.contains("thought") {
            lark += &format!("thought[lazy]: ANY {}\n", literal(framing.reasoning_end.text.trim()));
        }
        lark = lark + TERMINALS + &self.text;
        Grammar { lark, is_promised: self.is_promised, is_free: self.is_free }
    }
}

/// Rules whose names share a prefix, so that each tool's can be tried apart and then joined to the others.
#[derive(Default)]
struct Rules {
    prefix: String,
    text: String,
    /// Each rule's name, by its options and body.
    names: HashMap<String, String>,
}

impl Rules {
    fn new(prefix: String) -> Self {
        Self { prefix, ..Self::default() }
    }

    fn add(&mut self, body: &str) -> String {
        self.define(format!(": {body}\n"))
    }

    /// A lazy rule ends at its first match.
    fn add_lazy(&mut self, body: &str) -> String {
        self.define(format!("[lazy]: {body}\n"))
    }

    fn define(&mut self, definition: String) -> String {
        let name = format!("{}{}", self.prefix, self.names.len());
        let name = self.names.entry(definition).or_insert_with_key(|definition| {
            self.text += &format!("{name}{definition}");
            name
        });
        name.clone()
    }

    fn compile(&self, start: &str) -> Result<(), Fault> {
        compile(&format!("start: {start}\n{TERMINALS}{}", self.text))
    }
}

fn literal(text: &str) -> String {
    // Lark takes no raw DEL in a string.
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

fn any_of(choices: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(choices).join(" | "))
}

fn compile(lark: &str) -> Result<(), Fault> {
    compile_grammar(TopLevelGrammar::from_lark(lark.into()))
}

fn compile_grammar(grammar: TopLevelGrammar) -> Result<(), Fault> {
    let grammar = GrammarInit::Serialized(grammar);
    // llguidance's own catcher also keeps the panic, which may quote the schema, out of the log.
    let attempt = std::panic::AssertUnwindSafe(|| grammar.to_internal(None, Grammar::limits()).map(drop));
    llguidance::panic_utils::catch_unwind(attempt).map_err(|error| Fault::Uncompilable(Grammar::summary(error)))
}

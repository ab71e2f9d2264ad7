//! The schemas that a client was promised: an output format's, and those of `strict` tools.
//!
//! A grammar cannot enforce every keyword, so what the model has finished is checked before it counts as finished.

use std::sync::Arc;

use serde_json::Value;

use super::schema::{self, Allowance, Checker};
use super::{Event, Interest, Tool, ToolInput};

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("the model's {subject} {problem}; ask again, or leave out what a grammar cannot enforce")]
pub struct Violation {
    subject: String,
    problem: String,
}
use crate::system::with_deep_stack;

/// Follows one answer. The default promises nothing.
#[derive(Default)]
pub struct Promises {
    tools: Arc<[Tool]>,
    /// The answer's text so far, if it has a format.
    text: Option<Claim>,
    /// The open call, if its tool is strict.
    call: Option<Claim>,
    has_called: bool,
}

/// Something that the model wrote, and the schema that it should follow.
pub struct Claim {
    subject: String,
    schema: Value,
    json: String,
}

impl Promises {
    pub(super) fn new(format: Option<Value>, tools: Arc<[Tool]>) -> Self {
        let text = format.map(|schema| Claim { subject: "answer".into(), schema, json: String::new() });
        Self { tools, text, ..Self::default() }
    }

    /// What these events finish. `is_complete` says that the answer ends with them, and not at its token limit.
    pub fn follow(&mut self, events: &[Event], is_complete: bool) -> Vec<Claim> {
        let mut finished = Vec::new();
        for event in events {
            match event {
                Event::Reasoning(_) => {}
                Event::Text(text) => {
                    if let Some(claim) = &mut self.text {
                        claim.json += text;
                    }
                }
                Event::Arguments(text) => {
                    if let Some(claim) = &mut self.call {
                        claim.json += text;
                    }
                }
                Event::CallEnd => finished.extend(self.call.take()),
                Event::Call(name) => {
                    finished.extend(self.call.take());
                    self.call = self.claim_for(name);
                    self.has_called = true;
                }
            }
        }
        if is_complete {
            finished.extend(self.call.take());
            // Calls may take the place of the text.
            finished.extend(self.text.take().filter(|text| !self.has_called || !text.json.trim().is_empty()));
        }
        finished
    }

    fn claim_for(&self, name: &str) -> Option<Claim> {
        let tool = self.tools.iter().find(|tool| tool.name == name).filter(|tool| tool.strict)?;
        let ToolInput::Json(schema) = &tool.input else { return None };
        Some(Claim { subject: format!("call of `{name}`"), schema: schema.clone(), json: String::new() })
    }
}

impl Claim {
    pub fn check(self, interest: &Interest) -> Result<(), Violation> {
        let problem = match schema::parse_json(&self.json) {
            Ok(value) => match with_deep_stack(|| Checker::new(&self.schema, Allowance::new(interest)).check(&value)) {
                Ok(()) => return Ok(()),
                Err(failure) => failure.to_string(),
            },
            Err(error) => format!("is not whole JSON, as its schema demands ({error})"),
        };
        Err(Violation { subject: self.subject, problem })
    }
}

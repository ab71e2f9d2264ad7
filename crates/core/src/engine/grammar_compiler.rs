//! Builds jobs' grammars on a thread of its own, so that no pass waits for one.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Sender};

use super::grammar::{Constraint, Grammars};
use super::link::Incoming;
use crate::protocol::engine::{Grammar, Job, JobError, JobId, Token};

pub struct GrammarCompiler {
    orders: Sender<Order>,
    /// The oldest first. A job whose grammar is being built no longer has it.
    waiting: VecDeque<(JobId, Job)>,
    is_building: bool,
}

struct Order {
    id: JobId,
    grammar: Grammar,
    stop_tokens: Vec<Token>,
}

impl GrammarCompiler {
    pub fn open(mut grammars: Grammars, results: Sender<Incoming>) -> std::io::Result<Self> {
        let (orders, queue) = mpsc::channel();
        std::thread::Builder::new().name("grammars".into()).spawn(move || {
            for Order { id, grammar, stop_tokens } in queue {
                let built = catch_unwind(AssertUnwindSafe(|| grammars.start(grammar, &stop_tokens)));
                let built = built.unwrap_or_else(|_| Err(JobError::Grammar("llguidance failed on it".into())));
                let _engine_ending = results.send(Incoming::Built(id, built.map(Box::new)));
            }
        })?;
        Ok(Self { orders, waiting: VecDeque::new(), is_building: false })
    }

    pub fn add(&mut self, id: JobId, job: Job) {
        // An answer that is under way comes before all but the grammar that is being built.
        let place = if job.replaces.is_some() { self.waiting.len().min(1) } else { self.waiting.len() };
        self.waiting.insert(place, (id, job));
    }

    pub fn cancel(&mut self, id: JobId) {
        self.waiting.retain(|(other, _)| *other != id);
    }

    /// Starts on the next grammar, unless one is under way.
    pub fn work(&mut self) {
        if self.is_building {
            return;
        }
        let Some((id, job)) = self.waiting.front_mut() else { return };
        let grammar = job.grammar.take().expect("only a job with a grammar waits here");
        let order = Order { id: *id, grammar, stop_tokens: job.stop_tokens.clone() };
        self.orders.send(order).expect("the thread lives as long as this sender");
        self.is_building = true;
    }

    /// `None` for a job that was cancelled meanwhile.
    pub fn finish(
        &mut self,
        id: JobId,
        built: Result<Box<Constraint>, JobError>,
    ) -> Option<Result<(Job, Constraint), JobError>> {
        self.is_building = false;
        let (_, job) = self.waiting.pop_front_if(|(other, _)| *other == id)?;
        Some(built.map(|constraint| (job, *constraint)))
    }
}

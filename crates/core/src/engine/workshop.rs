//! Builds jobs' grammars on a thread of its own, so that no pass waits for one.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use super::grammar::{Constraint, Grammars};
use super::link::Incoming;
use super::sequence::Sequence;
use crate::chat::Interest;
use crate::protocol::engine::{Grammar, Job, JobError, JobId, Token};

struct Order {
    id: JobId,
    grammar: Grammar,
    stop_tokens: Vec<Token>,
    interest: Interest,
}

pub struct Workshop {
    orders: Sender<Order>,
    /// Each with what keeps its order of interest.
    waiting: HashMap<JobId, (Job, Arc<()>)>,
}

impl Workshop {
    pub fn open(mut grammars: Grammars, results: Sender<Incoming>) -> std::io::Result<Self> {
        let (orders, queue) = mpsc::channel::<Order>();
        std::thread::Builder::new().name("grammars".into()).spawn(move || {
            for order in queue.iter().filter(|order| !order.interest.has_ended()) {
                let built = catch_unwind(AssertUnwindSafe(|| grammars.start(order.grammar, &order.stop_tokens)));
                let built = built.unwrap_or_else(|_| Err(JobError::Grammar("llguidance failed on it".into())));
                let _engine_ending = results.send(Incoming::Built(order.id, built.map(Box::new)));
            }
        })?;
        Ok(Self { orders, waiting: HashMap::new() })
    }

    /// Returns a job that needs no grammar at once.
    pub fn take(&mut self, id: JobId, mut job: Job) -> Option<Sequence> {
        let Some(grammar) = job.grammar.take() else { return Some(Sequence::new(id, job, None)) };
        let (waiter, interest) = Interest::new();
        let order = Order { id, grammar, stop_tokens: job.stop_tokens.clone(), interest };
        self.orders.send(order).expect("the thread lives as long as this sender");
        self.waiting.insert(id, (job, waiter));
        None
    }

    /// `None` for a job that was cancelled meanwhile.
    pub fn finish(
        &mut self,
        id: JobId,
        built: Result<Box<Constraint>, JobError>,
    ) -> Option<Result<Sequence, JobError>> {
        let (job, _) = self.waiting.remove(&id)?;
        Some(built.map(|constraint| Sequence::new(id, job, Some(*constraint))))
    }

    pub fn cancel(&mut self, id: JobId) {
        self.waiting.remove(&id);
    }
}

//! The engine process: loads one model, then turns jobs into tokens until its socket closes.

mod bench;
mod blocks;
pub(crate) mod grammar;
mod grammar_compiler;
mod link;
mod prefix_cache;
mod sampler;
mod scheduler;
mod sequence;
mod speculation;
#[cfg(test)]
mod tests;

use std::error::Error;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::Instant;

pub use bench::{Bench, Measurement};
use grammar::Grammars;
use grammar_compiler::GrammarCompiler;
use link::{Incoming, Link};
use scheduler::{Client, Scheduler};
use sequence::Sequence;

use crate::backend::{self, LoadError, Progress};
pub use crate::backend::{MemoryNeed, Sizes, memory_need, vram_limit_for};
use crate::hub::conversions;
use crate::model::Model;
use crate::protocol::engine::{FromEngine, HEARTBEAT_INTERVAL, JobEvent, ToEngine};
use crate::store::vocab::{self, Vocab};

/// Returns only after a failure, which the daemon has been told of.
pub fn run(socket: UnixStream) -> ExitCode {
    match Link::open(socket) {
        Ok(mut link) => {
            let Err(error) = serve(&mut link);
            link.tell(&match error.downcast_ref() {
                Some(LoadError::GaveUpGpu(reason)) => FromEngine::GaveUpGpu(reason.clone()),
                _ => FromEngine::Failed(error.to_string()),
            });
        }
        Err(error) => tracing::error!("cannot talk to the daemon: {error}"),
    }
    ExitCode::FAILURE
}

fn serve(link: &mut Link) -> Result<std::convert::Infallible, Box<dyn Error>> {
    let Some(Incoming::Message(ToEngine::Load(config))) = link.receive(true) else {
        return Err("the first message must be a load".into());
    };
    let progress: Progress = &mut |stage, done, total| link.progress(stage, done, total);
    let header = conversions::open(&config.model, config.quantize.as_ref(), progress)?;
    let vocab_size = Model::read(&header)?.vocab_size;
    let grammars = Grammars::new(&Vocab::read(&*vocab::keys(&header)?)?, &config.markers, vocab_size);
    let started = backend::start(&header, &config, progress)?;
    drop(header);
    let mut compiler = GrammarCompiler::open(grammars, link.inbox.clone())?;
    let mut scheduler = Scheduler::new(started.runner.clone(), &config, started.cache_bytes);
    link.tell(&FromEngine::Ready(started.info));
    let mut last_map = Instant::now();
    loop {
        if scheduler.is_idle() || last_map.elapsed() >= HEARTBEAT_INTERVAL {
            link.tell(&FromEngine::ExpertUse(started.runner.expert_use()));
            last_map = Instant::now();
        }
        link.publish(scheduler.stats(), scheduler.is_idle());
        loop {
            // A built grammar can take many megabytes, so few wait for a slot.
            if scheduler.constrained_jobs() <= config.parallel {
                compiler.work();
            }
            let Some(message) = link.receive(scheduler.is_idle()) else { break };
            match message {
                Incoming::Message(ToEngine::Generate(id, job)) if job.grammar.is_some() => compiler.add(id, *job),
                Incoming::Message(ToEngine::Generate(id, job)) => scheduler.submit(Sequence::new(id, *job, None)),
                Incoming::Built(id, built) => match compiler.finish(id, built) {
                    Some(Ok(sequence)) => scheduler.submit(sequence),
                    Some(Err(error)) => link.send(id, JobEvent::Failed(error)),
                    None => {}
                },
                Incoming::Message(ToEngine::Cancel(id)) => {
                    compiler.cancel(id);
                    scheduler.cancel(id);
                    link.publish(scheduler.stats(), false);
                }
                Incoming::Message(ToEngine::Load(_)) => return Err("an engine loads one model".into()),
            }
        }
        scheduler.admit(link);
        link.publish(scheduler.stats(), false);
        scheduler.step(link)?;
    }
}

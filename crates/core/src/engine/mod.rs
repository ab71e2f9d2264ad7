//! The engine process: loads one model, then turns jobs into tokens until its socket closes.

mod bench;
mod context;
pub(crate) mod grammar;
mod link;
mod prefix_cache;
mod sampler;
mod scheduler;
mod sequence;
mod speculation;
#[cfg(test)]
mod tests;
mod workshop;

use std::error::Error;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::Instant;

pub use bench::{Bench, Measurement};
use grammar::Grammars;
use link::{Incoming, Link};
use scheduler::{Client, Scheduler};
use sequence::Sequence;
use workshop::Workshop;

use crate::backend::{self, LoadError, Progress};
pub use crate::backend::{MemoryNeed, Sizes, memory_need, physical_cores, vram_limit_for};
use crate::model::Spec;
use crate::protocol::engine::{EngineConfig, FromEngine, HEARTBEAT_INTERVAL, JobEvent, ToEngine};
use crate::store::vocab::{self, Vocab};
use crate::store::{Header, conversions};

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
    let header = prepare(&config, progress)?;
    let grammars = Grammars::new(&Vocab::read(&*vocab::keys(&header)?)?, Spec::read(&header)?.vocab_size);
    let started = backend::start(&header, &config, progress)?;
    drop(header);
    let mut workshop = Workshop::open(grammars, link.inbox.clone())?;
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
                workshop.work();
            }
            let Some(message) = link.receive(scheduler.is_idle()) else { break };
            match message {
                Incoming::Message(ToEngine::Generate(id, job)) if job.grammar.is_some() => workshop.add(id, *job),
                Incoming::Message(ToEngine::Generate(id, job)) => scheduler.submit(Sequence::new(id, *job, None)),
                Incoming::Built(id, built) => match workshop.finish(id, built) {
                    Some(Ok(sequence)) => scheduler.submit(sequence),
                    Some(Err(error)) => link.send(id, JobEvent::Failed(error)),
                    None => {}
                },
                Incoming::Message(ToEngine::Cancel(id)) => {
                    workshop.cancel(id);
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

/// The header to load from, after converting the model if that is asked for and not yet done.
fn prepare(config: &EngineConfig, progress: Progress) -> Result<Header, LoadError> {
    let Some(quantize) = &config.quantize else { return Ok(Header::read(&config.model)?) };
    let stage = format!("quantizing to {}", quantize.format);
    Ok(conversions::open(&config.model, quantize, &mut |done, total| progress(&stage, done, total))?)
}

//! The engine process: loads one model, then turns jobs into tokens until its socket closes.

mod bench;
mod blocks;
mod embedder;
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
use std::time::{Duration, Instant};

pub use bench::{Bench, Measurement};
use embedder::Embedder;
use grammar::Grammars;
use grammar_compiler::GrammarCompiler;
use link::{Incoming, Link};
use prefix_cache::Disk;
use scheduler::{Client, Scheduler};

use crate::backend::{self, LoadError, Progress};
pub use crate::backend::{MemoryNeed, Sizes, memory_need, vram_limit_for};
use crate::hub::conversions;
use crate::model::{Model, scale_rope};
use crate::protocol::engine::{EngineConfig, FromEngine, HEARTBEAT_INTERVAL, JobEvent, ToEngine};
use crate::store::prompts::PromptFolder;
use crate::store::vocab::{self, Vocab};

/// The cache is saved once the engine has been idle for this long.
const QUIET: Duration = Duration::from_millis(100);

/// Returns only after a failure, which the daemon has been told of.
pub fn run(socket: UnixStream) -> ExitCode {
    match Link::open(socket) {
        Ok(mut link) => {
            let Err(error) = serve(&mut link);
            link.tell(&match error.downcast_ref() {
                Some(LoadError::GaveUpGpu(reason)) => FromEngine::GaveUpGpu(reason.clone()),
                Some(&LoadError::Crowded { missing_bytes }) => FromEngine::Crowded { missing_bytes },
                _ => FromEngine::Failed(error.to_string()),
            });
        }
        Err(error) => tracing::error!("cannot talk to the daemon: {error}"),
    }
    ExitCode::FAILURE
}

fn serve(link: &mut Link) -> Result<std::convert::Infallible, Box<dyn Error>> {
    let Some(Incoming::Message(ToEngine::Load(config))) = link.receive(Duration::MAX) else {
        return Err("the first message must be a load".into());
    };
    let progress: Progress = &mut |stage, done, total| link.progress(stage, done, total);
    let mut header = conversions::open(&config.model, config.quantize.as_ref(), progress)?;
    if let Some(scaling) = config.rope_scaling {
        scale_rope(&mut header, scaling)?;
    }
    let model = Model::read(&header)?;
    let vocab_size = model.vocab_size;
    if let Some(pooling) = model.pooling() {
        let started = backend::start(&header, &config, progress)?;
        drop(header);
        link.tell(&FromEngine::Ready(started.info));
        return Embedder::new(&started.runner, pooling, config.parallel).serve(link);
    }
    drop(model);
    let grammars = Grammars::new(&Vocab::read(&*vocab::keys(&header)?)?, &config.markers, vocab_size);
    let mut started = backend::start(&header, &config, progress)?;
    drop(header);
    let mut compiler = GrammarCompiler::open(grammars, link.inbox.clone())?;
    let disk = open_disk(&config, &mut started.info.warnings);
    if disk.is_some() {
        link.delay_termination(config.save_timeout)?;
    }
    let mut scheduler =
        Scheduler::new(started.runner.clone(), &config, started.cache_budget, started.fingerprint, disk);
    link.tell(&FromEngine::Ready(started.info));
    let mut last_map = Instant::now();
    let mut has_worked = false;
    loop {
        if scheduler.is_idle() || last_map.elapsed() >= HEARTBEAT_INTERVAL {
            link.tell(&FromEngine::ExpertUse(started.runner.expert_use()));
            last_map = Instant::now();
        }
        link.publish(scheduler.stats(), scheduler.is_idle());
        let mut patience = QUIET;
        loop {
            // A built grammar can take many megabytes, so few wait for a slot.
            if scheduler.constrained_jobs() <= config.parallel {
                compiler.work();
            }
            match link.receive(if scheduler.is_idle() { patience } else { Duration::ZERO }) {
                Some(message) => take(message, &mut scheduler, &mut compiler, link)?,
                None if scheduler.is_idle() => {
                    if std::mem::take(&mut has_worked) {
                        started.runner.save_scores();
                    }
                    patience = scheduler.cache.while_idle();
                    link.publish(scheduler.stats(), false);
                    continue;
                }
                None => break,
            }
            patience = QUIET;
        }
        scheduler.admit();
        link.publish(scheduler.stats(), false);
        scheduler.step(link)?;
        has_worked = true;
    }
}

fn take(
    message: Incoming,
    scheduler: &mut Scheduler,
    compiler: &mut GrammarCompiler,
    link: &mut Link,
) -> Result<(), &'static str> {
    match message {
        Incoming::Message(ToEngine::Generate(id, job)) if job.grammar.is_some() => compiler.add(id, *job),
        Incoming::Message(ToEngine::Generate(id, job)) => scheduler.submit(id, *job, None),
        Incoming::Built(id, built) => match compiler.finish(id, built) {
            Some(Ok((job, constraint))) => scheduler.submit(id, job, Some(constraint)),
            Some(Err(error)) => link.send(id, JobEvent::Failed(error)),
            None => {}
        },
        Incoming::Message(ToEngine::Cancel(id)) => {
            compiler.cancel(id);
            scheduler.cancel(id);
            link.publish(scheduler.stats(), false);
        }
        Incoming::Message(ToEngine::ClearDiskCache) => scheduler.cache.clear_disk(),
        Incoming::Message(ToEngine::Embed(..)) => return Err("this model embeds nothing"),
        Incoming::Message(ToEngine::Load(_)) => return Err("an engine loads one model"),
        Incoming::Stop => {
            scheduler.stop();
            link::terminate();
        }
    }
    Ok(())
}

/// A folder that cannot be used costs only time.
fn open_disk(config: &EngineConfig, warnings: &mut Vec<String>) -> Option<Disk> {
    let cache = config.disk_cache.as_ref()?;
    match Disk::open(PromptFolder::new(cache.folder.clone()), cache.max_bytes) {
        Ok(disk) => Some(disk),
        Err(error) => {
            let folder = cache.folder.display();
            warnings.push(format!("no prompts are kept on disk: {folder}: {error}; --cache-dir names another folder"));
            None
        }
    }
}

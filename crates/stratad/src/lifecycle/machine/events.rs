//! What the machine hears, and what it asks for.

use std::time::Duration;

pub type Id = u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Want {
    /// A ready engine, for a generation request.
    Serve,
    /// A ready engine, without waiting out a backoff.
    Load,
    Unload {
        force: bool,
    },
    /// A new engine, under settings that have been checked. Without `load`, a daemon that is unloaded stays so.
    Reload {
        force: bool,
        load: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Ask(Id, Want),
    /// The asker went away. A reload goes on without them.
    Withdraw(Id),
    Admitted,
    /// The start failed with no engine process left: admission refused it, or the program could not be run.
    StartFailed {
        after: Duration,
    },
    EngineReady,
    /// The engine still exists but is of no use: it hangs, or has announced its failure.
    EngineBroke,
    /// The loading engine found its GPU of no use, or too full. Only its end frees all that the driver holds, so another takes over.
    GaveUpGpu,
    /// The engine has been reaped. `after` counts from when it was ready, or else from its start.
    EngineExited {
        signalled: bool,
        after: Duration,
    },
    /// The last job ended.
    Idle,
    Timer,
    Stop,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Answer(Id, Answer),
    /// Fetch the model, wait for the load lock and check memory. `Admitted` or `StartFailed` follows.
    Admit,
    AbandonAdmission,
    Spawn,
    Terminate,
    Kill,
    EndJobs(Reason),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Done,
    Stopping,
    StartFailed,
    /// A later unload called off the load that was waited for.
    Unloaded,
    /// The old engine outlasts SIGKILL.
    Stuck,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Crash,
    Forced,
    Stop,
}

/// The deadline of the present phase. It starts over whenever this value changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Timer {
    Idle,
    Drain,
    Terminate,
    Reap,
    Hold,
    Backoff { setbacks: u8 },
}

/// What the process needs to know of an engine's life.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Summary {
    /// It has been ready, or has been left unloaded on purpose.
    pub has_started: bool,
    pub is_reloading: bool,
    /// No engine exists, and none ever will: after a `Stop`, or because the first start failed.
    pub has_ended: bool,
}

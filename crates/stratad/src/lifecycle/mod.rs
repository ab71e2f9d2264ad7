//! The lives of the process and of its engine. One task, the [`Daemon`], owns both, and its supervisor is the only code
//! that can start an engine: the modules that do so are private to this one. Everyone else holds a [`Handle`], which
//! can only ask.

mod admission;
mod announcer;
mod child;
mod daemon;
mod handle;
mod jobs;
mod machine;
mod notify;
mod process;
mod reservation;
mod supervisor;
mod watchdog;

pub use child::helper_command;
pub use daemon::Daemon;
pub use handle::{Grant, Handle, Request, Ticket};
pub use jobs::{Inlet, Submission};
pub use process::{ENGINE_FLAG, run_as_engine};

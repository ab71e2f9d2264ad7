//! The lives of the process and of its engines. One task, the [`Daemon`], owns them all, and its supervisors are the
//! only code that can start an engine: the modules that do so are private to this one. Everyone else holds [`Models`],
//! or one model's [`Handle`], which can only ask.

mod admission;
mod announcer;
mod child;
mod daemon;
mod handle;
mod jobs;
mod machine;
mod models;
mod notify;
mod process;
mod reloads;
mod reservation;
mod room;
mod supervisor;
mod traffic;
mod watchdog;

pub use child::helper_command;
pub use daemon::Daemon;
pub use handle::{Grant, Handle, Request, Ticket};
pub use jobs::{Inlet, Submission, Work};
pub use models::Models;
pub use process::{ENGINE_FLAG, run_as_engine};
pub use traffic::Place;

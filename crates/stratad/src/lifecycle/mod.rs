//! The engine's life. One task, the supervisor, owns the state and is the only code that can start an engine: the
//! modules that do so are private to this one. Everyone else holds a [`Handle`], which can only ask.

mod admission;
mod child;
mod handle;
mod jobs;
mod machine;
mod notify;
mod process;
mod pulse;
mod reservation;
mod supervisor;

pub use child::helper_command;
pub use handle::{Grant, Handle, Request, Ticket};
pub use jobs::{Inlet, Submission};
pub use process::{ENGINE_FLAG, run_as_engine};
pub use supervisor::Supervisor;

//! What Strata asks of the machine that it runs on.

mod cpu;
pub mod memory;
mod stack;
pub mod terminal;

pub use cpu::physical_cores;
pub(crate) use stack::with_deep_stack;

/// The folder that an XDG variable names, or else this one in the home folder.
pub fn user_folder(variable: &str, in_home: &str) -> Option<std::path::PathBuf> {
    let named = std::env::var_os(variable).filter(|folder| !folder.is_empty());
    named.map(Into::into).or_else(|| Some(std::env::home_dir()?.join(in_home)))
}

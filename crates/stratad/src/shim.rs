//! Stands in for `strata_core::engine`, which does not exist yet.

use strata_core::protocol::engine::EngineConfig;
use strata_core::store::{Error, Header};

pub struct MemoryNeed {
    pub required_bytes: u64,
    pub wanted_bytes: u64,
}

pub fn memory_need(_: &Header, _: &EngineConfig) -> Result<MemoryNeed, Error> {
    Ok(MemoryNeed { required_bytes: 0, wanted_bytes: 0 })
}

pub fn run(_: std::os::unix::net::UnixStream) -> std::process::ExitCode {
    tracing::error!("this build has no engine");
    std::process::ExitCode::FAILURE
}

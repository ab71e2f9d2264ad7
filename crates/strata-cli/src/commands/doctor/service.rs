//! Whether stratad runs, or could.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use strata_core::protocol::admin::{State, Status};
use strata_core::protocol::runtime;

use super::Finding;
use crate::daemon::Target;
use crate::error::Error;

/// Also returns the status of each daemon that answers.
pub async fn sockets(target: &Target) -> (Vec<Finding>, Vec<Status>) {
    let daemons = match target.connect_all().await {
        Ok(daemons) => daemons,
        Err(Error::NoDaemon(_)) => {
            let finding = match runtime::folder() {
                Ok(folder) => {
                    Finding::ok("socket", format!("no stratad is running; its folder is {}", folder.display()))
                }
                Err(error) => Finding::problem("socket", error.to_string(), "set XDG_RUNTIME_DIR"),
            };
            return (vec![finding], Vec::new());
        }
        Err(error) => {
            let remedy = "for the system unit: `sudo usermod -aG strata $USER`, then log in again";
            return (vec![Finding::problem("socket", error.to_string(), remedy)], Vec::new());
        }
    };
    let mut findings = Vec::new();
    let mut statuses = Vec::new();
    for daemon in daemons {
        let socket = daemon.socket.display();
        let status = daemon.status().await;
        findings.push(match &status {
            Ok(Status { state: State::Failed, last_error: Some(error), .. }) => {
                Finding::problem("socket", format!("{socket}: failed: {error}"), "mend that, then `strata load`")
            }
            Ok(status) if !status.models.is_empty() => {
                Finding::ok("socket", format!("{socket}: {}, with {} models", status.state.name(), status.models.len()))
            }
            Ok(status) => Finding::ok("socket", format!("{socket}: {}, with {}", status.state.name(), status.model)),
            Err(error) => Finding::problem("socket", error.to_string(), "restart that stratad"),
        });
        statuses.extend(status);
    }
    (findings, statuses)
}

pub fn port(port: u16, daemons: &[Status]) -> Finding {
    let has_port = |daemon: &&Status| daemon.address.parse().is_ok_and(|address: SocketAddr| address.port() == port);
    if let Some(daemon) = daemons.iter().find(has_port) {
        return Finding::ok("port", format!("stratad listens on {}", daemon.address));
    }
    let remedy = format!("`ss -ltnp sport = :{port}` shows who has it; or start stratad with another --port");
    match TcpListener::bind((Ipv4Addr::LOCALHOST, port)) {
        Ok(_) => Finding::ok("port", format!("{port} is free")),
        Err(error) if daemons.is_empty() => Finding::problem("port", format!("{port}: {error}"), &remedy),
        Err(error) => Finding::warning("port", format!("{port}: {error}"), &remedy),
    }
}

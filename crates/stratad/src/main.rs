//! The Strata daemon.

mod admin;
mod api;
mod config;
mod error;
mod http;
mod lifecycle;
mod log;
mod outbox;
mod progress;
mod requests;
mod sampling;
mod service;
mod setup;
mod web;
mod welcome;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap_complete::Shell;
use strata_core::protocol::runtime;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::admin::SocketFile;
use crate::config::Settings;
use crate::lifecycle::{Daemon, ENGINE_FLAG, run_as_engine};
use crate::setup::Lineup;

fn main() -> ExitCode {
    let command_line: Arc<[OsString]> = config::command_line().into();
    if let [_, flag, reservation] = &*command_line
        && flag == ENGINE_FLAG
    {
        return run_as_engine(reservation.as_ref());
    }
    if let Some(&shell) = config::parse_or_exit(&command_line).get_one("completions") {
        return print_completions(shell);
    }
    log::start_daemon();
    let result = Lineup::read(command_line).and_then(|lineup| {
        // The cores are the engine's. Heavy work, such as tokenizing, goes to blocking threads.
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(2).thread_keep_alive(Duration::from_secs(1)).enable_all();
        let runtime = builder.build().map_err(|error| format!("cannot start threads: {error}"))?;
        let result = runtime.block_on(run(lineup));
        runtime.shutdown_background();
        result
    });
    let code = result.unwrap_or_else(|problem| {
        tracing::error!("{problem}");
        ExitCode::FAILURE
    });
    log::flush();
    code
}

fn print_completions(shell: Shell) -> ExitCode {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut config::visible_command(), "stratad", &mut script);
    io::stdout().write_all(&script).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run(lineup: Lineup) -> Result<ExitCode, String> {
    let settings = lineup.settings.clone();
    let (address, port) = listen(&settings).await?;
    settings.check_exposure(address)?;
    let daemon = Daemon::new(lineup, address).map_err(|error| format!("cannot handle signals: {error}"))?;
    let path = match &settings.socket {
        Some(path) => path.clone(),
        None => runtime::folder().map_err(|error| error.to_string())?.join(runtime::socket_name(address.port())),
    };
    let (socket_file, socket) = (SocketFile::bind(&path).await)
        .map_err(|error| format!("cannot open the admin socket {}: {error}; --socket names another", path.display()))?;
    tracing::info!("listening on http://{address}, with the admin socket {}", path.display());

    let (open, closed) = watch::channel(());
    let (public, private) = http::routers(&daemon.models);
    let port = tokio::spawn(http::serve(port, public, closed.clone()));
    let socket = tokio::spawn(http::serve(socket, private, closed));
    if settings.open {
        tokio::spawn(welcome::open_browser(address));
    }

    let success = daemon.run().await;
    drop(open);
    drop(port.await);
    let socket = socket.await;
    drop((socket_file, socket));
    Ok(if success { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn listen(settings: &Settings) -> Result<(std::net::SocketAddr, TcpListener), String> {
    let Settings { host, port, .. } = settings;
    let bound = TcpListener::bind((host.trim_matches(['[', ']']), *port)).await;
    bound.and_then(|listener| Ok((listener.local_addr()?, listener))).map_err(|error: io::Error| match error.kind() {
        ErrorKind::AddrInUse => format!("port {port} on {host} is already in use; stop what has it, or pass --port"),
        _ => format!("cannot listen on {host} port {port}: {error}"),
    })
}

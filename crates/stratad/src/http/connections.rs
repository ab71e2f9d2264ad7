//! Accepting connections, and bounding what they can hold.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const MAX_CONNECTIONS: u64 = 4096;
/// Files that clients cannot take, so that the admin socket answers and an engine can start.
const SPARE_FILES: u64 = 128;
/// For a request's head, and so also for an idle connection.
const HEADER_LIMIT: Duration = Duration::from_secs(30);
/// What a connection may buffer, and so also the longest head.
const BUFFER_BYTES: usize = 64 << 10;
/// For a peer that takes no data or has vanished.
const PEER_LIMIT: Duration = Duration::from_secs(120);
/// For the last answers, once the engine is gone.
const FAREWELL_LIMIT: Duration = Duration::from_millis(300);

/// The address under which a client reached this machine.
#[derive(Clone, Copy)]
pub struct LocalAddress(pub SocketAddr);

pub trait Listener: Send + Sync + 'static {
    type Stream: AsyncRead + AsyncWrite + Unpin + Send;
    fn next(&self) -> impl Future<Output = io::Result<(Self::Stream, Option<LocalAddress>)>> + Send;
}

impl Listener for TcpListener {
    type Stream = TcpStream;

    async fn next(&self) -> io::Result<(TcpStream, Option<LocalAddress>)> {
        let (stream, _) = self.accept().await?;
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, PEER_LIMIT / 2)?;
        sockopt::set_tcp_user_timeout(&stream, PEER_LIMIT.as_millis() as u32)?;
        let local = LocalAddress(stream.local_addr()?);
        Ok((stream, Some(local)))
    }
}

impl Listener for UnixListener {
    type Stream = UnixStream;

    async fn next(&self) -> io::Result<(UnixStream, Option<LocalAddress>)> {
        Ok((self.accept().await?.0, None))
    }
}

/// Serves until the sender of `open` is dropped. The listener closes last.
pub async fn serve<L: Listener>(listener: L, router: Router, mut open: watch::Receiver<()>) -> L {
    let limit = connection_limit();
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            Some(_) = connections.join_next() => {}
            _ = open.changed() => break,
            accepted = listener.next() => match accepted {
                Ok((stream, local)) if connections.len() < limit => {
                    connections.spawn(converse(stream, local, router.clone(), open.clone()));
                }
                Ok((stream, _)) => turn_away(stream).await,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            },
        }
    }
    let _cut_off = timeout(FAREWELL_LIMIT, connections.join_all()).await;
    listener
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    local: Option<LocalAddress>,
    router: Router,
    mut open: watch::Receiver<()>,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<_>| {
        if let Some(local) = local {
            request.extensions_mut().insert(local);
        }
        router.call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_LIMIT).max_buf_size(BUFFER_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        _ = open.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _client_gone = connection.await;
}

async fn turn_away(mut stream: impl AsyncWrite + Unpin) {
    let body = r#"{"type":"error","error":{"type":"api_error","code":"too_many_connections","message":"the server has too many open connections"}}"#;
    let head =
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\ncontent-type: application/json";
    let reply = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let _client_gone = stream.write_all(reply.as_bytes()).await.and(stream.shutdown().await);
}

/// Raises the limit of open files as far as it is needed and allowed.
fn connection_limit() -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = (MAX_CONNECTIONS + SPARE_FILES).min(maximum.unwrap_or(u64::MAX));
    let files = match current {
        Some(files) if files < wanted => {
            setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).map_or(files, |()| wanted)
        }
        _ => wanted,
    };
    files.saturating_sub(SPARE_FILES).max(files / 2) as usize
}

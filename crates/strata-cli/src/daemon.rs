//! Finding a daemon, and calling it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Method, Request, header};
use hyper_util::client::legacy::Client;
use hyperlocal::{UnixClientExt, UnixConnector, Uri};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use strata_core::protocol::admin::{CachedPrompts, LoggedRequest, Order, Status};
use strata_core::protocol::runtime;
use strata_core::system::terminal::Bar;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use crate::error::Error;

/// A daemon answers questions at once, whatever it is doing.
const ANSWER_LIMIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Target {
    /// The daemon's admin socket [default: that of the only daemon running]
    #[arg(long, global = true, value_name = "PATH", env = "STRATA_SOCKET")]
    pub socket: Option<PathBuf>,
}

pub struct Daemon {
    pub socket: PathBuf,
    client: Client<UnixConnector, Full<Bytes>>,
}

impl Target {
    pub async fn connect(&self) -> Result<Daemon, Error> {
        <[Daemon; 1]>::try_from(self.connect_all().await?).map(|[only]| only).map_err(|several| {
            let choices: Vec<_> =
                several.iter().map(|daemon| format!("  --socket {}", daemon.socket.display())).collect();
            Error::Usage(format!("several daemons are running; choose one:\n{}", choices.join("\n")))
        })
    }

    /// `None` if no daemon was named and none is running.
    pub async fn connect_if_running(&self) -> Result<Option<Daemon>, Error> {
        match self.connect().await {
            Err(Error::NoDaemon(_)) if self.socket.is_none() => Ok(None),
            connected => connected.map(Some),
        }
    }

    /// At least one.
    pub async fn connect_all(&self) -> Result<Vec<Daemon>, Error> {
        let sockets = match &self.socket {
            Some(socket) => probe(socket).await.map(|()| vec![socket.clone()])?,
            None => find().await?,
        };
        Ok(sockets.into_iter().map(|socket| Daemon { socket, client: Client::unix() }).collect())
    }
}

async fn find() -> Result<Vec<PathBuf>, Error> {
    let mut live = Vec::new();
    let mut failure = Error::NoDaemon("no stratad is running; start one, or name its socket with --socket".into());
    for folder in runtime::search_path() {
        let entries = std::fs::read_dir(&folder);
        if entries.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            failure = denied(&folder);
        }
        let paths = entries.into_iter().flatten().flatten().map(|entry| entry.path());
        for path in paths.filter(|path| path.extension() == Some("sock".as_ref())) {
            match probe(&path).await {
                Ok(()) => live.push(path),
                Err(Error::NoDaemon(_)) => {}
                Err(other) => failure = other,
            }
        }
    }
    live.sort();
    if live.is_empty() { Err(failure) } else { Ok(live) }
}

async fn probe(socket: &Path) -> Result<(), Error> {
    UnixStream::connect(socket).await.map(drop).map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            Error::NoDaemon(format!("no stratad is running at {}", socket.display()))
        }
        ErrorKind::PermissionDenied => denied(socket),
        _ => Error::Failed(format!("cannot connect to {}: {error}", socket.display())),
    })
}

fn denied(path: &Path) -> Error {
    Error::Failed(format!("permission denied for {}; join its group, or use sudo", path.display()))
}

impl Daemon {
    pub async fn status(&self) -> Result<Status, Error> {
        self.get("/admin/status").await
    }

    pub async fn requests(&self) -> Result<Vec<LoggedRequest>, Error> {
        self.get("/admin/requests").await
    }

    pub async fn cached_prompts(&self) -> Result<CachedPrompts, Error> {
        self.get("/admin/cache").await
    }

    pub async fn clear_cached_prompts(&self) -> Result<CachedPrompts, Error> {
        parse(self.send(Method::DELETE, "/admin/cache", Vec::new()).await?).await
    }

    /// Fails if the daemon is gone.
    pub async fn probe(&self) -> Result<(), Error> {
        probe(&self.socket).await
    }

    async fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T, Error> {
        let answer = timeout(ANSWER_LIMIT, async { parse(self.send(Method::GET, route, Vec::new()).await?).await });
        answer.await.map_err(|_| self.silent())?
    }

    /// Returns once the daemon has carried the order out.
    pub async fn order(&self, verb: &str, order: &Order) -> Result<Status, Error> {
        parse(self.post(&format!("/admin/{verb}"), order).await?).await
    }

    /// The body of a successful reply. Until that begins, a load's progress is shown.
    pub async fn post(&self, route: &str, body: &impl Serialize) -> Result<Incoming, Error> {
        let body = serde_json::to_vec(body).map_err(std::io::Error::from)?;
        tokio::select! {
            biased;
            reply = self.send(Method::POST, route, body) => reply,
            error = self.show_progress() => Err(error),
        }
    }

    /// Ends only if the daemon stops answering. Any other failure is for the main call to explain.
    async fn show_progress(&self) -> Error {
        let mut bar = Bar::default();
        loop {
            sleep(POLL).await;
            let status = async { parse::<Status>(self.send(Method::GET, "/admin/status", Vec::new()).await?).await };
            let Ok(status) = timeout(ANSWER_LIMIT, status).await else { return self.silent() };
            bar.show(status.ok().and_then(|status| status.progress).as_ref());
        }
    }

    async fn send(&self, method: Method, route: &str, body: Vec<u8>) -> Result<Incoming, Error> {
        let request = Request::builder().method(method).uri(Uri::new(&self.socket, route));
        let request = request.header(header::CONTENT_TYPE, "application/json").body(body.into());
        let reply = self.client.request(request.map_err(std::io::Error::other)?).await.map_err(lost)?;
        if reply.status().is_success() {
            return Ok(reply.into_body());
        }
        let status = reply.status();
        let body: Value = parse(reply.into_body()).await.unwrap_or_default();
        Err(reported(&body).unwrap_or_else(|| Error::Failed(format!("stratad answered {status}"))))
    }

    fn silent(&self) -> Error {
        let socket = self.socket.display();
        let seconds = ANSWER_LIMIT.as_secs();
        Error::Failed(format!("the stratad at {socket} has not answered for {seconds} s; is it suspended?"))
    }
}

/// The error in a reply or in an event of a stream.
pub fn reported(body: &Value) -> Option<Error> {
    body["error"]["message"].as_str().map(|message| Error::Failed(message.into()))
}

pub fn lost(error: impl std::fmt::Display) -> Error {
    Error::Failed(format!("stratad closed the connection without an answer ({error})"))
}

async fn parse<T: DeserializeOwned>(body: Incoming) -> Result<T, Error> {
    serde_json::from_slice(&body.collect().await.map_err(lost)?.to_bytes())
        .map_err(|error| Error::Failed(format!("cannot read stratad's answer ({error}); is it of another version?")))
}

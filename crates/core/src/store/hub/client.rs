//! The hub's HTTP API.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::{Component, Path};
use std::time::Duration;

use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{CONTENT_LENGTH, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::store::name::Error;

/// Tries in a row that may bring no new byte.
const TRIES: u32 = 3;

pub struct Client<'a> {
    /// Stops at the redirect to the file's storage, whose headers describe the file.
    local: reqwest::blocking::Client,
    following: reqwest::blocking::Client,
    endpoint: Url,
    token: Option<&'a str>,
    repository: &'a str,
}

pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub struct Remote {
    pub name: String,
    /// The blob's name in the cache. For a large file it is the SHA-256.
    pub etag: String,
    pub size_bytes: u64,
    url: Url,
}

/// Hears how many bytes of the file are done.
type Report<'a> = &'a mut dyn FnMut(u64) -> Result<(), Error>;

impl Remote {
    /// Whether the file exists and is this one.
    pub fn matches(&self, path: &Path, report: Report) -> Result<bool, Error> {
        let Ok(file) = File::open(path) else { return Ok(false) };
        Ok(Sink::over(file, path, report)?.holds(self))
    }
}

impl<'a> Client<'a> {
    pub fn new(endpoint: &str, token: Option<&'a str>, repository: &'a str) -> Result<Self, Error> {
        #[allow(deprecated, reason = "the other provider takes minutes to build, for post-quantum key exchange")]
        let _already_installed = rustls::crypto::ring::default_provider().install_default();
        let build = |redirects| {
            reqwest::blocking::Client::builder()
                .user_agent(concat!("strata/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(Duration::from_secs(15))
                .timeout(Duration::from_secs(60))
                .redirect(redirects)
                .build()
                .map_err(|error| Error::Hub(format!("cannot set up HTTPS: {}", innermost(&error))))
        };
        let same_origin = Policy::custom(|attempt| match attempt.previous() {
            [first, rest @ ..] if first.origin() == attempt.url().origin() && rest.len() < 10 => attempt.follow(),
            _ => attempt.stop(),
        });
        let endpoint = (Url::parse(endpoint).ok().filter(Url::has_host)).ok_or_else(|| {
            Error::Hub(format!("HF_ENDPOINT is {endpoint:?}, but must be a URL such as https://HOST"))
        })?;
        Ok(Self { local: build(same_origin)?, following: build(Policy::default())?, endpoint, token, repository })
    }

    pub fn list(&self) -> Result<Listing, Error> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = self.url(&format!("api/models/{}/revision/main", self.repository));
        let reply = self.send(self.following.get(url), "the list of files")?;
        let revision = serde_json::from_reader(io::BufReader::new(reply)).ok();
        let Revision { sha, siblings } = (revision.filter(|revision: &Revision| is_hex(&revision.sha)))
            .ok_or_else(|| self.failure("the list of files", "the answer is not the hub's; check HF_ENDPOINT"))?;
        let inside = |file: &String| Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        Ok(Listing { commit: sha, files: siblings.into_iter().map(|file| file.rfilename).filter(inside).collect() })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Remote, Error> {
        let url = self.url(&format!("{}/resolve/{commit}/{name}", self.repository));
        let mut reply = self.send(self.local.request(Method::HEAD, url.clone()), name)?;
        if reply.status().is_redirection() && !reply.headers().contains_key("x-linked-size") {
            reply = self.send(self.following.head(url.clone()), name)?;
        }
        let header = |names: [&str; 2]| names.iter().find_map(|name| reply.headers().get(*name)?.to_str().ok());
        let etag = header(["x-linked-etag", "etag"]).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size_bytes = header(["x-linked-size", CONTENT_LENGTH.as_str()]).and_then(|size| size.parse().ok());
        let (etag, size_bytes) = (etag.filter(|etag| is_hex(etag)).zip(size_bytes))
            .ok_or_else(|| self.failure(name, "the hub gave no checksum or size"))?;
        Ok(Remote { name: name.into(), etag: etag.into(), size_bytes, url })
    }

    /// Completes `partial` and checks it. What a broken connection leaves there is kept for the next try.
    pub fn download(&self, remote: &Remote, partial: &Path, report: Report) -> Result<(), Error> {
        let file = OpenOptions::new().create(true).read(true).append(true).open(partial).map_err(Error::at(partial))?;
        let mut sink = Sink::over(file, partial, report)?;
        let mut fruitless = 0;
        while sink.bytes < remote.size_bytes {
            let before = sink.bytes;
            let failure = match self.resume(remote, &mut sink, report) {
                Ok(()) if sink.bytes >= remote.size_bytes => break,
                Ok(()) => self.failure(&remote.name, "the file ended early"),
                Err(failure @ Error::Hub(_)) => failure,
                Err(other) => return Err(other),
            };
            fruitless = if sink.bytes > before { 0 } else { fruitless + 1 };
            if fruitless == TRIES {
                return Err(failure);
            }
            std::thread::sleep(Duration::from_millis(500) * fruitless);
        }
        if !sink.holds(remote) {
            std::fs::remove_file(partial).map_err(Error::at(partial))?;
            return Err(
                self.failure(&remote.name, "what arrived does not match its checksum, and was deleted; try again")
            );
        }
        sink.file.sync_all().map_err(Error::at(partial))
    }

    fn resume(&self, remote: &Remote, sink: &mut Sink, report: Report) -> Result<(), Error> {
        let mut request = self.following.get(remote.url.clone());
        if sink.bytes > 0 {
            request = request.header(RANGE, format!("bytes={}-", sink.bytes));
        }
        let mut reply = self.send(request, &remote.name)?;
        let broken = |error: io::Error| self.failure(&remote.name, &innermost(&error));
        if reply.status() != StatusCode::PARTIAL_CONTENT {
            io::copy(&mut (&mut reply).take(sink.bytes), &mut io::sink()).map_err(broken)?;
        }
        let mut buffer = vec![0; 1 << 20];
        while sink.bytes <= remote.size_bytes {
            match reply.read(&mut buffer).map_err(broken)? {
                0 => break,
                count => sink.append(&buffer[..count])?,
            }
            report(sink.bytes)?;
        }
        Ok(())
    }

    fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("the endpoint has a host").pop_if_empty().extend(path.split('/'));
        url
    }

    fn send(&self, mut request: RequestBuilder, what: &str) -> Result<Response, Error> {
        if let Some(token) = self.token {
            request = request.bearer_auth(token);
        }
        let unreachable = |error| format!("{} cannot be reached: {}", self.endpoint, innermost(&error));
        let reply = request.send().map_err(|error| self.failure(what, &unreachable(error)))?;
        let advice = match reply.status().as_u16() {
            ..=399 => return Ok(reply),
            401 | 403 | 404 => "check the name, and set HF_TOKEN if the repository is private or gated",
            _ => "try again later",
        };
        Err(self.failure(what, &format!("the hub answered {}; {advice}", reply.status())))
    }

    fn failure(&self, what: &str, problem: &str) -> Error {
        Error::Hub(format!("cannot download {what} of {}: {problem}", self.repository))
    }
}

/// A file, with the digest of all that it holds.
struct Sink<'a> {
    file: File,
    path: &'a Path,
    digest: Sha256,
    bytes: u64,
}

impl<'a> Sink<'a> {
    fn over(file: File, path: &'a Path, report: Report) -> Result<Self, Error> {
        let (mut digest, mut bytes) = (Sha256::new(), 0);
        loop {
            match io::copy(&mut (&file).take(16 << 20), &mut digest).map_err(Error::at(path))? {
                0 => return Ok(Self { file, path, digest, bytes }),
                count => bytes += count,
            }
            report(bytes)?;
        }
    }

    fn holds(&self, remote: &Remote) -> bool {
        let sha256 = format!("{:x}", self.digest.clone().finalize());
        self.bytes == remote.size_bytes && (remote.etag.len() != sha256.len() || remote.etag == sha256)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.file.write_all(bytes).map_err(Error::at(self.path))?;
        self.digest.update(bytes);
        self.bytes += bytes.len() as u64;
        Ok(())
    }
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit())
}

/// reqwest's own message says only that a request failed.
fn innermost(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), innermost)
}

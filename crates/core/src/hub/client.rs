//! The hub's HTTP API.

use std::cell::RefCell;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::{Component, Path};
use std::time::{Duration, Instant};

use percent_encoding::percent_decode_str;
use reqwest::blocking::Response;
use reqwest::header::{CONTENT_LENGTH, LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;
use sha1::Sha1;
use sha2::Sha256;
use sha2::digest::DynDigest;

use super::name::{Error, Watcher};
use super::rate_limit;
use crate::protocol::engine::Progress;

/// Tries in a row that may bring no new byte.
const TRIES: u32 = 3;
const MAX_REDIRECTS: usize = 10;
const POLL: Duration = Duration::from_millis(100);

pub struct Client<'a> {
    http: reqwest::blocking::Client,
    /// Without a login, so that messages may name it.
    endpoint: Url,
    login: Option<(String, String)>,
    token: Option<&'a str>,
    pub repository: &'a str,
    watcher: RefCell<Watcher<'a>>,
}

pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub struct Remote {
    pub name: String,
    /// The blob's name in the cache. For a large file it is the SHA-256, and for a small one git's SHA-1.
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
        Ok(Sink::over(file, path, self, report)?.holds(self))
    }

    fn digest(&self) -> Option<Box<dyn DynDigest>> {
        match self.etag.len() {
            64 => Some(Box::new(Sha256::default())),
            40 => {
                let mut digest = Sha1::default();
                digest.update(format!("blob {}\0", self.size_bytes).as_bytes());
                Some(Box::new(digest))
            }
            _ => None,
        }
    }
}

impl<'a> Client<'a> {
    pub fn new(
        endpoint: &str,
        token: Option<&'a str>,
        repository: &'a str,
        watcher: Watcher<'a>,
    ) -> Result<Self, Error> {
        #[allow(deprecated, reason = "the other provider takes minutes to build, for post-quantum key exchange")]
        let _already_installed = rustls::crypto::ring::default_provider().install_default();
        // reqwest compares each redirect only with the one before it, and so may hand the token to a third host.
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("strata/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(Duration::from_secs(15))
            .timeout(Duration::from_secs(60))
            .redirect(Policy::none())
            .build()
            .map_err(|error| Error::Hub(format!("cannot set up HTTPS: {}", innermost(&error))))?;
        let mut endpoint = (Url::parse(endpoint).ok().filter(Url::has_host))
            .ok_or_else(|| Error::Hub("HF_ENDPOINT must be a URL, such as https://HOST".into()))?;
        let plain = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = (plain(endpoint.username()), plain(endpoint.password().unwrap_or_default()));
        let login = Some(login).filter(|(name, password)| !name.is_empty() || !password.is_empty());
        let _has_a_host = (endpoint.set_username(""), endpoint.set_password(None));
        Ok(Self { http, endpoint, login, token, repository, watcher: watcher.into() })
    }

    /// Fails if the work is no longer wanted.
    pub fn report(&self, stage: &str, done_bytes: u64, total_bytes: u64) -> Result<(), Error> {
        let progress = Progress { stage: stage.into(), done_bytes, total_bytes };
        self.watcher.borrow_mut()(progress).continue_value().ok_or(Error::Cancelled)
    }

    pub fn list(&self, revision: &str) -> Result<Listing, Error> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = self.url(&format!("api/models/{}/revision/{revision}", self.repository));
        let reply = self.send(Method::GET, url, 0, "the list of files")?;
        let revision = serde_json::from_reader(io::BufReader::new(reply)).ok();
        let Revision { sha, siblings } = (revision.filter(|revision: &Revision| is_hex(&revision.sha)))
            .ok_or_else(|| self.failure("the list of files", "the answer is not the hub's; check HF_ENDPOINT"))?;
        let inside = |file: &String| Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        Ok(Listing { commit: sha, files: siblings.into_iter().map(|file| file.rfilename).filter(inside).collect() })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Remote, Error> {
        let url = self.url(&format!("{}/resolve/{commit}/{name}", self.repository));
        let reply = self.send(Method::HEAD, url.clone(), 0, name)?;
        let header = |names: [&str; 2]| names.iter().find_map(|name| reply.headers().get(*name)?.to_str().ok());
        let etag = header(["x-linked-etag", "etag"]).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size_bytes = header(["x-linked-size", CONTENT_LENGTH.as_str()]).and_then(|size| size.parse().ok());
        let etag = etag.filter(|etag| is_hex(etag));
        let (Some(etag), Some(size_bytes)) = (etag, size_bytes) else {
            return Err(self.failure(name, "the hub gave no checksum or size"));
        };
        Ok(Remote { name: name.into(), etag: etag.into(), size_bytes, url })
    }

    /// The file from this byte on, if the server can start there.
    pub fn open(&self, remote: &Remote, from_byte: u64) -> Result<impl Read + use<>, Error> {
        let reply = self.send(Method::GET, remote.url.clone(), from_byte, &remote.name)?;
        if from_byte > 0 && reply.status() != StatusCode::PARTIAL_CONTENT {
            return Err(self.failure(&remote.name, "the server sends only whole files"));
        }
        Ok(reply)
    }

    /// Completes `partial` and checks it. What a broken connection leaves there is kept for the next try.
    pub fn download(&self, remote: &Remote, partial: &Path, report: Report) -> Result<(), Error> {
        let file = OpenOptions::new().create(true).read(true).append(true).open(partial).map_err(Error::at(partial))?;
        let mut sink = Sink::over(file, partial, remote, report)?;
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
        let mut reply = self.send(Method::GET, remote.url.clone(), sink.bytes, &remote.name)?;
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

    /// Waits out a rate limit.
    fn send(&self, method: Method, url: Url, from_byte: u64, what: &str) -> Result<Response, Error> {
        let start = Instant::now();
        loop {
            let reply = self.follow(method.clone(), url.clone(), from_byte, what)?;
            let Some(pause) = rate_limit::pause(reply.status(), reply.headers(), start.elapsed()) else {
                return self.accept(reply, what);
            };
            let seconds = pause.as_secs();
            if start.elapsed().saturating_add(pause) > rate_limit::MAX_WAIT {
                let advice = format!("try again in {seconds} s, or set HF_TOKEN, which raises the limit");
                return Err(Error::Limited(format!("the hub limits downloads of {}; {advice}", self.repository)));
            }
            let end = Instant::now() + pause;
            while Instant::now() < end {
                self.report(&format!("waiting {seconds} s for the hub's rate limit"), 0, 0)?;
                std::thread::sleep(POLL);
            }
        }
    }

    /// Follows redirects, but for a HEAD not the one to the file's storage, whose own headers describe the file.
    fn follow(&self, method: Method, mut url: Url, from_byte: u64, what: &str) -> Result<Response, Error> {
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone());
            if from_byte > 0 {
                request = request.header(RANGE, format!("bytes={from_byte}-"));
            }
            let origin = url.origin();
            request = match (&self.login, self.token) {
                _ if origin != self.endpoint.origin() => request,
                (Some((name, password)), _) => request.basic_auth(name, Some(password)),
                (None, Some(token)) => request.bearer_auth(token),
                (None, None) => request,
            };
            let unreachable = |error: reqwest::Error| {
                format!("{} cannot be reached: {}", origin.ascii_serialization(), innermost(&error.without_url()))
            };
            let reply = request.send().map_err(|error| self.failure(what, &unreachable(error)))?;
            let is_described = method == Method::HEAD && reply.headers().contains_key("x-linked-size");
            if !reply.status().is_redirection() || is_described {
                return Ok(reply);
            }
            let next = reply.headers().get(LOCATION).and_then(|next| url.join(next.to_str().ok()?).ok());
            url = next.ok_or_else(|| self.failure(what, "a redirect leads nowhere"))?;
        }
        Err(self.failure(what, "there are too many redirects"))
    }

    fn accept(&self, reply: Response, what: &str) -> Result<Response, Error> {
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
    /// `None` if a mirror's ETag is no checksum.
    digest: Option<Box<dyn DynDigest>>,
    bytes: u64,
}

impl<'a> Sink<'a> {
    fn over(mut file: File, path: &'a Path, remote: &Remote, report: Report) -> Result<Self, Error> {
        let mut digest = remote.digest();
        let mut bytes = 0;
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = file.read(&mut buffer).map_err(Error::at(path))? {
            if let Some(digest) = &mut digest {
                digest.update(&buffer[..count]);
            }
            bytes += count as u64;
            report(bytes)?;
        }
        Ok(Self { file, path, digest, bytes })
    }

    fn holds(&self, remote: &Remote) -> bool {
        let checksum = self.digest.as_ref().map(|digest| digest.box_clone().finalize());
        let hex = checksum.map(|bytes| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))));
        self.bytes == remote.size_bytes && hex.is_none_or(|hex| hex.eq_ignore_ascii_case(&remote.etag))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.file.write_all(bytes).map_err(Error::at(self.path))?;
        if let Some(digest) = &mut self.digest {
            digest.update(bytes);
        }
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

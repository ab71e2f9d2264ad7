//! An open model file, and whether it still holds what was read from it.

use std::fs::{File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use rustix::fs::OFlags;
use strata_kernels::Bytes;

use super::{Error, Tensor};

pub(super) struct Source {
    pub path: PathBuf,
    pub file: File,
    pub len: u64,
    mapping: OnceLock<Bytes>,
    uncached: OnceLock<Option<File>>,
    seen: Mutex<State>,
}

#[derive(Clone, Copy, PartialEq)]
struct State {
    /// The length and the time of the last write.
    contents: (u64, i64, i64),
    /// Nobody can set this time back, but it also moves with `place`.
    changed: (i64, i64),
    /// Links, mode, owner and group.
    place: (u64, u32, u32, u32),
}

/// The files that some tensors lie in.
pub struct Sources(Vec<Arc<Source>>);

impl State {
    fn of(found: &Metadata) -> Self {
        Self {
            contents: (found.len(), found.mtime(), found.mtime_nsec()),
            changed: (found.ctime(), found.ctime_nsec()),
            place: (found.nlink(), found.mode(), found.uid(), found.gid()),
        }
    }
}

impl Source {
    pub fn open(path: &Path) -> Result<Arc<Self>, Error> {
        let file = File::open(path).map_err(Error::io(path))?;
        let found = file.metadata().map_err(Error::io(path))?;
        let seen = Mutex::new(State::of(&found));
        Ok(Arc::new(Self {
            path: path.into(),
            file,
            len: found.len(),
            mapping: OnceLock::new(),
            uncached: OnceLock::new(),
            seen,
        }))
    }

    pub fn corrupt(&self, problem: impl Into<String>) -> Error {
        Error::Corrupt { path: self.path.clone(), problem: problem.into() }
    }

    pub fn mapped(&self) -> Result<&Bytes, Error> {
        if let Some(mapping) = self.mapping.get() {
            return Ok(mapping);
        }
        let mapping = Bytes::map(&self.file).map_err(Error::io(&self.path))?;
        if (mapping.len() as u64) < self.len {
            return Err(Error::Changed(self.path.clone()));
        }
        Ok(self.mapping.get_or_init(|| mapping))
    }

    /// The same file, to be read past the system's cache if its file system allows that.
    pub fn uncached(&self) -> &File {
        let reopen = || {
            let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            File::options().read(true).custom_flags(OFlags::DIRECT.bits() as i32).open(path).ok()
        };
        self.uncached.get_or_init(reopen).as_ref().unwrap_or(&self.file)
    }

    /// A file that is renamed, deleted or replaced by a new one keeps its bytes for as long as it is open.
    fn verify(&self) -> Result<(), Error> {
        let found = self.file.metadata().map_err(Error::io(&self.path))?;
        let now = State::of(&found);
        let mut seen = self.seen.lock().expect("no holder panics");
        if now == *seen {
            return Ok(());
        }
        let has_moved = !std::fs::metadata(&self.path).is_ok_and(|named| named.ino() == found.ino());
        if now.contents != seen.contents || (now.place == seen.place && !has_moved) {
            return Err(Error::Changed(self.path.clone()));
        }
        *seen = now;
        Ok(())
    }
}

/// Differs between any two files, and after any write. Unlike the device's number, it outlasts a reboot.
pub fn identity(found: &Metadata) -> String {
    let State { contents, changed, .. } = State::of(found);
    format!("{} {contents:?} {changed:?}", found.ino())
}

impl Sources {
    pub fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let mut sources: Vec<_> = tensors.into_iter().flat_map(Tensor::sources).collect();
        sources.sort_by_key(|source| Arc::as_ptr(source));
        sources.dedup_by_key(|source| Arc::as_ptr(source));
        Self(sources.into_iter().cloned().collect())
    }

    /// A write moves a file's time before its bytes, so all that was read before this passes was from one version.
    pub fn verify(&self) -> Result<(), Error> {
        for source in &self.0 {
            source.verify()?;
        }
        Ok(())
    }

    /// Of each file, in an order that does not depend on this run.
    pub fn identities(&self) -> Result<Vec<String>, Error> {
        let mut identities = Vec::new();
        for source in &self.0 {
            identities.push(identity(&source.file.metadata().map_err(Error::io(&source.path))?));
        }
        identities.sort();
        Ok(identities)
    }

    /// Those that are still read after the load.
    pub fn mapped(mut self) -> Self {
        self.0.retain(|source| source.mapping.get().is_some());
        self
    }
}

//! One repository in the cache that the hub's own tools use: each file is `blobs/ETAG`, linked from
//! `snapshots/COMMIT/NAME`, and `refs/main` holds the commit. A blob gets its name only once it is whole.
//!
//! Other tools fetch only what they need, so a snapshot does not show what it lacks. `strata-files-v1/COMMIT` lists the
//! revision's files, one on a line.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::choose::{Choice, INDEX, choose, is_stand_in};
use super::name::Error;

const PREFIX: &str = "models--";
const PARTIAL: &str = "incomplete";

pub struct Repository {
    /// `owner/repo`.
    pub name: String,
    pub root: PathBuf,
    locks: PathBuf,
}

/// A model whose files are all there.
pub struct Whole {
    /// The first GGUF file, or the folder.
    pub path: PathBuf,
    pub files: Vec<PathBuf>,
    /// Only the hub can tell whether it has settings that the folder lacks, or a better match for the quant.
    pub is_doubtful: bool,
}

impl Repository {
    pub fn new(cache: &Path, name: &str) -> Self {
        let folder = format!("{PREFIX}{}", name.replace('/', "--"));
        Self { name: name.into(), root: cache.join(&folder), locks: cache.join(".locks").join(folder) }
    }

    pub fn all(cache: &Path) -> Vec<Self> {
        let name = |path: PathBuf| Some(path.file_name()?.to_str()?.strip_prefix(PREFIX)?.replacen("--", "/", 1));
        children(cache).filter_map(name).map(|name| Self::new(cache, &name)).collect()
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    pub fn partial(&self, etag: &str) -> PathBuf {
        self.blob(etag).with_extension(PARTIAL)
    }

    pub fn partials(&self) -> Vec<PathBuf> {
        children(&self.root.join("blobs")).filter(|file| file.extension() == Some(PARTIAL.as_ref())).collect()
    }

    /// Other tools set no `refs/main` when they fetch another revision.
    pub fn main(&self) -> Option<PathBuf> {
        Some(self.snapshot(fs::read_to_string(self.root.join("refs/main")).ok()?.trim()))
    }

    /// GGUF files are fetched one at a time, so one may lie in a snapshot that `main` has since left.
    pub fn find(&self, quant: Option<&str>) -> Option<Whole> {
        let mut snapshots = Vec::from_iter(self.snapshots());
        snapshots
            .sort_by_cached_key(|snapshot| Reverse(fs::metadata(snapshot).and_then(|found| found.modified()).ok()));
        let main = self.main();
        let others = snapshots.iter().filter_map(|snapshot| self.whole(snapshot, quant));
        let found = main.iter().filter_map(|main| self.whole(main, quant));
        found
            .chain(others.filter(|found| found.path.is_file() || main.is_none()))
            .min_by_key(|found| found.is_doubtful && found.path.is_file())
    }

    fn whole(&self, snapshot: &Path, quant: Option<&str>) -> Option<Whole> {
        let commit = snapshot.file_name()?.to_str()?;
        let present = files_under(snapshot);
        let listed = self.listed(commit).map(|names| {
            let names = names.into_iter().chain(present.iter().cloned());
            Vec::from_iter(BTreeSet::from_iter(names))
        });
        // A name without a quant may be ambiguous at the hub, and plain in the cache.
        let certain = listed.and_then(|listed| choose(&listed, quant).ok());
        let mut is_doubtful = certain.is_none();
        let (path, files) = match certain.or_else(|| choose(&present, quant).ok())? {
            Choice::Gguf(shards) => {
                is_doubtful &= quant.is_some_and(|quant| is_stand_in(&shards[0], quant));
                (snapshot.join(&shards[0]), shards)
            }
            Choice::Folder(mut files) => {
                is_doubtful &= !self.has_settings(snapshot, commit);
                files.extend(essentials(snapshot)?);
                (snapshot.into(), files)
            }
        };
        let complete = files.iter().all(|file| present.contains(file));
        complete.then(|| Whole { path, files: files.iter().map(|file| snapshot.join(file)).collect(), is_doubtful })
    }

    /// Whether the optional files that change answers are there, or were found by the hub's tools not to exist.
    fn has_settings(&self, snapshot: &Path, commit: &str) -> bool {
        let is_settled =
            |name| snapshot.join(name).exists() || self.root.join(".no_exist").join(commit).join(name).exists();
        let tokenizer = fs::read_to_string(snapshot.join("tokenizer_config.json")).unwrap_or_default();
        let has_template = tokenizer.contains("\"chat_template\"") || is_settled("chat_template.jinja");
        has_template && is_settled("generation_config.json") && is_settled("tokenizer_config.json")
    }

    fn listing(&self, commit: &str) -> PathBuf {
        self.root.join("strata-files-v1").join(commit)
    }

    pub fn listed(&self, commit: &str) -> Option<Vec<String>> {
        Some(fs::read_to_string(self.listing(commit)).ok()?.lines().map(String::from).collect())
    }

    pub fn set_listing(&self, commit: &str, files: &[String]) -> Result<(), Error> {
        replace(&self.listing(commit), &files.join("\n"))
    }

    pub fn snapshots(&self) -> impl Iterator<Item = PathBuf> + use<> {
        children(&self.root.join("snapshots"))
    }

    pub fn set_main(&self, commit: &str) -> Result<(), Error> {
        replace(&self.root.join("refs/main"), commit)
    }

    pub fn link(&self, commit: &str, name: &str, etag: &str) -> Result<(), Error> {
        let path = self.snapshot(commit).join(name);
        let target = PathBuf::from(format!("{}blobs/{etag}", "../".repeat(2 + name.matches('/').count())));
        if fs::read_link(&path).is_ok_and(|found| found == target) {
            return Ok(());
        }
        let _absent = fs::remove_file(&path);
        create_parent(&path).and_then(|()| std::os::unix::fs::symlink(target, &path)).map_err(Error::at(&path))
    }

    /// The hub's own tools take the same lock, so that only one process writes a blob.
    pub fn lock(&self, etag: &str, mut still_wanted: impl FnMut() -> Result<(), Error>) -> Result<File, Error> {
        let path = self.locks.join(format!("{etag}.lock"));
        let file = create_parent(&path).and_then(|()| File::create(&path)).map_err(Error::at(&path))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(Error::at(&path)(error)),
                Err(TryLockError::WouldBlock) => still_wanted()?,
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    pub fn is_being_written(&self) -> bool {
        let mut locks = children(&self.locks).filter_map(|path| File::open(path).ok());
        locks.any(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}

/// The files without which a folder cannot run.
fn essentials(snapshot: &Path) -> Option<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let mut files = vec!["config.json".into(), "tokenizer.json".into()];
    match fs::read(snapshot.join(INDEX)) {
        Ok(index) => files.extend(serde_json::from_slice::<Index>(&index).ok()?.weight_map.into_values()),
        Err(_) => files.push("model.safetensors".into()),
    }
    Some(files)
}

fn replace(path: &Path, text: &str) -> Result<(), Error> {
    let draft = path.with_file_name(format!(".draft-{}", std::process::id()));
    let replaced = create_parent(path).and_then(|()| fs::write(&draft, text)).and_then(|()| fs::rename(&draft, path));
    replaced.map_err(Error::at(path))
}

/// Relative paths. A link whose blob was deleted does not count.
pub fn files_under(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for path in children(folder) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if path.is_file() {
            files.push(name.into());
        } else if !path.is_symlink() {
            files.extend(files_under(&path).iter().map(|file| format!("{name}/{file}")));
        }
    }
    files
}

pub fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

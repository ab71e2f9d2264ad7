//! Models from the Hugging Face hub, in the cache that its own tools use: each file is `blobs/ETAG`, linked from
//! `snapshots/COMMIT/NAME`, and `refs/main` holds the commit. A blob gets its name only once it is whole.

mod choose;
mod client;

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use self::choose::{Choice, INDEX, choose};
use self::client::{Client, Remote};
use super::name::{Error, Watcher, user_cache, variable};
use crate::protocol::engine::Progress;

pub struct Hub {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
}

impl Hub {
    pub fn from_environment(offline: bool) -> Result<Self, Error> {
        let home = match variable("HF_HOME") {
            Some(home) => PathBuf::from(home),
            None => user_cache()?.join("huggingface"),
        };
        let cache = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        let set = |value: String| ["1", "on", "true", "yes"].contains(&value.to_lowercase().as_str());
        Ok(Self {
            cache: std::path::absolute(&cache).map_err(Error::at(&cache))?,
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: offline || variable("HF_HUB_OFFLINE").is_some_and(set),
        })
    }

    /// The model's first GGUF file, or its folder. A model that is whole in the cache is used without the network.
    pub fn fetch(&self, repository: &str, quant: Option<&str>, watcher: Watcher) -> Result<PathBuf, Error> {
        let name = format!("models--{}", repository.replace('/', "--"));
        let root = self.cache.join(&name);
        if let Some(path) = cached(&root, quant) {
            return Ok(path);
        }
        if self.offline {
            let (cache, switches) = (self.cache.display(), "--offline or HF_HUB_OFFLINE");
            return Err(Error::Hub(format!("{repository} is not whole in {cache}, and {switches} forbids a download")));
        }
        let client = Client::new(&self.endpoint, self.token.as_deref(), repository)?;
        let listing = client.list()?;
        let choice = choose(&listing.files, quant).map_err(|problem| Error::Name(format!("{repository} {problem}")))?;
        let (Choice::Gguf(files) | Choice::Folder(files)) = &choice;
        let remotes = files.iter().map(|file| client.describe(&listing.commit, file)).collect::<Result<Vec<_>, _>>()?;

        let snapshot = root.join("snapshots").join(&listing.commit);
        let total_bytes = remotes.iter().map(|remote| remote.size_bytes).sum();
        let mut earlier_bytes = 0;
        for remote in &remotes {
            let mut report = |bytes| {
                let progress = Progress { stage: "downloading".into(), done_bytes: earlier_bytes + bytes, total_bytes };
                watcher(progress).continue_value().ok_or(Error::Cancelled)
            };
            let blob = root.join("blobs").join(&remote.etag);
            let lock = self.cache.join(".locks").join(&name).join(format!("{}.lock", remote.etag));
            let _held = wait_for_lock(&lock, || report(0))?;
            if !fs::metadata(&blob).is_ok_and(|found| found.len() == remote.size_bytes) {
                let partial = blob.with_extension("incomplete");
                create_parent(&blob).map_err(Error::at(&blob))?;
                client.download(remote, &partial, &mut report)?;
                fs::rename(&partial, &blob).map_err(Error::at(&blob))?;
            }
            link(&snapshot, remote).map_err(Error::at(&snapshot))?;
            earlier_bytes += remote.size_bytes;
        }
        let reference = root.join("refs/main");
        create_parent(&reference)
            .and_then(|()| fs::write(&reference, &listing.commit))
            .map_err(Error::at(&reference))?;
        Ok(match choice {
            Choice::Gguf(shards) => snapshot.join(&shards[0]),
            Choice::Folder(_) => snapshot,
        })
    }
}

fn cached(root: &Path, quant: Option<&str>) -> Option<PathBuf> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let snapshot = root.join("snapshots").join(fs::read_to_string(root.join("refs/main")).ok()?.trim());
    let files = files_under(&snapshot);
    let (path, needed) = match choose(&files, quant).ok()? {
        Choice::Gguf(shards) => (snapshot.join(&shards[0]), shards),
        Choice::Folder(_) => {
            let mut needed = match fs::read(snapshot.join(INDEX)) {
                Ok(index) => serde_json::from_slice::<Index>(&index).ok()?.weight_map.into_values().collect(),
                Err(_) => vec!["model.safetensors".to_owned()],
            };
            needed.extend(["config.json", "tokenizer.json"].map(String::from));
            (snapshot, needed)
        }
    };
    needed.iter().all(|file| files.contains(file)).then_some(path)
}

/// Relative paths. A link whose blob was deleted does not count.
fn files_under(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_under(&entry.path()).iter().map(|file| format!("{name}/{file}")));
        } else if entry.path().is_file() {
            files.push(name);
        }
    }
    files
}

/// The hub's own tools take the same lock, so that only one process writes a blob.
fn wait_for_lock(path: &Path, mut still_wanted: impl FnMut() -> Result<(), Error>) -> Result<File, Error> {
    let file = create_parent(path).and_then(|()| File::create(path)).map_err(Error::at(path))?;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(Error::at(path)(error)),
            Err(TryLockError::WouldBlock) => still_wanted()?,
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn link(snapshot: &Path, remote: &Remote) -> io::Result<()> {
    let path = snapshot.join(&remote.name);
    let up = "../".repeat(2 + remote.name.matches('/').count());
    let target = PathBuf::from(format!("{up}blobs/{}", remote.etag));
    if fs::read_link(&path).is_ok_and(|found| found == target) {
        return Ok(());
    }
    create_parent(&path)?;
    let _absent = fs::remove_file(&path);
    std::os::unix::fs::symlink(target, path)
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

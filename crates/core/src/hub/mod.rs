//! Finding a model by its name: on disk, in the caches, or at the Hugging Face hub.

mod cache;
mod choose;
mod client;
pub mod conversions;
pub mod inventory;
pub mod name;
mod preview;
mod rate_limit;
pub mod spelling;

use std::fs;
use std::path::{Path, PathBuf};

use self::cache::{Repository, create_parent, files_under};
use self::choose::{Choice, choose};
use self::client::{Client, Remote};
use self::name::{Error, Network, Watcher, user_cache, variable};
use crate::model::{check_family, mtp_files, target_format};
use crate::system::terminal::size;
use crate::vision::mmproj_files;

/// A smaller file is not worth a request for its header alone.
const PREVIEW_BYTES: u64 = 8 << 20;

/// Where cached prompts go unless `--cache-dir` names a place.
pub fn prompt_folder() -> Result<PathBuf, Error> {
    Ok(conversions::folder()?.join("prompts"))
}

struct Hub {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
}

impl Hub {
    pub fn from_environment() -> Result<Self, Error> {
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
            offline: variable("HF_HUB_OFFLINE").is_some_and(set),
        })
    }

    /// The model's first GGUF file, or its folder.
    pub fn fetch(&self, name: &str, quant: Option<&str>, network: Network, watcher: Watcher) -> Result<PathBuf, Error> {
        let repository = Repository::new(&self.cache, name);
        let network = if self.offline { Network::Never } else { network };
        let mut found = repository.find(quant);
        let is_stand_in = found.take_if(|found| found.is_doubtful && found.path.is_file()).is_some();
        match (found, network) {
            (_, Network::Always) | (None, Network::IfMissing) => self.download(&repository, quant, watcher),
            // Another revision is second best.
            (Some(found), Network::IfMissing) if repository.main().is_none() => {
                match self.download(&repository, quant, watcher) {
                    Err(Error::Hub(_) | Error::Limited(_) | Error::Io { .. }) => Ok(found.path),
                    downloaded => downloaded,
                }
            }
            (Some(found), _) if !found.is_doubtful => Ok(found.path),
            (Some(found), _) => {
                // It may be all there is, so a model that ran without the network goes on doing so.
                let completed = network == Network::IfMissing
                    && match self.complete(&repository, &found.path, watcher) {
                        Ok(()) => true,
                        Err(Error::Hub(_) | Error::Limited(_) | Error::Io { .. }) => false,
                        Err(error) => return Err(error),
                    };
                if !completed {
                    let problem = "and the hub cannot be asked for one";
                    tracing::warn!("the cache has no generation config or chat template for {name}, {problem}");
                }
                Ok(found.path)
            }
            (None, Network::Never) => {
                let problem = format!("{name} is not whole in {}", self.cache.display());
                let advice = if is_stand_in { "; to run the UD- variant that is there, name it in full" } else { "" };
                Err(Error::Hub(format!("{problem}, and --offline or HF_HUB_OFFLINE forbids a download{advice}")))
            }
        }
    }

    fn client<'a>(&'a self, name: &'a str, watcher: Watcher<'a>) -> Result<Client<'a>, Error> {
        Client::new(&self.endpoint, self.token.as_deref(), name, watcher)
    }

    /// Fetches what a folder lacks of its own revision, which `main` may have left.
    fn complete(&self, repository: &Repository, snapshot: &Path, watcher: Watcher) -> Result<(), Error> {
        let client = self.client(&repository.name, watcher)?;
        let commit = snapshot.file_name().unwrap_or_default().to_string_lossy();
        let mut listing = client.list("main")?;
        if listing.commit != commit {
            listing = client.list(&commit)?;
        }
        if let Ok(Choice::Folder(mut files)) = choose(&listing.files, None) {
            files.retain(|file| !snapshot.join(file).exists());
            self.transfer(repository, &client, &commit, &files)?;
        }
        repository.set_listing(&commit, &listing.files)
    }

    /// The repository's mmproj file for this model, if it has one.
    pub fn fetch_mmproj(
        &self,
        name: &str,
        model: &str,
        network: Network,
        watcher: Watcher,
    ) -> Result<Option<PathBuf>, Error> {
        let repository = Repository::new(&self.cache, name);
        let best = |files| mmproj_files(files, model).into_iter().next();
        let cached = repository.snapshots().find_map(|snapshot| Some(snapshot.join(best(files_under(&snapshot))?)));
        if cached.is_some() || self.offline || network == Network::Never {
            return Ok(cached);
        }
        let client = self.client(name, watcher)?;
        let listing = client.list("main")?;
        let Some(file) = best(listing.files) else { return Ok(None) };
        let snapshot = self.transfer(&repository, &client, &listing.commit, std::slice::from_ref(&file))?;
        Ok(Some(snapshot.join(file)))
    }

    /// Fetches the repository's MTP file into the snapshot that has this model. The hub is only asked if that snapshot's
    /// list of files is unknown or names one.
    pub fn fetch_mtp(&self, name: &str, model: &Path, network: Network, watcher: Watcher) -> Result<(), Error> {
        let repository = Repository::new(&self.cache, name);
        let Some(snapshot) = repository.snapshots().find(|snapshot| model.starts_with(snapshot)) else { return Ok(()) };
        if self.offline || network == Network::Never {
            return Ok(());
        }
        let commit = snapshot.file_name().unwrap_or_default().to_string_lossy();
        let client = self.client(name, watcher)?;
        if repository.listed(&commit).is_none() {
            repository.set_listing(&commit, &client.list(&commit)?.files)?;
        }
        let files = repository.listed(&commit).unwrap_or_default();
        let mut best = mtp_files(files, &model.file_name().unwrap_or_default().to_string_lossy());
        best.truncate(1);
        self.transfer(&repository, &client, &commit, &best).map(drop)
    }

    fn download(&self, repository: &Repository, quant: Option<&str>, watcher: Watcher) -> Result<PathBuf, Error> {
        let name = &repository.name;
        let client = self.client(name, watcher)?;
        let listing = client.list("main")?;
        let choice = choose(&listing.files, quant).map_err(|problem| Error::Name(format!("{name} {problem}")))?;
        if let (Choice::Folder(_), Some(quant)) = (&choice, quant) {
            target_format(&quant.to_uppercase())?;
        }
        let (Choice::Gguf(files) | Choice::Folder(files)) = &choice;
        let commit = &listing.commit;
        let remotes = self.describe(repository, &client, commit, files)?;
        let is_small = |remote: &&Remote| remote.size_bytes < PREVIEW_BYTES || !is_weights(&remote.name);
        let (small, large): (Vec<_>, Vec<_>) = remotes.iter().partition(is_small);
        store(repository, &client, commit, &small)?;
        let first = matches!(choice, Choice::Gguf(_)).then(|| files[0].as_str());
        if !large.is_empty() {
            preview::check(&client, &remotes, first, |remote| repository.blob(&remote.etag))?;
        }
        store(repository, &client, commit, &large)?;
        repository.set_listing(commit, &listing.files)?;
        repository.set_main(commit)?;
        Ok(first.map_or(repository.snapshot(commit), |first| repository.snapshot(commit).join(first)))
    }

    /// Returns the snapshot that now has these files.
    fn transfer(
        &self,
        repository: &Repository,
        client: &Client,
        commit: &str,
        files: &[String],
    ) -> Result<PathBuf, Error> {
        let remotes = self.describe(repository, client, commit, files)?;
        store(repository, client, commit, &Vec::from_iter(&remotes))?;
        Ok(repository.snapshot(commit))
    }

    /// Fails if the disk has no room for these files.
    fn describe(
        &self,
        repository: &Repository,
        client: &Client,
        commit: &str,
        files: &[String],
    ) -> Result<Vec<Remote>, Error> {
        let remotes = files.iter().map(|file| client.describe(commit, file)).collect::<Result<Vec<_>, _>>()?;
        self.check_room(repository, &remotes)?;
        Ok(remotes)
    }

    fn check_room(&self, repository: &Repository, remotes: &[Remote]) -> Result<(), Error> {
        let length = |path| fs::metadata(path).map_or(0, |found| found.len());
        let present = |etag| length(repository.blob(etag)).max(length(repository.partial(etag)));
        let needed_bytes = remotes.iter().map(|remote| remote.size_bytes.saturating_sub(present(&remote.etag))).sum();
        match free_bytes(&self.cache) {
            Some(free_bytes) if free_bytes < needed_bytes => Err(Error::Hub(format!(
                "{} needs {} more in {}, but only {} is free; make room, or set HF_HOME to a folder on another disk",
                repository.name,
                size(needed_bytes),
                self.cache.display(),
                size(free_bytes),
            ))),
            _ => Ok(()),
        }
    }
}

fn is_weights(file: &str) -> bool {
    file.ends_with(".gguf") || file.ends_with(".safetensors")
}

/// Downloads or verifies each file, and links it into the snapshot.
fn store(repository: &Repository, client: &Client, commit: &str, remotes: &[&Remote]) -> Result<(), Error> {
    let total_bytes = remotes.iter().map(|remote| remote.size_bytes).sum();
    let mut earlier_bytes = 0;
    for remote in remotes {
        let report = |stage: &str, bytes| client.report(stage, earlier_bytes + bytes, total_bytes);
        let blob = repository.blob(&remote.etag);
        let partial = repository.partial(&remote.etag);
        let _held = repository.lock(&remote.etag, || report("downloading", 0))?;
        if !remote.matches(&blob, &mut |bytes| report("verifying", bytes))? {
            create_parent(&blob).map_err(Error::at(&blob))?;
            client.download(remote, &partial, &mut |bytes| report("downloading", bytes))?;
            fs::rename(&partial, &blob).map_err(Error::at(&blob))?;
        }
        repository.link(commit, &remote.name, &remote.etag)?;
        earlier_bytes += remote.size_bytes;
        // Better now than after the headers of a hundred shards.
        if remote.name == "config.json" {
            check_family(&repository.snapshot(commit))?;
        }
    }
    Ok(())
}

/// On the disk that holds the folder, or would. Some network file systems report no size at all.
fn free_bytes(folder: &Path) -> Option<u64> {
    let disk = folder.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

//! The models that are kept on disk: downloads in the hub's cache, and Strata's own conversions.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::cache::{Repository, children, files_under};
use super::choose::quants;
use super::conversions::{self, Name};
use super::name::Error;
use super::{Hub, free_bytes};

pub struct Entry {
    /// As `--model` takes it.
    pub name: String,
    /// The first GGUF file, or the folder. `None` for what an interrupted download or conversion left.
    pub path: Option<PathBuf>,
    pub bytes: u64,
    pub modified: SystemTime,
    files: BTreeSet<PathBuf>,
}

impl Entry {
    fn new(name: String, path: Option<PathBuf>, files: impl IntoIterator<Item = PathBuf>) -> Self {
        let files = BTreeSet::from_iter(files);
        let found: Vec<_> = files.iter().filter_map(|file| fs::metadata(file).ok()).collect();
        let modified = found.iter().filter_map(|file| file.modified().ok()).max().unwrap_or(SystemTime::UNIX_EPOCH);
        Self { name, path, bytes: found.iter().map(fs::Metadata::len).sum(), modified, files }
    }
}

/// Where downloads go, and how many bytes are free there.
pub fn room() -> Result<(PathBuf, Option<u64>), Error> {
    let cache = Hub::from_environment()?.cache;
    Ok((cache.clone(), free_bytes(&cache)))
}

/// Sorted by name. Other programs share the hub's cache, so not all of these are models that Strata can run.
pub fn list() -> Result<Vec<Entry>, Error> {
    let mut entries = converted()?;
    entries.extend(Repository::all(&Hub::from_environment()?.cache).iter().flat_map(downloaded));
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

/// The conversion of this name, if the originals that it was made from are gone.
pub(super) fn lone_conversion(name: &str) -> Result<Option<PathBuf>, Error> {
    let Some((model, _)) = name.split_once(':') else { return Ok(None) };
    if Repository::new(&Hub::from_environment()?.cache, model).root.exists() {
        return Ok(None);
    }
    // Without a home folder there are none.
    let mut conversions = converted().unwrap_or_default().into_iter();
    Ok(conversions
        .find(|entry| entry.name.eq_ignore_ascii_case(name) && entry.path.is_some())
        .and_then(|entry| entry.path))
}

/// What `strata rm` is about to delete.
pub struct Removal {
    pub downloads: Vec<Entry>,
    pub conversions: Vec<Entry>,
    /// Of the downloads.
    paths: Vec<PathBuf>,
}

impl Removal {
    /// Returns the bytes that this frees.
    pub fn carry_out(self) -> Result<u64, Error> {
        let conversions = self.conversions.iter().flat_map(|entry| &entry.files);
        conversions.chain(&self.paths).map(|path| delete(path).map_err(Error::at(path))).sum()
    }
}

/// Of one quant, or without a `:QUANT` of all of a repository.
pub fn removal(name: &str) -> Result<Removal, Error> {
    let model = name.split_once(':').map_or(name, |(model, _)| model);
    let meant = |entry: &Entry| {
        entry.name.eq_ignore_ascii_case(name) || entry.name.split_once(':').is_some_and(|(model, _)| model == name)
    };
    let conversions = Vec::from_iter(converted()?.into_iter().filter(meant));
    let mut paths = Vec::new();
    let repository = Repository::all(&Hub::from_environment()?.cache).into_iter().find(|found| found.name == model);
    let mut downloads = Vec::from_iter(repository.iter().flat_map(downloaded));
    downloads.retain(|entry| model == name || meant(entry));
    match repository {
        Some(repository) if repository.is_being_written() => {
            return Err(Error::Name(format!("{model} is being downloaded; end that first")));
        }
        Some(repository) if model == name => paths.push(repository.root),
        Some(repository) => {
            let root = repository.root.canonicalize().map_err(Error::at(&repository.root))?;
            for file in downloads.iter().flat_map(|entry| entry.files.clone()) {
                paths.extend(fs::canonicalize(&file).ok().filter(|blob| file.is_symlink() && blob.starts_with(&root)));
                paths.push(file);
            }
        }
        None => {}
    }
    if paths.is_empty() && conversions.is_empty() {
        let near = super::spelling::suggestions(name);
        return Err(Error::Name(format!("{name} is not in the cache; `strata list` shows what is{near}")));
    }
    Ok(Removal { downloads, conversions, paths })
}

fn converted() -> Result<Vec<Entry>, Error> {
    let entry = |file: PathBuf| {
        let Name { label, format, is_whole } = Name::of(&file)?;
        let name = format!("{}:{format}", label.replacen("--", "/", 1));
        Some(Entry::new(name, is_whole.then(|| file.clone()), [file]))
    };
    Ok(children(&conversions::folder()?).filter_map(entry).collect())
}

fn downloaded(repository: &Repository) -> Vec<Entry> {
    let name = &repository.name;
    let quants: BTreeSet<_> = repository.snapshots().flat_map(|snapshot| quants(&files_under(&snapshot))).collect();
    let folder = repository.find(None).filter(|found| found.path.is_dir()).map(|found| (name.clone(), found));
    let files = quants.iter().filter_map(|quant| {
        repository
            .find(Some(quant))
            .filter(|found| found.path.is_file())
            .map(|found| (format!("{name}:{quant}"), found))
    });
    let whole = folder.into_iter().chain(files).map(|(name, found)| Entry::new(name, Some(found.path), found.files));
    let partials = Entry::new(name.clone(), None, repository.partials());
    whole.chain((partials.bytes > 0).then_some(partials)).collect()
}

/// Follows no link.
fn delete(path: &Path) -> std::io::Result<u64> {
    let found = fs::symlink_metadata(path)?;
    if found.is_dir() {
        let bytes = children(path).map(|child| delete(&child)).sum::<Result<_, _>>()?;
        return fs::remove_dir(path).map(|()| bytes);
    }
    fs::remove_file(path).map(|()| if found.is_file() { found.len() } else { 0 })
}

//! From what a user calls a model to its files: a `.gguf` file, a Hugging Face folder, or `owner/repo`. The last two
//! may end in `:QUANT`.

use std::fs;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::{Hub, conversions, inventory, spelling};
use crate::model::{MtpSource, find_mtp};
use crate::protocol::engine::{Progress, Quantize};
use crate::store::Header;

/// Hears of a download's progress, and may break it off.
pub type Watcher<'a> = &'a mut dyn FnMut(Progress) -> ControlFlow<()>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: std::io::Error },
    #[error("{0}")]
    Name(String),
    #[error("{0}")]
    Hub(String),
    /// For longer than is worth waiting, so nothing tries again.
    #[error("{0}")]
    Limited(String),
    #[error(transparent)]
    Model(#[from] crate::store::Error),
    #[error("the download was cancelled")]
    Cancelled,
}

impl Error {
    pub(super) fn at(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::Io { path: path.into(), source }
    }
}

/// When the hub is asked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Network {
    Never,
    IfMissing,
    /// For the latest revision, and for checksums to verify the cached files with.
    Always,
}

/// A model whose files are on this machine.
#[derive(Debug, Clone, PartialEq)]
pub struct Located {
    /// A GGUF file or a Hugging Face folder.
    pub path: PathBuf,
    pub quantize: Option<Quantize>,
    /// Changes when one of the files does.
    stamp: String,
}

#[derive(Debug, PartialEq)]
enum Source<'a> {
    Local(&'a Path),
    Repository(&'a str),
}

pub fn locate(name: &str, network: Network, watcher: Watcher) -> Result<Located, Error> {
    let (source, quant) = parse(name, Path::exists);
    let (path, label, source) = match source {
        Source::Repository(repository) => {
            if network != Network::Always
                && let Some(path) = inventory::lone_conversion(name)?
            {
                let stamp = stamp(&path).map_err(Error::at(&path))?;
                return Ok(Located { path, quantize: None, stamp });
            }
            let path = Hub::from_environment()?.fetch(repository, quant, network, watcher);
            let path = path.map_err(|error| match error {
                Error::Hub(problem) => Error::Hub(problem + &spelling::suggestions(repository)),
                other => other,
            })?;
            (path, repository.replace('/', "--"), repository.into())
        }
        Source::Local(path) => {
            fs::metadata(path).map_err(|error| {
                let forms = "a model is a .gguf file, a Hugging Face folder, or owner/repo[:QUANT]";
                let near = spelling::suggestions(name);
                Error::Name(format!("cannot open the model {}: {error}; {forms}{near}", path.display()))
            })?;
            if !path.is_dir() && quant.is_some() {
                return Err(Error::Name(format!("{name}: a GGUF file runs as it is stored, so leave out the :QUANT")));
            }
            let path = std::path::absolute(path).map_err(Error::at(path))?;
            let label = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let source = path.canonicalize().map_err(Error::at(&path))?.to_string_lossy().into_owned();
            (path, label, source)
        }
    };
    let stamp = stamp(&path).map_err(Error::at(&path))?;
    let quantize = match quant {
        Some(quant) if path.is_dir() => {
            let format = quant.to_uppercase();
            let file = conversions::folder()?.join(format!("{label}-{stamp}-{format}.gguf"));
            Some(Quantize { file, format, source })
        }
        _ => None,
    };
    Ok(Located { path, quantize, stamp })
}

/// The vision encoder of the model that was located at `path`, whose embeddings have `hidden` values.
pub fn locate_encoder(
    name: &str,
    path: &Path,
    hidden: usize,
    network: Network,
    watcher: Watcher,
) -> Result<Option<PathBuf>, Error> {
    match (crate::vision::find_encoder(path, hidden), parse(name, Path::exists).0) {
        (None, Source::Repository(repository)) if path.is_file() => {
            let file = path.file_name().unwrap_or_default().to_string_lossy();
            Hub::from_environment()?.fetch_mmproj(repository, &file, network, watcher)
        }
        (found, _) => Ok(found),
    }
}

/// The MTP layer of the model that was located at `path`. The model runs without, so only a cancel is an error.
pub fn locate_mtp(
    name: &str,
    path: &Path,
    header: &Header,
    network: Network,
    watcher: Watcher,
) -> Result<MtpSource, Error> {
    let found = find_mtp(header, path);
    let (MtpSource::Lacking(advice), Source::Repository(repository)) = (&found, parse(name, Path::exists).0) else {
        return Ok(found);
    };
    match Hub::from_environment()?.fetch_mtp(repository, path, network, watcher) {
        Ok(()) => Ok(find_mtp(header, path)),
        Err(Error::Cancelled) => Err(Error::Cancelled),
        Err(error) => Ok(MtpSource::Lacking(format!("{advice}; none could be fetched: {error}"))),
    }
}

/// A model's name without the folders of this machine.
pub fn without_folders(name: &str) -> &str {
    match parse(name, Path::exists).0 {
        Source::Local(_) => name.trim_end_matches('/').rsplit('/').next().unwrap_or(name),
        Source::Repository(_) => name,
    }
}

/// The same model for a reader whose working folder is not `base`. What is no path stays as it is.
pub fn anchor(name: &str, base: &Path) -> String {
    match parse(name, |path| base.join(path).exists()).0 {
        Source::Local(path) if base.join(path).exists() || spelling::is_path(name) => {
            place(name, base).to_string_lossy().into_owned()
        }
        _ => name.into(),
    }
}

/// A path that starts at `base` or, with a `~`, at the home folder.
pub fn place(path: &str, base: &Path) -> PathBuf {
    match (Path::new(path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}

/// Whether something on disk has this name.
pub(super) fn is_on_disk(name: &str) -> bool {
    matches!(parse(name, Path::exists).0, Source::Local(path) if path.exists())
}

/// What exists on disk wins over a repository of the same name.
fn parse(name: &str, exists: impl Fn(&Path) -> bool) -> (Source<'_>, Option<&str>) {
    let word = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let (model, quant) = match name.rsplit_once(':') {
        Some((model, quant)) if word(quant) && !exists(Path::new(name)) => (model, Some(quant)),
        _ => (name, None),
    };
    let repository = model.split_once('/').is_some_and(|(owner, repository)| word(owner) && word(repository));
    if repository && !model.ends_with(".gguf") && !exists(Path::new(model)) {
        (Source::Repository(model), quant)
    } else {
        (Source::Local(Path::new(model)), quant)
    }
}

/// A digest of the names, sizes and times of the files that make up the model.
fn stamp(path: &Path) -> std::io::Result<String> {
    let mut files = vec![path.to_owned()];
    if path.is_dir() {
        files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>()?;
        files
            .retain(|file| ["json", "jinja", "safetensors"].iter().any(|kind| file.extension() == Some(kind.as_ref())));
        files.sort();
    }
    let mut digest = Sha256::new();
    for file in files {
        let found = fs::metadata(&file)?;
        digest.update(format!("{:?} {} {}.{}\n", file.file_name(), found.len(), found.mtime(), found.mtime_nsec()));
    }
    Ok(format!("{:.12x}", digest.finalize()))
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn user_cache() -> Result<PathBuf, Error> {
    let folder = crate::system::user_folder("XDG_CACHE_HOME", ".cache");
    folder.ok_or_else(|| Error::Name("there is no folder for downloaded models; set HOME or XDG_CACHE_HOME".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_told_apart() {
        let local = |path| Source::Local(Path::new(path));
        let exists = |path: &Path| ["models/tiny", "odd:name"].iter().any(|known| path == Path::new(known));
        for (name, expected) in [
            ("owner/repo", (Source::Repository("owner/repo"), None)),
            ("owner/repo-3.1:UD-Q4_K_XL", (Source::Repository("owner/repo-3.1"), Some("UD-Q4_K_XL"))),
            ("models/tiny:q8_0", (local("models/tiny"), Some("q8_0"))),
            ("models/missing.gguf", (local("models/missing.gguf"), None)),
            ("./missing", (local("./missing"), None)),
            ("../missing", (local("../missing"), None)),
            ("/models/a:b/m.gguf", (local("/models/a:b/m.gguf"), None)),
            ("odd:name", (local("odd:name"), None)),
            ("a/b/c", (local("a/b/c"), None)),
        ] {
            assert_eq!(parse(name, exists), expected, "{name}");
        }
    }

    #[test]
    fn no_repository_or_quant_can_name_a_place_outside_the_cache() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let name: String =
                (0..random.usize(..8)).map(|_| random.choice(["a", "/", ".", ":", "é"]).unwrap()).collect();
            let (source, quant) = parse(&name, |_| false);
            assert!(quant.is_none_or(|quant| !quant.contains('/')), "{name}");
            if let Source::Repository(repository) = source {
                assert_eq!(repository.split('/').filter(|part| part.starts_with('a')).count(), 2, "{name}");
            }
        }
    }
}

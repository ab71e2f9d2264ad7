//! Finds out whether a model can run before its weights are downloaded.
//!
//! Each file that is yet to come is stood in for by one of the same length that holds only its header, so the checks
//! are the very ones of a load.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use super::cache::create_parent;
use super::client::{Client, Remote};
use super::name::Error;
use crate::model;
use crate::store::{self, gguf, safetensors};

/// `blob` gives the place of a file in the cache, and `first` is the first GGUF file, if the model is not a folder.
/// What keeps the headers from being seen is left for the download to report.
pub fn check(
    client: &Client,
    remotes: &[Remote],
    first: Option<&str>,
    blob: impl Fn(&Remote) -> PathBuf,
) -> Result<(), Error> {
    let Ok(folder) = tempfile::tempdir() else { return Ok(()) };
    let refusal = |error: store::Error| {
        let problem = error.to_string().replace(&*folder.path().to_string_lossy(), client.repository);
        Error::Name(format!("{} cannot run, so it was not downloaded: {problem}", client.repository))
    };
    for remote in remotes {
        client.report("checking the model's header", 0, 0)?;
        let path = folder.path().join(&remote.name);
        let blob = blob(remote);
        let made = match create_parent(&path) {
            Ok(()) if blob.exists() => symlink(blob, &path).map_err(Error::at(&path)),
            Ok(()) => stand_in(client, remote, &path),
            Err(error) => Err(Error::at(&path)(error)),
        };
        match made {
            Ok(()) => {}
            Err(Error::Model(store::Error::Io { .. }) | Error::Io { .. } | Error::Hub(_)) => return Ok(()),
            Err(Error::Model(error)) => return Err(refusal(error)),
            Err(error) => return Err(error),
        }
    }
    let path = first.map_or(folder.path().into(), |first| folder.path().join(first));
    model::open_runnable(&path).map(drop).map_err(refusal)
}

fn stand_in(client: &Client, remote: &Remote, path: &Path) -> Result<(), Error> {
    let file = File::create(path).map_err(Error::at(path))?;
    file.set_len(remote.size_bytes).map_err(Error::at(path))?;
    let copying_from = |offset| Ok::<_, Error>(Copying { from: client.open(remote, offset)?, to: &file, offset });
    if remote.name.ends_with(".gguf") {
        return Ok(gguf::read_header_from(path, copying_from(0)?)?);
    }
    for range in safetensors::read_header_from(path, copying_from(0)?)? {
        let mut constants = copying_from(range.start)?.take(range.end - range.start);
        io::copy(&mut constants, &mut io::sink()).map_err(Error::at(path))?;
    }
    Ok(())
}

/// Writes what is read from a download to its place in a file.
struct Copying<'a, R> {
    from: R,
    to: &'a File,
    offset: u64,
}

impl<R: Read> Read for Copying<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A connection that breaks says nothing about the file.
        let count = self.from.read(buffer).map_err(io::Error::other)?;
        self.to.write_all_at(&buffer[..count], self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

//! The folder of cached prompts. A file holds one page or snapshot, is named by its key, and is dated by its rank.
//!
//! Its bytes are the magic, the version and the contents' CRC-32 as little-endian u32, the key, and the contents.
//! Several programs may use the folder at once. Files with other names are never touched.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::OFlags;
use rustix::process::geteuid;

use crate::protocol::admin::CachedPrompts;

const MAGIC: &[u8; 8] = b"STRATAKV";
const VERSION: u32 = 1;
const EXTENSION: &str = ".kv";
pub(crate) const HEADER_BYTES: usize = 48;

/// A digest of all that decides a file's contents.
pub(crate) type Key = [u8; 32];

#[derive(Clone)]
pub struct PromptFolder(PathBuf);

pub(crate) struct Entry {
    pub key: Key,
    pub bytes: u64,
    pub modified: SystemTime,
}

impl PromptFolder {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn summary(&self) -> io::Result<CachedPrompts> {
        let entries = self.list()?;
        let bytes = entries.iter().map(|entry| entry.bytes).sum();
        Ok(CachedPrompts { folder: self.0.display().to_string(), files: entries.len(), bytes })
    }

    /// Returns what it held.
    pub fn clear(&self) -> io::Result<CachedPrompts> {
        let summary = self.summary()?;
        for entry in self.list()? {
            self.remove(entry.key)?;
        }
        Ok(summary)
    }

    pub(crate) fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)
    }

    pub(crate) fn list(&self) -> io::Result<Vec<Entry>> {
        let files = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            files => files?,
        };
        let mut entries = Vec::new();
        for file in files {
            let file = file?;
            // Another program may have removed it since.
            if let Some(key) = file.file_name().to_str().and_then(key_of)
                && let Ok(found) = file.metadata()
                && !found.is_dir()
            {
                entries.push(Entry { key, bytes: found.len(), modified: found.modified()? });
            }
        }
        Ok(entries)
    }

    pub(crate) fn contains(&self, key: Key) -> bool {
        self.file(key).exists()
    }

    /// Fails unless the file is whole, is this user's, and has this key and length.
    pub(crate) fn read(&self, key: Key, contents: &mut [u8]) -> io::Result<()> {
        let mut file = self.open(key)?;
        let found = file.metadata()?;
        if found.uid() != geteuid().as_raw() || found.len() != (HEADER_BYTES + contents.len()) as u64 {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut stored = [0; HEADER_BYTES];
        file.read_exact(&mut stored)?;
        file.read_exact(contents)?;
        if header(key, contents) != stored {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok(())
    }

    /// A write that is cut short leaves a file that `read` refuses, so it needs neither a draft nor a sync.
    pub(crate) fn write(&self, key: Key, contents: &[u8], modified: SystemTime) -> io::Result<()> {
        self.remove(key)?;
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(self.file(key))?;
        file.write_all(&header(key, contents))?;
        file.write_all(contents)?;
        file.set_modified(modified)
    }

    pub(crate) fn touch(&self, key: Key, modified: SystemTime) -> io::Result<()> {
        self.open(key)?.set_modified(modified)
    }

    pub(crate) fn remove(&self, key: Key) -> io::Result<()> {
        match fs::remove_file(self.file(key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// Follows no link, and waits for no pipe.
    fn open(&self, key: Key) -> io::Result<File> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
        OpenOptions::new().read(true).custom_flags(flags.bits() as i32).open(self.file(key))
    }

    fn file(&self, key: Key) -> PathBuf {
        self.0.join(hex::encode(key) + EXTENSION)
    }
}

fn key_of(name: &str) -> Option<Key> {
    hex::FromHex::from_hex(name.strip_suffix(EXTENSION)?).ok()
}

fn header(key: Key, contents: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &crc32fast::hash(contents).to_le_bytes(), &key].concat()
}

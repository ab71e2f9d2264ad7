//! The folder in which a user's daemons keep their sockets and locks.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

/// The system unit's folder.
const SYSTEM: &str = "/run/strata";

/// In order of preference. The second lets a daemon that a service started meet one from a login shell.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let user = geteuid().as_raw();
    let chosen = std::env::var_os("XDG_RUNTIME_DIR").map(|folder| Path::new(&folder).join("strata"));
    let usual = [format!("/run/user/{user}/strata"), format!("/tmp/strata-{user}")];
    chosen.filter(|folder| folder.is_absolute()).into_iter().chain(usual.map(PathBuf::from))
}

/// Anyone can create a name in /tmp, so a folder counts only if this user alone can write to it.
fn is_ours(folder: &Path) -> bool {
    fs::symlink_metadata(folder)
        .is_ok_and(|found| found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0)
}

/// This user's folder, created if need be.
pub fn folder() -> io::Result<PathBuf> {
    let usable = |folder: &PathBuf| DirBuilder::new().mode(0o700).create(folder).is_ok() || is_ours(folder);
    candidates().find(usable).ok_or_else(|| {
        io::Error::other("there is no folder for sockets and locks; set XDG_RUNTIME_DIR to one that only you can write")
    })
}

/// Where a daemon that this user may talk to could have its socket.
pub fn search_path() -> Vec<PathBuf> {
    let mut folders: Vec<_> = candidates().filter(|folder| is_ours(folder)).chain([SYSTEM.into()]).collect();
    folders.sort();
    folders.dedup();
    folders
}

pub fn socket_name(port: u16) -> String {
    format!("stratad-{port}.sock")
}

//! Each engine's claim on memory: a file with its budget, which it keeps locked for life. The kernel frees a dying
//! process's locks only after its memory, so an unlocked file means that the memory is back.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use strata_core::system::memory::{Promise, resident};

#[derive(Serialize, Deserialize)]
struct Claim {
    budget_bytes: u64,
    daemon_pid: u32,
    engine_pid: Option<u32>,
}

/// The daemon's side: the file exists as long as this does.
pub struct Reservation(PathBuf);

/// An engine of this daemon or of another.
pub enum Neighbour {
    Running {
        pid: u32,
        unused_bytes: u64,
    },
    /// Its memory is about to come back.
    Dying,
}

impl Neighbour {
    pub fn promise(self) -> Option<Promise> {
        match self {
            Self::Running { pid, unused_bytes } => Some(Promise::new(pid, unused_bytes)),
            Self::Dying => None,
        }
    }
}

impl Reservation {
    /// Call this only under the load lock, which keeps others from taking the file for stale before its engine locks it.
    pub fn create(folder: &Path, budget_bytes: u64) -> io::Result<Self> {
        let path = folder.join(format!("engine-{:016x}.lock", fastrand::u64(..)));
        write(&path, &Claim { budget_bytes, daemon_pid: std::process::id(), engine_pid: None })?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn is_held(&self) -> bool {
        is_locked(&self.0)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _already_gone = fs::remove_file(&self.0);
    }
}

/// The engine's side.
pub fn hold_for_life(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    file.lock()?;
    write(path, &Claim { engine_pid: Some(std::process::id()), ..read(path)? })?;
    std::mem::forget(file);
    Ok(())
}

pub fn neighbours(folder: &Path) -> io::Result<Vec<Neighbour>> {
    let held = claims(folder)?.into_iter().filter(|path| is_locked(path));
    Ok(held.map(|path| running(&path).unwrap_or(Neighbour::Dying)).collect())
}

/// Removes the files of engines that are gone. Call this only under the load lock.
pub fn remove_stale(folder: &Path) -> io::Result<()> {
    for path in claims(folder)?.iter().filter(|path| !is_locked(path)) {
        let _already_gone = fs::remove_file(path);
    }
    Ok(())
}

fn claims(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b"engine-") {
            found.push(entry.path());
        }
    }
    Ok(found)
}

fn running(path: &Path) -> Option<Neighbour> {
    let claim = read(path).ok()?;
    let pid = claim.engine_pid?;
    resident(claim.daemon_pid)?;
    Some(Neighbour::Running { pid, unused_bytes: claim.budget_bytes.saturating_sub(resident(pid)?.anonymous) })
}

fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

fn read(path: &Path) -> io::Result<Claim> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn write(path: &Path, claim: &Claim) -> io::Result<()> {
    fs::write(path, serde_json::to_vec(claim)?)
}

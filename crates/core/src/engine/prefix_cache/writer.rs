//! The thread that writes the folder of cached prompts, and keeps it within its budget.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Resource, getrlimit};
use strata_kernels::Arena;

use super::tree::Rank;
use crate::store::prompts::{HEADER_BYTES, Key, PromptFolder};

/// Left free for others: a twentieth of the file system, up to this.
const MAX_RESERVE_BYTES: u64 = 2 << 30;
const POLL: Duration = Duration::from_secs(1);
/// Listing the folder takes no more than this fraction of the time.
const LISTING_DIVISOR: u32 = 20;
/// A file from further ahead was dated by a wrong clock, and would otherwise stay for ever.
const MAX_LEAD: Duration = Duration::from_secs(3600);

pub enum Order {
    /// Its contents are in the backlog.
    Write(Key, Rank),
    Touch(Vec<(Key, Rank)>),
    Remove(Key),
    Clear,
}

#[derive(Default)]
pub struct Shared(Mutex<State>);

#[derive(Default)]
pub struct State {
    pub open_orders: usize,
    pub backlog: HashMap<Key, Arc<Arena>>,
    pub backlog_bytes: usize,
    pub missing: Vec<Key>,
    pub used_bytes: u64,
    pub written_bytes: u64,
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder panics")
    }
}

pub struct Writer {
    folder: PromptFolder,
    max_bytes: u64,
    shared: Arc<Shared>,
    files: Files,
    /// The folder's own time when it was last listed, which moves when anyone adds or removes a file.
    listed: Option<SystemTime>,
    next_listing: Instant,
    has_warned: bool,
}

/// What the folder holds, as far as is known.
#[derive(Default)]
struct Files {
    by_key: HashMap<Key, (SystemTime, u64)>,
    oldest_first: BTreeSet<(SystemTime, Key)>,
    bytes: u64,
}

impl Files {
    fn insert(&mut self, key: Key, modified: SystemTime, bytes: u64) {
        self.remove(key);
        self.by_key.insert(key, (modified, bytes));
        self.oldest_first.insert((modified, key));
        self.bytes += bytes;
    }

    /// Returns its size.
    fn remove(&mut self, key: Key) -> Option<u64> {
        let (modified, bytes) = self.by_key.remove(&key)?;
        self.oldest_first.remove(&(modified, key));
        self.bytes -= bytes;
        Some(bytes)
    }
}

impl Writer {
    pub fn new(folder: PromptFolder, max_bytes: u64, shared: Arc<Shared>) -> Self {
        let files = Files::default();
        Self { folder, max_bytes, shared, files, listed: None, next_listing: Instant::now(), has_warned: false }
    }

    pub fn run(mut self, orders: &Receiver<Order>) {
        let mut order = None;
        loop {
            let has_order = order.is_some();
            self.follow_others();
            if let Some(order) = order {
                self.carry_out(order);
            }
            let mut shared = self.shared.lock();
            shared.used_bytes = self.files.bytes;
            shared.open_orders -= usize::from(has_order);
            drop(shared);
            order = match orders.recv_timeout(POLL) {
                Ok(order) => Some(order),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
        }
    }

    fn carry_out(&mut self, order: Order) {
        match order {
            Order::Write(key, rank) => {
                let Some(contents) = self.shared.lock().backlog.get(&key).cloned() else { return };
                self.write(key, &contents, time(rank));
                let mut shared = self.shared.lock();
                shared.backlog.remove(&key);
                shared.backlog_bytes -= contents.len();
            }
            Order::Touch(files) => {
                for (key, rank) in files {
                    let bytes = self.files.remove(key);
                    if self.folder.touch(key, time(rank)).is_err() {
                        self.shared.lock().missing.push(key);
                    } else if let Some(bytes) = bytes {
                        self.files.insert(key, time(rank), bytes);
                    }
                }
            }
            Order::Remove(key) => self.remove(key),
            Order::Clear => {
                if let Err(error) = self.folder.clear() {
                    self.warn(&error);
                }
                self.files = Files::default();
                self.shared.lock().missing.clear();
            }
        }
    }

    /// Other daemons and `strata cache clear` change the folder too.
    fn follow_others(&mut self) {
        let start = Instant::now();
        let modified = self.folder.path().metadata().and_then(|found| found.modified()).ok();
        if start < self.next_listing || modified == self.listed {
            return;
        }
        self.listed = modified;
        self.files = Files::default();
        let horizon = SystemTime::now() + MAX_LEAD;
        for entry in self.folder.list().unwrap_or_default() {
            let modified = if entry.modified > horizon { SystemTime::UNIX_EPOCH } else { entry.modified };
            self.files.insert(entry.key, modified, entry.bytes);
        }
        self.next_listing = start + LISTING_DIVISOR * start.elapsed();
        self.make_room(0, self.max_bytes, horizon);
    }

    fn write(&mut self, key: Key, contents: &[u8], modified: SystemTime) {
        let bytes = (HEADER_BYTES + contents.len()) as u64;
        // A longer file would end the process with SIGXFSZ.
        let max_file_bytes = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        self.remove(key);
        let mut max_bytes = self.max_bytes.min(self.room_on_disk());
        for _attempt in 0..2 {
            if bytes > max_bytes.min(max_file_bytes) || !self.make_room(bytes, max_bytes, modified) {
                return;
            }
            let Err(error) = self.folder.create().and_then(|()| self.folder.write(key, contents, modified)) else {
                self.files.insert(key, modified, bytes);
                self.shared.lock().written_bytes += bytes;
                return;
            };
            if error.kind() == io::ErrorKind::AlreadyExists {
                return;
            }
            self.warn(&error);
            self.remove(key);
            // A quota shows only in the error. The new file may then take the place of older ones.
            max_bytes = self.files.bytes;
        }
    }

    /// For all of the folder's files.
    fn room_on_disk(&self) -> u64 {
        match rustix::fs::statvfs(self.folder.path()) {
            Ok(disk) if disk.f_blocks > 0 => {
                let reserve = (disk.f_blocks * disk.f_frsize / 20).min(MAX_RESERVE_BYTES);
                (self.files.bytes + disk.f_bavail * disk.f_frsize).saturating_sub(reserve)
            }
            _ => u64::MAX,
        }
    }

    /// Removes only files that are older than the newcomer, so a conversation's tail never displaces its start.
    fn make_room(&mut self, bytes: u64, max_bytes: u64, modified: SystemTime) -> bool {
        while self.files.bytes + bytes > max_bytes {
            match self.files.oldest_first.first() {
                Some(&(oldest, key)) if oldest <= modified => self.remove(key),
                _ => return false,
            }
        }
        true
    }

    fn remove(&mut self, key: Key) {
        self.files.remove(key);
        if let Err(error) = self.folder.remove(key) {
            self.warn(&error);
        }
    }

    fn warn(&mut self, error: &io::Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("fewer prompts are kept in {}: {error}", self.folder.path().display());
        }
    }
}

fn time(rank: Rank) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(rank)
}

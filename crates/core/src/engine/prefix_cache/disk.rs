//! The lowest tier, as the engine's thread sees it. That thread reads, and another does all that changes the folder.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use strata_kernels::Arena;

use super::tree::Rank;
use super::writer::{Order, Shared, Writer};
use crate::protocol::engine::TierUse;
use crate::store::prompts::{Key, PromptFolder};

/// Copies that wait for the writer: as many as keep it busy, and the most before evicted pages are lost.
const BACKLOG_BYTES: usize = 32 << 20;
const MAX_BACKLOG_BYTES: usize = 256 << 20;
/// Each step of an agent outdates its snapshots, so saving them all would wear an SSD out. This is their ration.
const SNAPSHOT_BYTES_PER_SECOND: f64 = (2 << 20) as f64;
const SNAPSHOT_BURST: Duration = Duration::from_secs(256);
/// What reading is taken to achieve, with the weight of a second's measurements.
const USUAL_BYTES_PER_SECOND: f64 = 500e6;
/// Measurements fade, so that a disk that was slow once is tried again.
const HALF_LIFE_SECONDS: f64 = 300.0;

pub struct Disk {
    folder: PromptFolder,
    max_bytes: u64,
    orders: Sender<Order>,
    shared: Arc<Shared>,
    /// When the snapshots written so far will have been paid for. `None` once there is no ration.
    rationed_until: Option<Instant>,
    /// Snapshots that become the first to go, once a later one is written.
    superseded: Vec<(Key, Rank)>,
    reads: Reads,
}

#[derive(Clone, Copy)]
struct Reads {
    bytes: f64,
    seconds: f64,
    as_of: Instant,
}

impl Reads {
    fn faded(self) -> Self {
        let factor = 0.5f64.powf(self.as_of.elapsed().as_secs_f64() / HALF_LIFE_SECONDS);
        Self { bytes: self.bytes * factor, seconds: self.seconds * factor, as_of: Instant::now() }
    }
}

impl Disk {
    pub fn open(folder: PromptFolder, max_bytes: u64) -> io::Result<Self> {
        folder.create()?;
        rustix::fs::access(folder.path(), rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK)?;
        let (orders, queue) = mpsc::channel();
        let shared = Arc::new(Shared::default());
        let writer = Writer::new(folder.clone(), max_bytes, shared.clone());
        std::thread::Builder::new().name("prompts".into()).spawn(move || writer.run(&queue))?;
        let now = Instant::now();
        let reads = Reads { bytes: 0.0, seconds: 0.0, as_of: now };
        Ok(Self { folder, max_bytes, orders, shared, rationed_until: Some(now), superseded: Vec::new(), reads })
    }

    pub fn usage(&self) -> TierUse {
        TierUse { bytes: self.shared.lock().used_bytes, max_bytes: self.max_bytes }
    }

    pub fn written_bytes(&self) -> u64 {
        self.shared.lock().written_bytes
    }

    pub fn contains(&self, key: Key) -> bool {
        let is_waiting = self.shared.lock().backlog.contains_key(&key);
        is_waiting || self.folder.contains(key)
    }

    /// False if the file is gone, or is not what it should be and so goes.
    pub fn read(&mut self, key: Key, contents: &mut [u8]) -> bool {
        let waiting = self.shared.lock().backlog.get(&key).cloned();
        if let Some(waiting) = waiting {
            contents.copy_from_slice(&waiting);
            return true;
        }
        self.reads = self.reads.faded();
        if let Err(error) = self.folder.read(key, contents) {
            if error.kind() != ErrorKind::NotFound {
                tracing::warn!("dropped a damaged file of {}: {error}", self.folder.path().display());
                self.remove(key);
            }
            return false;
        }
        self.reads.bytes += contents.len() as f64;
        self.reads.seconds += self.reads.as_of.elapsed().as_secs_f64();
        true
    }

    /// An estimate.
    pub fn read_seconds(&self, bytes: usize) -> f64 {
        let reads = self.reads.faded();
        bytes as f64 * (reads.seconds + 1.0) / (reads.bytes + USUAL_BYTES_PER_SECOND)
    }

    pub fn is_writing(&self) -> bool {
        self.shared.lock().open_orders > 0
    }

    pub fn has_room(&self) -> bool {
        self.shared.lock().backlog_bytes < BACKLOG_BYTES
    }

    pub fn is_overrun(&self) -> bool {
        self.shared.lock().backlog_bytes >= MAX_BACKLOG_BYTES
    }

    pub fn write(&self, key: Key, contents: Arc<Arena>, rank: Rank) {
        let len = contents.len();
        let mut shared = self.shared.lock();
        if shared.backlog.insert(key, contents).is_none() {
            shared.backlog_bytes += len;
        }
        drop(shared);
        self.order(Order::Write(key, rank));
    }

    pub fn takes_snapshots(&self) -> bool {
        self.rationed_until.is_none_or(|until| until <= Instant::now() + SNAPSHOT_BURST)
    }

    pub fn lift_ration(&mut self) {
        self.rationed_until = None;
    }

    pub fn write_snapshot(&mut self, key: Key, contents: Arc<Arena>, rank: Rank) {
        if let Some(until) = &mut self.rationed_until {
            let cost = Duration::from_secs_f64(contents.len() as f64 / SNAPSHOT_BYTES_PER_SECOND);
            *until = (Instant::now().max(*until) + cost).min(Instant::now() + SNAPSHOT_BURST + cost);
        }
        // First, so that they make the room for it.
        let superseded = std::mem::take(&mut self.superseded);
        self.touch(superseded);
        self.write(key, contents, rank);
    }

    pub fn supersede(&mut self, key: Key, rank: Rank) {
        self.superseded.push((key, rank));
    }

    /// Gives files new ranks. Those that are not there come back from `take_missing`.
    pub fn touch(&self, files: Vec<(Key, Rank)>) {
        self.order(Order::Touch(files));
    }

    pub fn take_missing(&self) -> Vec<Key> {
        std::mem::take(&mut self.shared.lock().missing)
    }

    pub fn remove(&self, key: Key) {
        self.order(Order::Remove(key));
    }

    pub fn clear(&self) {
        self.order(Order::Clear);
    }

    fn order(&self, order: Order) {
        self.shared.lock().open_orders += 1;
        self.orders.send(order).expect("the writer lives as long as this sender");
    }
}

//! The requests that one model has, from their arrival to their end. While it has any, it is not unloaded for another.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use tokio::sync::{OwnedRwLockReadGuard, RwLock, RwLockWriteGuard};

#[derive(Default)]
pub struct Traffic {
    /// It is fair, so a model that closes it waits only for the requests that came before.
    gate: Arc<RwLock<()>>,
    counts: Mutex<Counts>,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub places: usize,
    /// Those of them that wait for the model's next turn.
    pub at_gate: usize,
    pub last_use: Option<Instant>,
}

/// One of the `--parallel` + `--max-queue` places, given back by `Drop`.
pub struct Place {
    traffic: Arc<Traffic>,
    pass: Option<OwnedRwLockReadGuard<()>>,
}

impl Traffic {
    /// `None` at once if all places are taken.
    pub async fn enter(self: &Arc<Self>, limit: usize) -> Option<Place> {
        {
            let mut counts = self.lock();
            if counts.places >= limit {
                return None;
            }
            counts.places += 1;
            counts.at_gate += 1;
        }
        let mut place = Place { traffic: self.clone(), pass: None };
        place.pass = Some(self.gate.clone().read_owned().await);
        self.lock().at_gate -= 1;
        Some(place)
    }

    /// Holds back new requests from now until its result is dropped, and resolves once the others have ended.
    pub async fn close(&self) -> RwLockWriteGuard<'_, ()> {
        self.gate.write().await
    }

    pub fn counts(&self) -> Counts {
        *self.lock()
    }

    pub fn touch(&self) {
        self.lock().last_use = Some(Instant::now());
    }

    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().expect("no holder panics")
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.traffic.touch();
        let mut counts = self.traffic.lock();
        counts.places -= 1;
        counts.at_gate -= usize::from(self.pass.is_none());
    }
}

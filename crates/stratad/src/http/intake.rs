//! Bounds the memory and the threads that all requests take together.
//!
//! A request weighs its body, its parsed values and any large answer. Each class of weight has room and threads of its
//! own, so heavy requests never crowd out lighter ones.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use strata_core::chat::Interest;
use tokio::sync::Semaphore;

use crate::error::ApiError;

struct Class {
    heaviest_bytes: usize,
    room_bytes: usize,
    threads: usize,
}

const CLASSES: [Class; 3] = [
    // The limit on connections bounds these.
    Class { heaviest_bytes: 64 << 10, room_bytes: usize::MAX, threads: 16 },
    // An agent's history of 150,000 tokens weighs about 2 MiB, so about a hundred may wait.
    Class { heaviest_bytes: 4 << 20, room_bytes: 192 << 20, threads: 4 },
    Class { heaviest_bytes: usize::MAX, room_bytes: 256 << 20, threads: 1 },
];

pub struct Intake {
    taken_bytes: Mutex<[usize; CLASSES.len()]>,
    threads: [Arc<Semaphore>; CLASSES.len()],
}

/// One request's share, given back when the last clone is dropped.
#[derive(Clone)]
pub struct Lease(Arc<Share>);

struct Share {
    intake: Arc<Intake>,
    bytes: Mutex<usize>,
}

/// An answer that weighs on its request until the client has taken it.
struct Outgoing {
    json: String,
    _lease: Lease,
}

fn class_of(bytes: usize) -> usize {
    CLASSES.iter().position(|class| bytes <= class.heaviest_bytes).expect("the last class takes any weight")
}

impl Intake {
    pub fn new() -> Arc<Self> {
        let threads = CLASSES.map(|class| Arc::new(Semaphore::new(class.threads)));
        Arc::new(Self { taken_bytes: Mutex::default(), threads })
    }

    pub fn lease(self: Arc<Self>) -> Lease {
        Lease(Arc::new(Share { intake: self, bytes: Mutex::new(0) }))
    }
}

impl Share {
    /// Refuses a weight that has no room, unless it is `forced`. A request that is alone always has room.
    fn weigh(&self, change: impl FnOnce(usize) -> usize, forced: bool) -> Result<(), ApiError> {
        let mut bytes = self.bytes.lock().expect("no holder panics");
        let mut shared = self.intake.taken_bytes.lock().expect("no holder panics");
        let wanted = change(*bytes);
        let class = class_of(wanted);
        let mut taken = *shared;
        taken[class_of(*bytes)] -= *bytes;
        if !forced && taken[class] > 0 && taken[class] + wanted > CLASSES[class].room_bytes {
            return Err(ApiError::Crowded);
        }
        taken[class] += wanted;
        *shared = taken;
        *bytes = wanted;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let _forced = self.weigh(|_| 0, true);
    }
}

impl Lease {
    pub fn grow(&self, more_bytes: usize) -> Result<(), ApiError> {
        self.0.weigh(|bytes| bytes + more_bytes, false)
    }

    /// Runs work that grows with the request, away from the threads that serve other clients. The work learns from its
    /// `Interest` when this future is dropped, as it is when the client leaves.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Interest) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let class = class_of(*self.0.bytes.lock().expect("no holder panics"));
        let turn = self.0.intake.threads[class].clone().acquire_owned().await.expect("it is never closed");
        let (_waiter, interest) = Interest::new();
        let lease = self.clone();
        let done = tokio::task::spawn_blocking(move || {
            let _held = (turn, lease);
            work(&interest)
        });
        done.await.map_err(|_| ApiError::Internal)?
    }

    /// From here on the request weighs only its answer, which is already made and so never refused.
    pub fn respond(self, json: String) -> Response {
        let _forced = self.0.weigh(|_| json.len(), true);
        let body = Bytes::from_owner(Outgoing { json, _lease: self });
        ([(header::CONTENT_TYPE, "application/json")], body).into_response()
    }
}

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        self.json.as_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_class_outgrows_its_room_and_all_is_given_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let intake = Intake::new();
        let mut leases = Vec::from_iter((0..200).map(|_| intake.clone().lease()));
        for _ in 0..20_000 {
            let index = random.usize(..leases.len());
            let max_bytes = 1 << random.usize(..24);
            if leases[index].grow(random.usize(..max_bytes)).is_err() {
                leases[index] = intake.clone().lease();
                assert!(leases[index].grow(1000).is_ok(), "a small request always has room");
            }
            let taken = *intake.taken_bytes.lock().unwrap();
            assert!(taken.iter().zip(CLASSES).all(|(&bytes, class)| bytes <= class.room_bytes));
        }
        drop(leases);
        assert_eq!(*intake.taken_bytes.lock().unwrap(), [0; 3]);
    }
}

//! One of the driver's queues, which is closed once its work has ended.

use std::cell::Cell;
use std::sync::Arc;

use super::Card;
use super::driver::{Address, Command, Fence, QueueId, QueueKind};

pub(super) struct Stream {
    pub id: QueueId,
    pub card: Arc<Card>,
    latest: Cell<Fence>,
}

impl Stream {
    pub fn new(card: &Arc<Card>, kind: QueueKind) -> Self {
        Self { id: card.driver.open_queue(kind), card: card.clone(), latest: Cell::default() }
    }

    /// # Safety
    /// The host memory that the commands name must be left alone until the fence has passed.
    pub unsafe fn submit(&self, commands: &[Command]) -> Fence {
        if !commands.is_empty() {
            // SAFETY: as the caller promises.
            self.latest.set(unsafe { self.card.driver.submit(self.id, commands) });
        }
        self.fence()
    }

    /// The end of all that was submitted so far.
    pub fn fence(&self) -> Fence {
        self.latest.get()
    }

    pub fn synchronize(&self) {
        self.card.driver.wait(self.fence());
    }

    pub fn upload(&self, to: Address, from: &[u8]) {
        // SAFETY: the bytes are borrowed until the stream is idle.
        unsafe { self.submit(&[Command::Upload { to, from }]) };
        self.synchronize();
    }

    pub fn download(&self, to: &mut [u8], from: Address) {
        // SAFETY: as above.
        unsafe { self.submit(&[Command::Download { to, from }]) };
        self.synchronize();
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.synchronize();
        self.card.driver.close_queue(self.id);
    }
}

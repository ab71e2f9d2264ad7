//! Output whose reader may stall, such as the log, written by a thread of its own so that the daemon never waits.

use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

const CAPACITY: usize = 4096;
const FLUSH_LIMIT: Duration = Duration::from_millis(200);

enum Item<T> {
    Output(T),
    Flush(SyncSender<()>),
}

pub struct Outbox<T>(SyncSender<Item<T>>);

impl<T: Send + 'static> Outbox<T> {
    pub fn spawn(mut write: impl FnMut(T) + Send + 'static) -> Self {
        let (sender, items) = mpsc::sync_channel(CAPACITY);
        std::thread::spawn(move || {
            for item in items {
                match item {
                    Item::Output(output) => write(output),
                    Item::Flush(waiter) => drop(waiter),
                }
            }
        });
        Self(sender)
    }

    /// Drops the output if the reader is far behind.
    pub fn send(&self, output: T) {
        let _full = self.0.try_send(Item::Output(output));
    }

    /// Waits a moment for all that was sent to be written.
    pub fn flush(&self) {
        let (waiter, written) = mpsc::sync_channel(0);
        if self.0.try_send(Item::Flush(waiter)).is_ok() {
            let _either_way = written.recv_timeout(FLUSH_LIMIT);
        }
    }
}

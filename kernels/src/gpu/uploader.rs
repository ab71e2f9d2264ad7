//! A thread that uploads experts, so that the one that launches kernels never waits for a copy or for the disk.
//!
//! The GPU fetches pinned experts by itself. Others go through a ring of pinned buffers: the thread fills one while the
//! GPU empties another.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;

use super::driver::{Address, Command, Fence, QueueKind};
use super::memory::{Pinned, PinnedArena};
use super::stream::Stream;
use super::{Bypass, Card};
use crate::{Bytes, DeviceError, Fetched, Matrix};

const RING_BUFFERS: usize = 4;
const MAX_BUFFER_BYTES: usize = 4 << 20;
/// Where the system limits pinned memory, as WSL2 does, this much is left for what the driver pins by itself.
const DRIVER_HEADROOM_BYTES: usize = 32 << 20;

/// Names an upload. They end in the order in which they were started, and the default has ended.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) struct Ticket(u64);

/// An expert, with the places and sizes of its gate, up and down.
pub(super) struct ExpertCopy {
    pub to: [Address; 3],
    pub bytes: [usize; 3],
    pub expert: Fetched,
}

struct Job {
    ticket: Ticket,
    after: Fence,
    /// Of the experts that are present.
    transfers: Vec<Transfer>,
    /// Those that are still being read.
    later: Vec<ExpertCopy>,
}

struct Transfer {
    to: Address,
    from: Bytes,
    is_pinned: bool,
}

/// Waits for the experts. Neighbours in host memory go as one copy.
fn transfers(copies: &[ExpertCopy]) -> Vec<Transfer> {
    let mut transfers: Vec<Transfer> = Vec::new();
    for matrix in 0..3 {
        for copy in copies {
            let Some(from) = copy.expert.wait().matrices()[matrix].map(Matrix::bytes) else { continue };
            if let Some(last) = transfers.last_mut()
                && last.to + last.from.len() as Address == copy.to[matrix]
                && last.from.extend(from)
            {
                continue;
            }
            transfers.push(Transfer { to: copy.to[matrix], from: from.clone(), is_pinned: false });
        }
    }
    transfers
}

pub(super) struct Uploader {
    /// Both are `None` only while this is dropped.
    jobs: Option<Sender<Job>>,
    thread: Option<JoinHandle<()>>,
    arrivals: Receiver<Ticket>,
    started: Ticket,
    ended: Ticket,
    pinned: Vec<PinnedArena>,
    pub total_bytes: u64,
    card: Arc<Card>,
}

impl Uploader {
    pub fn new(card: &Arc<Card>, largest_matrix_bytes: usize) -> Result<Self, DeviceError> {
        let mut ring = Vec::new();
        for _ in 0..RING_BUFFERS {
            let memory = Pinned::new(card, MAX_BUFFER_BYTES.min(4 * largest_matrix_bytes))?;
            ring.push(RingBuffer { memory, emptied: Fence::default() });
        }
        let (jobs, waiting) = mpsc::channel();
        let (arrived, arrivals) = mpsc::channel();
        let its_card = card.clone();
        let thread = std::thread::Builder::new()
            .name("upload".into())
            .spawn(move || serve(&its_card, ring, &waiting, &arrived))
            .map_err(|error| DeviceError(format!("the system refused a thread for uploads: {error}")))?;
        Ok(Self {
            jobs: Some(jobs),
            thread: Some(thread),
            arrivals,
            started: Ticket::default(),
            ended: Ticket::default(),
            pinned: Vec::new(),
            total_bytes: 0,
            card: card.clone(),
        })
    }

    /// Pins as many of the arenas as the system allows, and returns the bytes of those that it refused. `progress`
    /// hears the size of each.
    pub fn pin(&mut self, arenas: &[Bytes], progress: &mut dyn FnMut(usize)) -> usize {
        if arenas.is_empty() || self.card.bypasses(Bypass::Pinning) {
            return 0;
        }
        let mut refused = arenas.iter().map(|arena| arena.len()).sum();
        let Ok(_headroom) = Pinned::new(&self.card, DRIVER_HEADROOM_BYTES) else { return refused };
        for arena in arenas {
            let Some(pinned) = PinnedArena::new(&self.card, arena) else { break };
            self.pinned.push(pinned);
            refused -= arena.len();
            progress(arena.len());
        }
        refused
    }

    /// The copies begin once the GPU has passed `after`.
    pub fn start(&mut self, after: Fence, copies: Vec<ExpertCopy>) -> Ticket {
        self.total_bytes += copies.iter().flat_map(|copy| copy.bytes).sum::<usize>() as u64;
        let (present, later): (Vec<_>, _) = copies.into_iter().partition(|copy| copy.expert.get().is_some());
        let mut transfers = transfers(&present);
        for transfer in &mut transfers {
            transfer.is_pinned = self.pinned.iter().any(|arena| arena.contains(&transfer.from));
        }
        self.started.0 += 1;
        if let Some(jobs) = &self.jobs {
            let _reported_by_wait = jobs.send(Job { ticket: self.started, after, transfers, later });
        }
        self.started
    }

    pub fn has_ended(&mut self, ticket: Ticket) -> bool {
        while self.ended < ticket {
            match self.arrivals.try_recv() {
                Ok(ended) => self.ended = ended,
                Err(TryRecvError::Empty) => return false,
                Err(TryRecvError::Disconnected) => self.wait(ticket),
            }
        }
        true
    }

    pub fn wait(&mut self, ticket: Ticket) {
        while self.ended < ticket {
            self.ended = self.arrivals.recv().unwrap_or_else(|_| {
                self.card.fail("the thread that uploads experts has ended".into());
                ticket
            });
        }
    }

    pub fn wait_for_all(&mut self) {
        self.wait(self.started);
    }
}

impl Drop for Uploader {
    /// The copies end before their arenas are unpinned.
    fn drop(&mut self) {
        self.jobs = None;
        if let Some(thread) = self.thread.take() {
            let _already_printed = thread.join();
        }
    }
}

struct RingBuffer {
    memory: Pinned,
    emptied: Fence,
}

fn serve(card: &Arc<Card>, mut ring: Vec<RingBuffer>, jobs: &Receiver<Job>, arrived: &Sender<Ticket>) {
    let stream = Stream::new(card, QueueKind::Transfer);
    for job in jobs {
        let mut commands = vec![Command::Wait(job.after)];
        for transfer in &job.transfers {
            transfer.from.read_ahead(0..transfer.from.len());
            if transfer.is_pinned {
                commands.push(Command::Upload { to: transfer.to, from: &transfer.from });
            }
        }
        // SAFETY: the job holds the bytes, which nothing writes, until the stream is idle.
        unsafe { stream.submit(&commands) };
        for transfer in &job.transfers {
            if !transfer.is_pinned {
                send_through(&mut ring, &stream, transfer);
            }
        }
        for copy in job.later {
            for transfer in transfers(&[copy]) {
                send_through(&mut ring, &stream, &transfer);
            }
        }
        stream.synchronize();
        drop(job.transfers);
        let _dropped = arrived.send(job.ticket);
    }
}

fn send_through(ring: &mut [RingBuffer], stream: &Stream, transfer: &Transfer) {
    let mut to = transfer.to;
    for piece in transfer.from.chunks(ring[0].memory.bytes) {
        ring.rotate_left(1);
        let buffer = &mut ring[0];
        stream.card.driver.wait(buffer.emptied);
        let staged = &mut buffer.memory.values_mut()[..piece.len()];
        staged.copy_from_slice(piece);
        // SAFETY: the buffer is written again only after `emptied`.
        buffer.emptied = unsafe { stream.submit(&[Command::Upload { to, from: staged }]) };
        to += piece.len() as Address;
    }
    if stream.card.limits().unified.is_some() {
        transfer.from.let_go();
    }
}

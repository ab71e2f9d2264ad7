//! Kernel launches. They are collected until the host needs something of the GPU, and a list that has been seen before
//! goes out as one graph. So layers are plain code, and decoding still costs few calls to the driver.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::driver::{Address, Command, Fence, KernelName, QueueKind};
use super::fusion::Fusion;
use super::graphs::Graphs;
use super::launch::{Arguments, Launch, Shape, arguments};
use super::stream::Stream;
use super::{Api, Bypass, Card};

/// The GPU starts on this many launches while the host collects the next.
const MAX_LAUNCHES: usize = 96;

/// Calls to the driver that start work, and those that wait for it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Calls {
    pub launches: u64,
    pub synchronizations: u64,
}

pub(super) struct Queue {
    stream: Stream,
    launches: RefCell<Vec<Launch>>,
    /// It comes after them.
    open: RefCell<Option<Fusion>>,
    graphs: RefCell<Graphs>,
    /// Whether this pass is a short one, which comes again and is bound by its launches.
    repeats: Cell<bool>,
    /// The end of the latest kernel that signals, if the host cannot see its signal before.
    signalled: Cell<Option<Fence>>,
    pub calls: Cell<Calls>,
}

impl Queue {
    pub fn new(card: &Arc<Card>, graph_bytes: usize) -> Self {
        Self {
            stream: Stream::new(card, QueueKind::Compute),
            launches: RefCell::default(),
            open: RefCell::default(),
            graphs: RefCell::new(Graphs::new(card, graph_bytes)),
            repeats: Cell::new(false),
            signalled: Cell::default(),
            calls: Cell::default(),
        }
    }

    /// What was collected before, such as the clearing of new pages, stays out of the pass's graphs.
    pub fn begin_pass(&self, repeats: bool) {
        self.flush();
        self.repeats.set(repeats);
    }

    /// The GPU is idle.
    pub fn end_pass(&self) {
        if self.repeats.replace(false) {
            self.graphs.borrow_mut().end_pass();
        }
    }

    /// Starts a launch that more work may join.
    pub fn open(&self, fusion: Fusion) {
        self.close();
        self.open.replace(Some(fusion));
        // A long pass has no room for the buffers that this holds.
        if !self.repeats.get() {
            self.close();
        }
    }

    /// Whether there is such a launch, and `add` has added to it.
    pub fn join(&self, add: impl FnOnce(&mut Fusion) -> bool) -> bool {
        self.open.borrow_mut().as_mut().is_some_and(add)
    }

    fn close(&self) {
        if let Some(fusion) = self.open.take() {
            let (name, shape, arguments) = fusion.into_launch(self.stream.card.limits());
            self.launch(name, shape, arguments);
        }
    }

    pub fn launch(&self, name: KernelName, shape: Shape, arguments: Arguments) {
        self.close();
        if shape.blocks.contains(&0) {
            return;
        }
        self.launches.borrow_mut().push(Launch { kernel: self.stream.card.kernel(name), shape, arguments });
        if self.launches.borrow().len() == MAX_LAUNCHES {
            self.flush();
        }
    }

    /// Both places hold whole, aligned runs of 16 bytes. A null `from` gives zeros.
    pub fn copy(&self, to: Address, from: Address, bytes: usize) {
        let count = bytes.div_ceil(16);
        self.launch(("rows", "copy"), Shape::columns(1, count), arguments![to, from, count]);
    }

    /// The stream, with all that was collected in it.
    pub fn flush(&self) -> &Stream {
        self.close();
        let mut launches = self.launches.borrow_mut();
        let sent = if self.stream.card.is_timing() { self.send_timed(&launches) } else { self.send(&launches) };
        self.calls.update(|calls| Calls { launches: calls.launches + sent as u64, ..calls });
        launches.clear();
        &self.stream
    }

    /// Waits for all that was launched.
    pub fn synchronize(&self) {
        self.wait(|| self.stream.synchronize());
    }

    /// The latest launch signals the host. Vulkan shows the host a kernel's writes only when their submission has ended.
    pub fn expect_signal(&self) {
        if self.stream.card.limits().api == Api::Vulkan {
            self.signalled.set(Some(self.flush().fence()));
        }
    }

    /// Waits until that kernel has done what `has_signalled` looks for. Those after it may still be running.
    pub fn wait_for_signal(&self, mut has_signalled: impl FnMut() -> bool) {
        self.wait(|| {
            if let Some(fence) = self.signalled.take() {
                return self.stream.card.driver.wait(fence);
            }
            // After a fault there will be no signal. And under WSL2, asking is what starts the work.
            while !has_signalled() && !self.stream.card.driver.has_passed(self.stream.fence()) {
                std::hint::spin_loop();
            }
        });
    }

    /// Gives the GPU its work before the host waits for something.
    pub fn wait(&self, wait: impl FnOnce()) {
        self.flush();
        self.calls.update(|calls| Calls { synchronizations: calls.synchronizations + 1, ..calls });
        wait();
    }

    /// Returns the number of commands that it took.
    fn send(&self, launches: &[Launch]) -> usize {
        let mut graph = None;
        if self.repeats.get() && launches.len() > 1 && !self.stream.card.bypasses(Bypass::Graphs) {
            graph = self.graphs.borrow_mut().find(self.stream.id, launches);
        }
        let commands = match graph {
            Some(graph) => vec![Command::Graph(graph)],
            None => launches.iter().map(Command::Launch).collect(),
        };
        // SAFETY: there is no copy among the commands.
        unsafe { self.stream.submit(&commands) };
        commands.len()
    }

    fn send_timed(&self, launches: &[Launch]) -> usize {
        let card = &self.stream.card;
        for (launch, seconds) in launches.iter().zip(card.driver.time(self.stream.id, launches)) {
            card.add_time(launch.kernel, seconds);
        }
        launches.len()
    }
}

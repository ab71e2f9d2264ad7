//! Kernel launches. They are collected until the host needs something of the GPU, and a list that has been seen before
//! goes out as one CUDA graph. So layers are plain code, and decoding still costs few calls to the driver.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::driver::sys;

use super::driver::{Address, Event, Gpu, Kernel, Stream, call};

/// The GPU starts on this many launches while the host collects the next.
const MOST_LAUNCHES: usize = 96;
const MOST_GRAPHS: usize = 4096;

/// A kernel's parameters, laid out as in C.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Arguments {
    words: [u32; 28],
    len: usize,
}

pub(super) trait Argument {
    fn append(self, to: &mut Arguments);
}

impl Arguments {
    pub const NONE: Self = Self { words: [0; 28], len: 0 };

    pub fn and(mut self, argument: impl Argument) -> Self {
        argument.append(&mut self);
        self
    }
}

impl Argument for usize {
    fn append(self, to: &mut Arguments) {
        to.words[to.len] = self.try_into().expect("kernels count in 32 bits");
        to.len += 1;
    }
}

impl Argument for bool {
    fn append(self, to: &mut Arguments) {
        usize::from(self).append(to);
    }
}

impl Argument for f32 {
    fn append(self, to: &mut Arguments) {
        (self.to_bits() as usize).append(to);
    }
}

impl Argument for Address {
    fn append(self, to: &mut Arguments) {
        to.len = to.len.next_multiple_of(2);
        [self as u32, (self >> 32) as u32].into_iter().for_each(|half| (half as usize).append(to));
    }
}

macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { $crate::cuda::queue::Arguments::NONE$(.and($argument))* };
}
pub(super) use arguments;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    /// The fastest-changing first.
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Shape {
    pub fn new(blocks: [usize; 3], threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// A thread for each column of each row.
    pub fn columns(rows: usize, width: usize) -> Self {
        Self::new([width.div_ceil(256), rows, 1], 256)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Launch(sys::CUfunction, Shape, Arguments);

/// Calls to the driver that start work, and those that wait for it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Calls {
    pub launches: u64,
    pub synchronizations: u64,
}

pub(super) struct Queue {
    stream: Stream,
    launches: RefCell<Vec<Launch>>,
    /// A list gets its graph when it comes for the second time.
    graphs: RefCell<HashMap<Vec<Launch>, Option<Graph>>>,
    /// Whether this pass is of a kind that comes again.
    pub repeats: Cell<bool>,
    pub calls: Cell<Calls>,
}

impl Queue {
    pub fn new(gpu: &Rc<Gpu>) -> Self {
        let (launches, graphs, repeats, calls) = Default::default();
        Self { stream: Stream::new(gpu), launches, graphs, repeats, calls }
    }

    pub fn launch(&self, kernel: Kernel, shape: Shape, arguments: Arguments) {
        if !shape.blocks.contains(&0) {
            self.launches.borrow_mut().push(Launch(self.stream.gpu.function(kernel), shape, arguments));
        }
        if self.launches.borrow().len() == MOST_LAUNCHES {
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
        let (mut launches, mut graphs) = (self.launches.borrow_mut(), self.graphs.borrow_mut());
        let sent = match graphs.get_mut(&*launches) {
            Some(graph) => {
                let graph = graph.get_or_insert_with(|| Graph::capture(&self.stream, || self.send(&launches)));
                call!(self.stream.gpu, cuGraphLaunch(graph.handle, self.stream.handle));
                1
            }
            None => {
                if self.repeats.get() && launches.len() > 1 {
                    graphs.insert(launches.clone(), None);
                }
                self.send(&launches);
                launches.len() as u64
            }
        };
        self.calls.update(|calls| Calls { launches: calls.launches + sent, ..calls });
        launches.clear();
        &self.stream
    }

    /// Waits for the event, or else for everything.
    pub fn synchronize(&self, event: Option<&Event>) {
        let stream = self.flush();
        self.calls.update(|calls| Calls { synchronizations: calls.synchronizations + 1, ..calls });
        if let Some(event) = event {
            return event.synchronize();
        }
        stream.synchronize();
        if self.graphs.borrow().len() > MOST_GRAPHS {
            self.graphs.borrow_mut().clear();
        }
    }

    fn send(&self, launches: &[Launch]) {
        for Launch(function, shape, arguments) in launches {
            let ([x, y, z], mut bytes) = (shape.blocks.map(|count| count as u32), 4 * arguments.len);
            let mut extra = [
                std::ptr::without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize),
                arguments.words.as_ptr().cast_mut().cast(),
                std::ptr::without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize),
                (&raw mut bytes).cast(),
                null_mut(),
            ];
            let (threads, shared, stream) = (shape.threads as u32, shape.shared_bytes as u32, &self.stream);
            call!(
                stream.gpu,
                cuLaunchKernel(
                    *function,
                    x,
                    y,
                    z,
                    threads,
                    1,
                    1,
                    shared,
                    stream.handle,
                    null_mut(),
                    extra.as_mut_ptr()
                )
            );
        }
    }
}

struct Graph {
    handle: sys::CUgraphExec,
    gpu: Rc<Gpu>,
}

impl Graph {
    fn capture(stream: &Stream, send: impl FnOnce()) -> Self {
        let (gpu, mut graph, mut handle) = (&stream.gpu, null_mut(), null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        call!(gpu, cuStreamBeginCapture_v2(stream.handle, mode));
        send();
        call!(gpu, cuStreamEndCapture(stream.handle, &mut graph));
        call!(gpu, cuGraphInstantiateWithFlags(&mut handle, graph, 0));
        call!(gpu, cuGraphDestroy(graph));
        Self { handle, gpu: gpu.clone() }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        call!(self.gpu, cuGraphExecDestroy(self.handle));
    }
}

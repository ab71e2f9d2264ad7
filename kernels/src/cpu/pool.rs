//! A persistent thread pool for jobs that last microseconds.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Longer than the gaps within and between tokens. After it, a thread sleeps until the next job.
const STAY_AWAKE: Duration = Duration::from_millis(2);
/// About 20 µs of spinning between offers of the core to someone else.
const SPINS: usize = 512;
/// Fewer values than this are done sooner than they are handed out.
const VALUES_PER_TASK: usize = 16 << 10;

pub type Job<'a> = &'a (dyn Fn(usize) + Sync);
/// Is given a job's number of tasks, the job, and what shares a job out among the threads.
pub type Probe = dyn Fn(usize, Job, &dyn Fn(Job)) + Send + Sync;

/// For measurements of how work divides: every job for several threads goes through it.
pub static PROBE: OnceLock<Box<Probe>> = OnceLock::new();

/// The next task of a run in the low half, and its end in the high one. Each has a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
struct Run(AtomicU64);

impl Run {
    fn claim(&self) -> Option<usize> {
        let next = |run: u64| ((run as u32) < (run >> 32) as u32).then_some(run + 1);
        self.0.fetch_update(Acquire, Relaxed, next).ok().map(|run| run as u32 as usize)
    }
}

#[derive(Default)]
struct Board {
    job: AtomicPtr<Job<'static>>,
    jobs_posted: AtomicUsize,
    runs: Vec<Run>,
    unfinished: AtomicUsize,
    closed: AtomicBool,
}

/// Each thread works through a run of neighbouring tasks, so that what it prefetches is its own, and then helps with
/// the others' runs. A job waits only for its tasks, so a thread that the system has put aside delays nobody.
pub struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    /// One job at a time: the pool cannot be shared, so no task can start another.
    not_sync: PhantomData<std::cell::Cell<()>>,
}

impl Pool {
    /// The caller's thread counts as one.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let board = Arc::new(Board { runs: (0..threads).map(|_| Run::default()).collect(), ..Board::default() });
        let mut pool = Self { board, workers: Vec::new(), not_sync: PhantomData };
        for number in 1..threads {
            let board = pool.board.clone();
            let thread = thread::Builder::new().name(format!("compute-{number}"));
            pool.workers.push(thread.spawn(move || board.serve(number))?);
        }
        Ok(pool)
    }

    /// Only the caller's thread.
    pub(super) fn alone() -> Self {
        Self { board: Arc::default(), workers: Vec::new(), not_sync: PhantomData }
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    pub fn run(&self, tasks: usize, work: &(dyn Fn(usize) + Sync)) {
        if tasks < 2 || self.workers.is_empty() {
            for task in 0..tasks {
                work(task);
            }
            return;
        }
        match PROBE.get() {
            Some(probe) => probe(tasks, work, &|job| self.share_out(tasks, job)),
            None => self.share_out(tasks, work),
        }
    }

    fn share_out(&self, tasks: usize, job: Job) {
        let runs = &self.board.runs[..tasks.min(self.threads())];
        assert!(u32::try_from(tasks).is_ok());
        self.board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.board.unfinished.store(tasks, Relaxed);
        for (number, run) in runs.iter().enumerate() {
            let start = (number * tasks / runs.len()) as u64;
            let end = ((number + 1) * tasks / runs.len()) as u64;
            run.0.store(end << 32 | start, Release);
        }
        self.board.jobs_posted.fetch_add(1, SeqCst);
        for worker in self.workers.iter().take(tasks - 1) {
            worker.thread().unpark();
        }
        self.board.help(0);
        while !spin_until(|| self.board.unfinished.load(Acquire) == 0) {}
    }

    /// Gives each piece of `values` to one task, with its number.
    pub fn pieces<T: Send>(&self, values: &mut [T], size: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        let len = values.len();
        let values = Disjoint::new(values);
        // SAFETY: each task number is run once.
        let piece = |task: usize| unsafe { values.part(task * size, size.min(len - task * size)) };
        self.run(len.div_ceil(size), &|task| work(task, piece(task)));
    }

    /// Gives runs of whole rows to the tasks, with the number of their first row.
    pub fn rows<T: Send>(&self, values: &mut [T], width: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        let rows = (4 * VALUES_PER_TASK).div_ceil(width * size_of::<T>());
        self.pieces(values, rows * width, |task, piece| work(task * rows, piece));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl Board {
    fn serve(&self, number: usize) {
        let mut seen = 0;
        let mut last_job = Instant::now();
        while !self.closed.load(SeqCst) {
            if spin_until(|| self.jobs_posted.load(Relaxed) != seen) {
                seen = self.jobs_posted.load(Acquire);
                self.help(number);
                last_job = Instant::now();
            } else if last_job.elapsed() > STAY_AWAKE {
                thread::park();
                last_job = Instant::now();
            }
        }
    }

    fn help(&self, number: usize) {
        let (earlier, own_and_later) = self.runs.split_at(number);
        for run in own_and_later.iter().chain(earlier) {
            let mut done = 0;
            while let Some(task) = run.claim() {
                // SAFETY: `Pool::share_out` keeps the job alive until this claimed task is reported as finished.
                let work = std::panic::AssertUnwindSafe(unsafe { *self.job.load(Relaxed) });
                // Unwinding would free what other tasks still use, or leave the job waiting forever.
                std::panic::catch_unwind(move || ({ work }.0)(task)).unwrap_or_else(|_| std::process::abort());
                done += 1;
            }
            if done > 0 && self.unfinished.fetch_sub(done, Release) == done {
                return;
            }
        }
    }
}

/// Spins for a moment. If that was not enough, lets another thread run and returns false.
fn spin_until(done: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if done() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

/// A slice that tasks write to at the same time, each in its own parts.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `part` hands each element to one thread at a time.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    #[inline(always)]
    pub fn start_of(&self, start: usize, len: usize) -> *mut T {
        assert!(start <= self.len && len <= self.len - start);
        self.start.wrapping_add(start)
    }

    /// # Safety
    /// No other part that is in use may overlap this one.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: the part is in bounds, and the caller's alone.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(start, len), len) }
    }
}

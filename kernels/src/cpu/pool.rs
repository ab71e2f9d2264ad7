//! A persistent thread pool for jobs that last microseconds.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Longer than the gaps within and between tokens. After it, a thread sleeps until the next job.
const STAY_AWAKE: Duration = Duration::from_millis(2);
/// About 20 µs of spinning between offers of the core to someone else.
const SPINS: usize = 512;
/// Fewer values than this are done sooner than they are handed out.
const VALUES_PER_TASK: usize = 16 << 10;

struct Job<'a> {
    tasks: usize,
    work: &'a (dyn Fn(usize) + Sync),
}

#[derive(Default)]
struct Board {
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    closed: AtomicBool,
}

/// Threads claim tasks one by one, and a job waits only for its tasks, so a thread that the system has put aside
/// delays nobody.
pub struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    /// One job at a time: the pool cannot be shared, so no task can start another.
    not_sync: PhantomData<std::cell::Cell<()>>,
}

impl Pool {
    /// The caller's thread counts as one.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool = Self { board: Arc::default(), workers: Vec::new(), not_sync: PhantomData };
        for number in 1..threads {
            let board = pool.board.clone();
            pool.workers.push(thread::Builder::new().name(format!("compute-{number}")).spawn(move || board.serve())?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    pub fn run(&self, tasks: usize, work: &(dyn Fn(usize) + Sync)) {
        if tasks < 2 || self.workers.is_empty() {
            return (0..tasks).for_each(work);
        }
        let job = Job { tasks, work };
        self.board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.board.unfinished.store(tasks, Relaxed);
        self.board.unclaimed.store(tasks, SeqCst);
        self.workers.iter().take(tasks - 1).for_each(|worker| worker.thread().unpark());
        self.board.help();
        while !spin_until(|| self.board.unfinished.load(Acquire) == 0) {}
    }

    /// Gives each piece of `values` to one task, with its number.
    pub fn pieces<T: Send>(&self, values: &mut [T], size: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        let (len, values) = (values.len(), Disjoint::new(values));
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
    fn serve(&self) {
        let mut last_job = Instant::now();
        while !self.closed.load(SeqCst) {
            if spin_until(|| self.unclaimed.load(Relaxed) > 0) {
                self.help();
                last_job = Instant::now();
            } else if last_job.elapsed() > STAY_AWAKE {
                thread::park();
                last_job = Instant::now();
            }
        }
    }

    fn help(&self) {
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1)) {
            // SAFETY: `Pool::run` keeps the job alive until this claimed task is finished.
            let job = unsafe { &*self.job.load(Relaxed) };
            // Unwinding would free what other tasks still use, or leave the job waiting forever.
            let task = std::panic::AssertUnwindSafe(|| (job.work)(job.tasks - left));
            std::panic::catch_unwind(task).unwrap_or_else(|_| std::process::abort());
            self.unfinished.fetch_sub(1, Release);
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

    /// # Safety
    /// No other part that is in use may overlap this one.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the part is in bounds, and the caller's alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

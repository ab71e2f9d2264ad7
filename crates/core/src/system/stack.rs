//! A thread for work that recurses deeply.

/// llguidance follows references by recursion, in an order of its own. This holds a chain through all the parts that
/// a request's schemas may have.
const STACK_BYTES: usize = 256 << 20;

/// The stack takes memory only as it is used, and gives it back at the end.
pub fn with_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        thread.expect("the system allows a thread").join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

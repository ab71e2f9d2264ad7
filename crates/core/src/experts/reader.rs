//! Threads that read experts from disk. A disk is only fast with many large requests under way.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};

use strata_kernels::{Arena, Expert, Fetched, Matrix};

use crate::store::FileRange;

const THREADS: usize = 16;

/// An expert whose matrices are replaced one by one, and how many are still to come.
struct Assembly {
    parts: Mutex<(Expert, usize)>,
    whole: Fetched,
}

struct Request {
    assembly: Arc<Assembly>,
    matrix: usize,
    from: FileRange,
    room: Arena,
}

pub struct Reader {
    requests: Sender<Request>,
    failure: Arc<OnceLock<String>>,
}

impl Reader {
    pub fn new() -> std::io::Result<Self> {
        let (requests, waiting) = mpsc::channel();
        let waiting = Arc::new(Mutex::new(waiting));
        let failure = Arc::new(OnceLock::new());
        for _ in 0..THREADS {
            let waiting = waiting.clone();
            let failure = failure.clone();
            std::thread::Builder::new().name("read".into()).spawn(move || serve(&waiting, &failure))?;
        }
        Ok(Self { requests, failure })
    }

    /// Starts to read the matrices with these numbers, each into its room.
    pub fn start(&self, like: &Expert, matrices: Vec<(usize, FileRange, Arena)>) -> Fetched {
        let whole = Fetched::default();
        let assembly = Arc::new(Assembly { parts: Mutex::new((like.clone(), matrices.len())), whole: whole.clone() });
        for (matrix, from, room) in matrices {
            let request = Request { assembly: assembly.clone(), matrix, from, room };
            self.requests.send(request).expect("the threads outlive the reader");
        }
        whole
    }

    /// An expert that could not be read arrives all the same, with wrong weights. This then says why.
    pub fn failure(&self) -> Option<&String> {
        self.failure.get()
    }
}

fn serve(waiting: &Mutex<Receiver<Request>>, failure: &OnceLock<String>) {
    let next = || waiting.lock().expect("no holder panics").recv();
    while let Ok(Request { assembly, matrix, from, mut room }) = next() {
        if let Err(error) = from.read(&mut room) {
            failure.get_or_init(|| error.to_string());
        }
        let (expert, missing) = &mut *assembly.parts.lock().expect("no holder panics");
        if let Some(matrix) = &mut expert.matrices_mut()[matrix] {
            **matrix = Matrix::new(matrix.format(), matrix.rows(), matrix.cols(), room.freeze().slice(from.place()));
        }
        *missing -= 1;
        if *missing == 0 {
            assembly.whole.get_or_init(|| expert.clone());
        }
    }
}

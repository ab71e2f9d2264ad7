//! Host memory for weights: huge-page arenas and mapped files.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapOptions, MmapRaw, UncheckedAdvice};

pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Zeroed, page-aligned memory that is taken from the system when first touched, and given back when dropped.
pub struct Arena {
    /// Anonymous, and shared with nobody.
    memory: MmapRaw,
    range: Range<usize>,
}

impl Arena {
    pub fn new(bytes: usize) -> io::Result<Self> {
        if bytes < HUGE_PAGE_BYTES {
            // Plain mappings merge, so thousands of them stay below the system's limit.
            return Ok(Self { memory: MmapMut::map_anon(bytes.max(1))?.into(), range: 0..bytes });
        }
        let memory = MmapMut::map_anon(bytes.saturating_add(HUGE_PAGE_BYTES))?;
        let start = memory.as_ptr().align_offset(HUGE_PAGE_BYTES);
        // Only a hint: a kernel without huge pages refuses it.
        let _ = memory.advise_range(Advice::HugePage, start, bytes);
        Ok(Self { memory: memory.into(), range: start..start + bytes })
    }

    /// For one of thousands. Neighbours merge into one mapping, and share its huge pages.
    pub fn among_many(bytes: usize) -> io::Result<Self> {
        let memory = MmapMut::map_anon(bytes)?;
        let _ = memory.advise(Advice::HugePage);
        Ok(Self { memory: memory.into(), range: 0..bytes })
    }

    /// The pages stay writable, or the GPU's driver might refuse to pin them.
    pub fn freeze(self) -> Bytes {
        Bytes::whole(self.memory, false).slice(self.range)
    }
}

impl Deref for Arena {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the mapping.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(self.range.start), self.range.len()) }
    }
}

impl DerefMut for Arena {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range lies in the mapping, which is writable and this arena's alone.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().add(self.range.start), self.range.len()) }
    }
}

/// A shared, read-only part of an arena or a file.
#[derive(Clone)]
pub struct Bytes {
    memory: Arc<MmapRaw>,
    range: Range<usize>,
    on_disk: bool,
}

impl Bytes {
    /// Reading past the end of a file that was truncated meanwhile ends the process with SIGBUS.
    pub fn map(file: &File) -> io::Result<Self> {
        Ok(Self::whole(MmapOptions::new().map_raw_read_only(file)?, true))
    }

    fn whole(memory: MmapRaw, on_disk: bool) -> Self {
        Self { range: 0..memory.len(), memory: Arc::new(memory), on_disk }
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        let start = self.range.start + range.start;
        let len = self[range].len();
        Self { range: start..start + len, ..self.clone() }
    }

    /// The whole arena of which this is a part, with what it holds, if nothing else refers to it.
    pub fn into_arena(self) -> Option<Arena> {
        let memory = Arc::into_inner(self.memory).filter(|_| !self.on_disk)?;
        Some(Arena { range: 0..memory.len(), memory })
    }

    /// Takes in `next` if it follows directly, and says whether it does.
    pub(crate) fn extend(&mut self, next: &Self) -> bool {
        let follows = Arc::ptr_eq(&self.memory, &next.memory) && self.range.end == next.range.start;
        if follows {
            self.range.end = next.range.end;
        }
        follows
    }

    pub fn on_disk(&self) -> bool {
        self.on_disk
    }

    /// Leaves these pages of a file to the system's cache, which can then drop them first.
    pub(crate) fn let_go(&self) {
        if self.on_disk {
            // SAFETY: a file's pages come back as they were.
            let _ =
                unsafe { self.memory.unchecked_advise_range(UncheckedAdvice::DontNeed, self.range.start, self.len()) };
        }
    }

    /// Starts reading this part of a file, without waiting for it.
    pub fn read_ahead(&self, range: Range<usize>) {
        // The kernel cuts each request down to the device's read-ahead window, which is at least this.
        const WINDOW: usize = 128 << 10;
        if self.on_disk {
            for start in range.clone().step_by(WINDOW) {
                let _ =
                    self.memory.advise_range(Advice::WillNeed, self.range.start + start, WINDOW.min(range.end - start));
            }
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the mapping, which nothing here writes. The bytes are only read as numbers, for
        // which any value is valid, so a file that changes gives wrong results but no wrong addresses.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(self.range.start), self.range.len()) }
    }
}

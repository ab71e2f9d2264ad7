//! Reads straight from the disk into memory of our own, so that the system holds no second copy.

use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::Error;
use super::source::Source;

/// Such a read takes whole sectors, which are no larger than this.
const SECTOR_BYTES: usize = 4096;

/// A run of bytes in a file.
#[derive(Clone)]
pub struct FileRange {
    pub(super) source: Arc<Source>,
    pub(super) range: Range<usize>,
}

impl FileRange {
    /// The memory that a range of this length needs, wherever it starts.
    pub fn room(bytes: usize) -> usize {
        bytes.next_multiple_of(SECTOR_BYTES) + SECTOR_BYTES
    }

    pub fn bytes(&self) -> usize {
        self.range.len()
    }

    /// Where the bytes will be in the room.
    pub fn place(&self) -> Range<usize> {
        let start = self.range.start % SECTOR_BYTES;
        start..start + self.range.len()
    }

    /// `room` must start at the start of a page.
    pub fn read(&self, room: &mut [u8]) -> Result<(), Error> {
        let place = self.place();
        let sectors = &mut room[..place.end.next_multiple_of(SECTOR_BYTES)];
        let mut done = 0;
        // The file may end within the last sector.
        while done < place.end {
            let offset = self.range.start - place.start + done;
            match self.source.uncached().read_at(&mut sectors[done..], offset as u64) {
                Ok(0) => return Err(Error::Changed(self.source.path.clone())),
                Ok(bytes) => done += bytes,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(Error::io(&self.source.path)(error)),
            }
        }
        Ok(())
    }
}

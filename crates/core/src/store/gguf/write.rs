use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use strata_kernels::Format;

use super::{ALIGNMENT, MAGIC, kind};
use crate::store::{Error, Metadata, Value};

/// How much is held in memory at a time.
const PIECE_WEIGHTS: usize = 4 << 20;
/// On a slow disk, one wait for all of a large file would look like a hang.
const SYNC_BYTES: u64 = 256 << 20;

pub struct Entry {
    pub name: String,
    pub format: Format,
    /// Outermost first.
    pub shape: Vec<usize>,
}

impl Entry {
    fn bytes(&self) -> u64 {
        self.format.bytes(self.shape.iter().product()) as u64
    }
}

/// Writes a GGUF, asking `fill` for a few rows of an entry at a time. The file appears only once it is whole.
pub fn write(
    path: &Path,
    metadata: &Metadata,
    entries: &[Entry],
    mut fill: impl FnMut(&Entry, Range<usize>, &mut [u8]) -> Result<(), Error>,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<(), Error> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let prefix = format!(".{}.draft-", path.file_name().unwrap_or_default().display());
    remove_abandoned_drafts(folder, &prefix);
    let draft =
        tempfile::Builder::new().prefix(&prefix).permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder);
    let draft = draft.map_err(Error::io(path))?;
    draft.as_file().lock().map_err(Error::io(path))?;

    let mut output = BufWriter::new(draft.as_file());
    let mut put = |bytes: &[u8]| output.write_all(bytes).map_err(Error::io(path));
    put(&header(metadata, entries))?;
    let mut done = 0;
    let total = entries.iter().map(Entry::bytes).sum();
    let mut piece = Vec::new();
    for entry in entries {
        let cols = entry.shape.last().copied().unwrap_or(1);
        let rows = entry.shape.iter().product::<usize>() / cols;
        let step = PIECE_WEIGHTS.div_ceil(cols);
        for start in (0..rows).step_by(step) {
            let rows = start..rows.min(start + step);
            piece.resize(rows.len() * entry.format.bytes(cols), 0);
            fill(entry, rows, &mut piece)?;
            put(&piece)?;
            done += piece.len() as u64;
            if done % SYNC_BYTES < piece.len() as u64 {
                draft.as_file().sync_data().map_err(Error::io(path))?;
            }
            progress(done, total);
        }
        put(&[0; ALIGNMENT as usize][..(entry.bytes().next_multiple_of(ALIGNMENT) - entry.bytes()) as usize])?;
    }
    output
        .into_inner()
        .map_err(|error| error.into_error())
        .and_then(|file| file.sync_all())
        .map_err(Error::io(path))?;
    draft.persist(path).map_err(|error| Error::io(path)(error.error))?;
    Ok(())
}

/// A file whose tensors are all zeros, and take no room on disk.
pub fn write_sparse(path: &Path, metadata: &Metadata, entries: &[Entry]) -> std::io::Result<()> {
    let header = header(metadata, entries);
    let data_bytes: u64 = entries.iter().map(|entry| entry.bytes().next_multiple_of(ALIGNMENT)).sum();
    let mut file = std::fs::File::create(path)?;
    file.write_all(&header)?;
    file.set_len(header.len() as u64 + data_bytes)
}

/// A writer that was killed leaves its draft behind, unlocked.
fn remove_abandoned_drafts(folder: &Path, prefix: &str) {
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let drafts = files.filter(|file| file.file_name().to_string_lossy().starts_with(prefix)).map(|file| file.path());
    let abandoned = |draft: &PathBuf| std::fs::File::open(draft).is_ok_and(|file| file.try_lock().is_ok());
    for draft in drafts.filter(abandoned) {
        drop(std::fs::remove_file(draft));
    }
}

fn header(metadata: &Metadata, entries: &[Entry]) -> Vec<u8> {
    let settings: Vec<_> = metadata.0.iter().filter(|(key, _)| *key != "general.alignment").collect();
    let mut out = MAGIC.to_vec();
    out.extend(3u32.to_le_bytes());
    out.extend([entries.len() as u64, settings.len() as u64].map(u64::to_le_bytes).as_flattened());
    for (key, value) in settings {
        put_text(&mut out, key);
        out.extend(kind_of(value).to_le_bytes());
        put_value(&mut out, value);
    }
    let mut offset = 0u64;
    for entry in entries {
        put_text(&mut out, &entry.name);
        out.extend((entry.shape.len() as u32).to_le_bytes());
        out.extend(entry.shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        out.extend((entry.format as u32).to_le_bytes());
        out.extend(offset.to_le_bytes());
        offset += entry.bytes().next_multiple_of(ALIGNMENT);
    }
    out.resize(out.len().next_multiple_of(ALIGNMENT as usize), 0);
    out
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

fn kind_of(value: &Value) -> u32 {
    match value {
        Value::Bool(_) => kind::BOOL,
        Value::U8(_) => kind::U8,
        Value::U32(_) => kind::U32,
        Value::I32(_) => kind::I32,
        Value::U64(_) => kind::U64,
        Value::I64(_) => kind::I64,
        Value::F32(_) => kind::F32,
        Value::Text(_) => kind::TEXT,
        Value::List(_) => kind::LIST,
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Bool(flag) => out.push(u8::from(*flag)),
        Value::U8(number) => out.push(*number),
        Value::U32(number) => out.extend(number.to_le_bytes()),
        Value::I32(number) => out.extend(number.to_le_bytes()),
        Value::U64(number) => out.extend(number.to_le_bytes()),
        Value::I64(number) => out.extend(number.to_le_bytes()),
        Value::F32(number) => out.extend(number.to_le_bytes()),
        Value::Text(text) => put_text(out, text),
        Value::List(items) => {
            out.extend(items.first().map_or(kind::TEXT, kind_of).to_le_bytes());
            out.extend((items.len() as u64).to_le_bytes());
            for item in items.iter() {
                put_value(out, item);
            }
        }
    }
}

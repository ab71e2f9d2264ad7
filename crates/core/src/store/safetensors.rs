//! The tensors of `model.safetensors`, or of the shards that its index names.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Deserialize;
use strata_kernels::Format;

use super::source::Source;
use super::{Error, Raw, RawType, Tensor, read_json};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Default)]
pub struct Checkpoint {
    pub tensors: BTreeMap<String, Tensor>,
    /// Those that only the model's settings make sense of.
    pub(crate) raw: BTreeMap<String, Raw>,
    /// Short lists of integers, which are settings and not weights.
    pub constants: BTreeMap<String, Vec<u64>>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

impl Entry {
    fn is_constant(&self) -> bool {
        self.dtype == "I64" && self.shape.len() < 2
    }
}

impl Checkpoint {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let index = folder.join("model.safetensors.index.json");
        let files: BTreeSet<_> = if index.exists() {
            read_json::<Index>(&index)?.weight_map.into_values().collect()
        } else {
            ["model.safetensors".into()].into()
        };
        let mut checkpoint = Self::default();
        for file in files {
            checkpoint.add(&folder.join(file))?;
        }
        Ok(checkpoint)
    }

    pub fn add(&mut self, path: &Path) -> Result<(), Error> {
        let source = Source::open(path)?;
        let (data, entries) = entries(&source, &source.file)?;
        for (name, entry) in entries {
            let (start, end) = entry.data_offsets;
            let offset = start.saturating_add(data);
            let len = end.saturating_sub(start);
            if entry.is_constant() {
                let mut bytes = room(&source, offset, len)?;
                source.file.read_exact_at(&mut bytes, offset).map_err(Error::io(path))?;
                self.constants.insert(name, bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect());
                continue;
            }
            let bytes;
            if let Some(kind) = RawType::from_name(&entry.dtype) {
                let raw = Raw::stored(&source, &name, kind, entry.shape, offset)?;
                bytes = raw.bytes();
                self.raw.insert(name.clone(), raw);
            } else {
                let format = Format::from_name(&entry.dtype).ok_or_else(|| Error::weight_type(&name, entry.dtype))?;
                let tensor = Tensor::stored(&source, &name, format, entry.shape, offset)?;
                bytes = tensor.bytes();
                self.tensors.insert(name.clone(), tensor);
            }
            if bytes as u64 != len {
                return Err(source.corrupt(format!("tensor {name} has {len} bytes, which does not fit its shape")));
            }
        }
        Ok(())
    }
}

/// Takes from `input` the header of the file at `path`. Returns where the constants are, which a load reads too.
pub fn read_header_from(path: &Path, input: impl Read) -> Result<Vec<Range<u64>>, Error> {
    let source = Source::open(path)?;
    let (data, entries) = entries(&source, input)?;
    let mut constants = Vec::new();
    for Entry { data_offsets: (start, end), .. } in entries.into_values().filter(Entry::is_constant) {
        let offset = start.saturating_add(data);
        constants.push(offset..offset + room(&source, offset, end.saturating_sub(start))?.len() as u64);
    }
    Ok(constants)
}

/// With the offset that theirs count from.
fn entries(source: &Source, mut input: impl Read) -> Result<(u64, BTreeMap<String, Entry>), Error> {
    let mut read = |offset, len| {
        let mut bytes = room(source, offset, len)?;
        input.read_exact(&mut bytes).map_err(Error::io(&source.path))?;
        Ok::<_, Error>(bytes)
    };
    let broken = |error| source.corrupt(format!("its header cannot be read: {error}"));
    let header_bytes = u64::from_le_bytes(read(0, 8)?.as_chunks().0[0]);
    let mut entries: serde_json::Map<_, _> = serde_json::from_slice(&read(8, header_bytes)?).map_err(broken)?;
    entries.remove("__metadata__");
    Ok((8 + header_bytes, serde_json::from_value(entries.into()).map_err(broken)?))
}

/// For these bytes of the file, if it has them.
fn room(source: &Source, offset: u64, len: u64) -> Result<Vec<u8>, Error> {
    if len > MAX_HEADER_BYTES || offset.saturating_add(len) > source.len {
        return Err(source.corrupt("truncated, or not a safetensors file"));
    }
    Ok(vec![0; len as usize])
}

//! The tensors of `model.safetensors`, or of the shards that its index names.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Deserialize;
use strata_kernels::Format;

use super::source::Source;
use super::{Error, Tensor, read_json};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Default)]
pub struct Checkpoint {
    pub tensors: BTreeMap<String, Tensor>,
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
        let read = |offset: u64, len: u64| {
            if len > MAX_HEADER_BYTES || offset.saturating_add(len) > source.len {
                return Err(source.corrupt("truncated, or not a safetensors file"));
            }
            let mut bytes = vec![0; len as usize];
            source.file.read_exact_at(&mut bytes, offset).map_err(Error::io(path))?;
            Ok(bytes)
        };
        let numbers = |bytes: Vec<u8>| bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect::<Vec<_>>();
        let broken = |error| source.corrupt(format!("its header cannot be read: {error}"));

        let header_bytes = numbers(read(0, 8)?)[0];
        let mut entries: BTreeMap<String, serde_json::Value> =
            serde_json::from_slice(&read(8, header_bytes)?).map_err(broken)?;
        entries.remove("__metadata__");
        for (name, entry) in entries {
            let Entry { dtype, shape, data_offsets: (start, end) } = serde_json::from_value(entry).map_err(broken)?;
            let offset = start.saturating_add(8 + header_bytes);
            let len = end.saturating_sub(start);
            if dtype == "I64" {
                self.constants.insert(name, numbers(read(offset, len)?));
                continue;
            }
            let format = Format::from_name(&dtype).ok_or_else(|| Error::weight_type(&name, dtype))?;
            let tensor = Tensor::stored(&source, &name, format, shape, offset)?;
            if tensor.bytes() as u64 != len {
                return Err(source.corrupt(format!("tensor {name} has {len} bytes, which does not fit its shape")));
            }
            self.tensors.insert(name, tensor);
        }
        Ok(())
    }
}

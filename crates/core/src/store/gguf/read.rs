use std::io::{BufReader, ErrorKind, Read};
use std::path::Path;
use std::sync::Arc;

use strata_kernels::Format;

use super::{ALIGNMENT, MAGIC, kind};
use crate::store::source::Source;
use crate::store::{Error, Header, Raw, RawType, Tensor, Value};

/// Real headers, vocabulary included, stay under 20 MiB and a million values.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const I32_TENSOR: u32 = 26;
const MAX_VALUES: u64 = 1 << 23;

pub fn read(path: &Path) -> Result<Header, Error> {
    let mut header = read_file(path)?;
    let count = header.metadata.get::<usize>("split.count")?.unwrap_or(1);
    for number in 2..=count {
        let ending = |number: usize| format!("-{number:05}-of-{count:05}.gguf");
        let Some(stem) = path.to_str().and_then(|path| path.strip_suffix(&ending(1))) else {
            let path = path.display();
            let first = ending(1);
            return Err(Error::Unsupported(format!("{path} is one of {count} shards; name the one ending in {first}")));
        };
        let shard = format!("{stem}{}", ending(number));
        if !Path::new(&shard).exists() {
            return Err(Error::Corrupt {
                path: shard.into(),
                problem: format!("shard {number} of {count} is missing"),
            });
        }
        header.tensors.extend(read_file(shard.as_ref())?.tensors);
    }
    header.metadata.0.retain(|key, _| !key.starts_with("split."));
    Ok(header)
}

fn read_file(path: &Path) -> Result<Header, Error> {
    let source = Source::open(path)?;
    parse(&source, &source.file)
}

/// Takes from `input` the header of the file at `path`, and little more.
pub fn read_header_from(path: &Path, input: impl Read) -> Result<(), Error> {
    parse(&Source::open(path)?, input).map(drop)
}

fn parse(source: &Arc<Source>, input: impl Read) -> Result<Header, Error> {
    let path = &source.path;
    let mut reader = Reader { source, input: BufReader::with_capacity(1 << 16, input), position: 0, values: 0 };
    if source.len < 4 || &reader.bytes()? != MAGIC {
        let path = path.display();
        return Err(Error::Unsupported(format!("{path} is not a GGUF file; name a .gguf or a Hugging Face folder")));
    }
    let version = reader.u32()?;
    if !(2..=3).contains(&version) {
        return Err(Error::Unsupported(format!("{} is GGUF version {version}; Strata reads 2 and 3", path.display())));
    }

    let tensor_count = reader.count()?;
    let key_count = reader.count()?;
    let mut header = Header::default();
    for _ in 0..key_count {
        let key = reader.text()?;
        let kind = reader.u32()?;
        header.metadata.set(key, if kind == kind::LIST { reader.list()? } else { reader.value(kind)? });
    }
    let entries = (0..tensor_count).map(|_| reader.entry()).collect::<Result<Vec<_>, _>>()?;

    let alignment = header.metadata.get::<u32>("general.alignment")?.map_or(ALIGNMENT, u64::from);
    let data =
        reader.position.checked_next_multiple_of(alignment).ok_or_else(|| source.corrupt("its alignment is 0"))?;
    for Entry { name, format, shape, offset } in entries {
        let offset = data.saturating_add(offset);
        let tensor = match format {
            Some(format) => Tensor::stored(source, &name, format, shape, offset)?,
            None => Tensor::widened(Raw::stored(source, &name, RawType::I32, shape, offset)?),
        };
        header.tensors.insert(name, tensor);
    }
    Ok(header)
}

struct Entry {
    name: String,
    /// `None` for integers.
    format: Option<Format>,
    shape: Vec<usize>,
    offset: u64,
}

struct Reader<'a, R> {
    source: &'a Source,
    input: BufReader<R>,
    position: u64,
    values: u64,
}

impl<R: Read> Reader<'_, R> {
    /// Accounts for the next bytes before any memory is taken for them.
    fn advance(&mut self, bytes: u64) -> Result<(), Error> {
        self.position = self.position.saturating_add(bytes);
        if self.position > self.source.len {
            Err(self.source.corrupt("truncated or corrupt: the file ends inside its header"))
        } else if self.position > MAX_HEADER_BYTES {
            Err(self.source.corrupt(format!("its header is larger than {} MiB", MAX_HEADER_BYTES >> 20)))
        } else {
            Ok(())
        }
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        self.input.read_exact(bytes).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => self.source.corrupt("the file shrank while it was being read"),
            _ => Error::io(&self.source.path)(error),
        })
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut bytes = [0; N];
        self.advance(N as u64)?;
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32, Error> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Error> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self) -> Result<u64, Error> {
        let count = self.u64()?;
        self.values = self.values.saturating_add(count);
        if self.values > MAX_VALUES {
            return Err(self.source.corrupt(format!("its header claims more than {MAX_VALUES} values")));
        }
        Ok(count)
    }

    fn text(&mut self) -> Result<String, Error> {
        let len = self.u64()?;
        self.advance(len)?;
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).map_err(|_| self.source.corrupt("its header has text that is not UTF-8"))
    }

    fn value(&mut self, kind: u32) -> Result<Value, Error> {
        Ok(match kind {
            kind::U8 => Value::U8(u8::from_le_bytes(self.bytes()?)),
            kind::I8 => Value::I32(i8::from_le_bytes(self.bytes()?).into()),
            kind::U16 => Value::U32(u16::from_le_bytes(self.bytes()?).into()),
            kind::I16 => Value::I32(i16::from_le_bytes(self.bytes()?).into()),
            kind::U32 => Value::U32(self.u32()?),
            kind::I32 => Value::I32(self.u32()?.cast_signed()),
            kind::U64 => Value::U64(self.u64()?),
            kind::I64 => Value::I64(self.u64()?.cast_signed()),
            kind::F32 => Value::F32(f32::from_bits(self.u32()?)),
            kind::F64 => Value::F32(f64::from_bits(self.u64()?) as f32),
            kind::BOOL => Value::Bool(self.bytes()? != [0]),
            kind::TEXT => Value::Text(self.text()?),
            _ => return Err(self.source.corrupt(format!("its header has a value of the unknown type {kind}"))),
        })
    }

    fn list(&mut self) -> Result<Value, Error> {
        let kind = self.u32()?;
        let count = self.count()?;
        (0..count).map(|_| self.value(kind)).collect::<Result<_, _>>().map(Value::List)
    }

    fn entry(&mut self) -> Result<Entry, Error> {
        let name = self.text()?;
        let rank = self.u32()?;
        if rank > 4 {
            return Err(self.source.corrupt(format!("tensor {name} has {rank} dimensions")));
        }
        let mut shape = (0..rank).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>, Error>>()?;
        shape.reverse();
        let id = self.u32()?;
        let format = Format::from_id(id);
        if format.is_none() && id != I32_TENSOR {
            return Err(Error::weight_type(&name, format!("number {id}")));
        }
        Ok(Entry { name, format, shape, offset: self.u64()? })
    }
}

//! Stored numbers of the types that no kernel reads.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::Error;
use super::source::Source;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RawType {
    /// Whose meaning a tensor beside them tells.
    Bytes,
    /// FP8, with four bits of exponent.
    E4M3,
    /// A power of two.
    E8M0,
    I32,
    I64,
}

impl RawType {
    /// As safetensors calls it.
    pub(super) fn from_name(name: &str) -> Option<Self> {
        match name {
            "U8" | "I8" => Some(Self::Bytes),
            "F8_E4M3" => Some(Self::E4M3),
            "F8_E8M0" => Some(Self::E8M0),
            "I32" => Some(Self::I32),
            "I64" => Some(Self::I64),
            _ => None,
        }
    }

    fn size(self) -> usize {
        match self {
            Self::Bytes | Self::E4M3 | Self::E8M0 => 1,
            Self::I32 => 4,
            Self::I64 => 8,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Raw {
    pub kind: RawType,
    pub shape: Vec<usize>,
    pub(super) source: Arc<Source>,
    offset: u64,
}

impl Raw {
    /// Checks that it lies inside its file.
    pub(super) fn stored(
        source: &Arc<Source>,
        name: &str,
        kind: RawType,
        shape: Vec<usize>,
        offset: u64,
    ) -> Result<Self, Error> {
        let bytes = shape.iter().try_fold(kind.size() as u64, |bytes, &size| bytes.checked_mul(size as u64));
        if bytes.is_none_or(|bytes| bytes == 0 || offset.saturating_add(bytes) > source.len) {
            return Err(source.corrupt(format!("truncated: the file has no room for tensor {name} of shape {shape:?}")));
        }
        Ok(Self { kind, shape, source: source.clone(), offset })
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn bytes(&self) -> usize {
        self.len() * self.kind.size()
    }

    /// The bytes of these of its numbers.
    pub(super) fn read(&self, numbers: Range<usize>) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; numbers.len() * self.kind.size()];
        let offset = self.offset + (numbers.start * self.kind.size()) as u64;
        self.source.file.read_exact_at(&mut bytes, offset).map_err(Error::io(&self.source.path))?;
        Ok(bytes)
    }

    pub(super) fn floats(&self, numbers: Range<usize>) -> Result<Vec<f32>, Error> {
        let bytes = self.read(numbers)?;
        Ok(match self.kind {
            RawType::Bytes => bytes.into_iter().map(f32::from).collect(),
            RawType::E4M3 => bytes.into_iter().map(from_e4m3).collect(),
            RawType::E8M0 => bytes.into_iter().map(|exponent| 2f32.powi(i32::from(exponent) - 127)).collect(),
            RawType::I32 => bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes) as f32).collect(),
            RawType::I64 => bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes) as f32).collect(),
        })
    }
}

/// Its bits are those of an f16 that is 256 times smaller, subnormals included. It has no infinities.
fn from_e4m3(byte: u8) -> f32 {
    let size = u16::from(byte & 0x7f);
    let sign = u16::from(byte >> 7);
    if size == 0x7f { f32::NAN } else { 256.0 * half::f16::from_bits(sign << 15 | size << 7).to_f32() }
}

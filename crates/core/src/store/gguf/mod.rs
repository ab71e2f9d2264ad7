//! The GGUF container, versions 2 and 3.

mod read;
mod write;

pub(crate) use read::{read, read_header_from};
pub use write::{Entry, write, write_sparse};

const MAGIC: &[u8; 4] = b"GGUF";
const ALIGNMENT: u64 = 32;

/// The numbers of the value types.
mod kind {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const TEXT: u32 = 8;
    pub const LIST: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

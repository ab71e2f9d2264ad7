//! Weight formats. The layouts and codebooks are those of GGUF, as defined by the ggml project (MIT licence).

pub(crate) mod block;
pub(crate) mod codebook;
mod encode;
pub(crate) mod grids;
pub(crate) mod panel;
pub(crate) mod plain;
pub(crate) mod superblock;
mod wide;

use block::{Block, Group, Sink};
use half::{bf16, f16};
use panel::{Panel, Source};

use crate::simd::{Element, Scalar};

/// Code to run for a format's own type.
pub(crate) trait Visitor {
    type Output;
    fn float<E: Element>(self) -> Self::Output;
    fn block<B: Block>(self) -> Self::Output;
}

macro_rules! formats {
    ($($name:ident = $id:literal, $kind:ident $type:ty;)*) => {
        /// A weight type, under its GGUF name and number.
        #[allow(non_camel_case_types)]
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Format {
            $($name = $id),*
        }

        impl Format {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name)),*
                }
            }

            pub(crate) fn visit<V: Visitor>(self, visitor: V) -> V::Output {
                match self {
                    $(Self::$name => visitor.$kind::<$type>()),*
                }
            }
        }
    };
}

formats! {
    F32 = 0, float f32;
    F16 = 1, float f16;
    BF16 = 30, float bf16;
    Q8_0 = 8, block plain::Q8_0;
    Q5_0 = 6, block plain::Q5_0;
    Q5_1 = 7, block plain::Q5_1;
    Q4_0 = 2, block plain::Q4_0;
    Q4_1 = 3, block plain::Q4_1;
    Q2_0 = 42, block plain::Q2_0;
    MXFP4 = 39, block plain::Mxfp4;
    IQ4_NL = 20, block plain::Iq4Nl;
    IQ4_XS = 23, block superblock::Iq4Xs;
    Q6_K = 14, block superblock::Q6K;
    Q5_K = 13, block superblock::Q5K;
    Q4_K = 12, block superblock::Q4K;
    Q3_K = 11, block superblock::Q3K;
    Q2_K = 10, block superblock::Q2K;
    IQ3_S = 21, block codebook::Iq3S;
    IQ3_XXS = 18, block codebook::Iq3Xxs;
    IQ2_S = 22, block codebook::Iq2S;
    IQ2_XS = 17, block codebook::Iq2Xs;
    IQ2_XXS = 16, block codebook::Iq2Xxs;
    IQ1_M = 29, block codebook::Iq1M;
    IQ1_S = 19, block codebook::Iq1S;
}

impl Format {
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|&format| format as u32 == id)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|format| format.name().eq_ignore_ascii_case(name))
    }

    /// The weights in one block, and its bytes.
    pub fn block(self) -> (usize, usize) {
        struct Size;
        impl Visitor for Size {
            type Output = (usize, usize);
            fn float<E: Element>(self) -> Self::Output {
                (1, size_of::<E>())
            }
            fn block<B: Block>(self) -> Self::Output {
                (B::WEIGHTS, B::BYTES)
            }
        }
        self.visit(Size)
    }

    pub fn is_float(self) -> bool {
        self.block().0 == 1
    }

    /// The size of this many weights, which must be whole blocks.
    pub fn bytes(self, weights: usize) -> usize {
        let (block_weights, block_bytes) = self.block();
        assert!(weights.is_multiple_of(block_weights), "{weights} weights are not whole blocks of {self}");
        weights / block_weights * block_bytes
    }

    pub fn decode(self, bytes: &[u8], weights: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(weights.len()));
        self.visit(Decode::new(bytes, weights));
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

pub(crate) struct Decode<'a> {
    bytes: &'a [u8],
    weights: &'a mut [f32],
    zero: f32,
}

impl<'a> Decode<'a> {
    pub fn new(bytes: &'a [u8], weights: &'a mut [f32]) -> Self {
        Self { bytes, weights, zero: 0.0 }
    }
}

impl Visitor for Decode<'_> {
    type Output = ();

    fn float<E: Element>(self) {
        for (weight, bytes) in self.weights.iter_mut().zip(self.bytes.chunks_exact(size_of::<E>())) {
            *weight = bytemuck::pod_read_unaligned::<E>(bytes).to_f32();
        }
    }

    fn block<B: Block>(mut self) {
        self.zero = B::ZERO.into();
        Panel::<_, B>::unpack(Scalar, Source::Stored(self.bytes), 0..self.weights.len() / block::GROUP, &mut self);
    }
}

impl Sink<Scalar> for Decode<'_> {
    fn take(&mut self, group: Group<Scalar>) {
        let codes = group.codes.map(|word| word.0.to_le_bytes());
        let weights = self.weights.split_off_mut(..block::GROUP).expect("the sizes were checked");
        for (at, (weight, &code)) in weights.iter_mut().zip(codes.as_flattened()).enumerate() {
            let min = group.mins.map_or(0.0, |mins| mins[at / 16]);
            *weight = group.scales[at / 16] * (f32::from(code) - self.zero) - min;
        }
    }
}

//! The APIs through which cards are found and opened.

use std::sync::Arc;

use super::{Bypass, Card, cuda, vulkan};
use crate::DeviceError;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Api {
    #[default]
    Cuda,
    Vulkan,
}

impl Api {
    /// Those of the cards that are worth taking unasked.
    pub fn numbers(self) -> Result<Vec<usize>, DeviceError> {
        match self {
            Self::Cuda => Ok(cuda::Library::load()?.cards()?.iter().map(|card| card.number).collect()),
            Self::Vulkan => vulkan::Library::load()?.preferred(),
        }
    }

    /// Without a number, the best card.
    pub fn open(self, number: Option<usize>, bypass: &[Bypass]) -> Result<Arc<Card>, DeviceError> {
        match self {
            Self::Cuda => Ok(Card::new(Box::new(cuda::Cuda::open(number)?), bypass)),
            Self::Vulkan => Ok(Card::new(Box::new(vulkan::Vulkan::open(number)?), bypass)),
        }
    }
}

impl std::fmt::Display for Api {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Cuda => "CUDA",
            Self::Vulkan => "Vulkan",
        })
    }
}

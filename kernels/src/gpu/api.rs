//! Finding and opening cards, through either API.

use std::sync::Arc;

use super::{Api, Bypass, Card, cuda, vulkan};
use crate::DeviceError;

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

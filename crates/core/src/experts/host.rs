//! The experts as the host has them: all in RAM, all mapped, or on disk with a cache in RAM.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;

use strata_kernels::{Expert, ExpertId, ExpertSource, Fetched};

use super::ram::RamCache;

#[derive(Clone)]
pub struct HostExperts {
    /// By layer and index. They are mapped if there is a cache.
    experts: Rc<Vec<Vec<Expert>>>,
    cache: Option<Rc<RefCell<RamCache>>>,
    /// The one that its users call 0.
    first_layer: usize,
}

impl HostExperts {
    pub fn new(experts: Vec<Vec<Expert>>, cache: Option<RamCache>) -> Self {
        Self { experts: experts.into(), cache: cache.map(|cache| Rc::new(cache.into())), first_layer: 0 }
    }

    /// The same experts, for a stage that counts from this layer.
    pub(super) fn starting_at(&self, first_layer: usize) -> Self {
        Self { first_layer, ..self.clone() }
    }

    pub(super) fn layers(&self) -> &[Vec<Expert>] {
        &self.experts[self.first_layer..]
    }

    pub(super) fn cache(&self) -> Option<RefMut<'_, RamCache>> {
        self.cache.as_ref().map(|cache| cache.borrow_mut())
    }

    /// The system decides which of these it keeps.
    pub(super) fn is_mapped(&self) -> bool {
        self.cache.is_none() && self.experts.first().is_some_and(|layer| layer[0].up.bytes().on_disk())
    }
}

impl ExpertSource for HostExperts {
    fn describe(&self, expert: ExpertId) -> &Expert {
        &self.layers()[expert.layer][expert.index]
    }

    fn fetch(&self, experts: &[ExpertId]) -> Vec<Fetched> {
        let experts = Vec::from_iter(experts.iter().map(|&id| ExpertId { layer: self.first_layer + id.layer, ..id }));
        match self.cache() {
            Some(mut cache) => cache.fetch(&experts, |id| self.experts.describe(id)),
            None => self.experts.fetch(&experts),
        }
    }
}

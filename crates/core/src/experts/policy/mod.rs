//! Which experts deserve VRAM.

use strata_kernels::ExpertId;
use strata_kernels::gpu::Upload;

use super::popularity::Popularity;

/// How far a score must exceed the one that it would displace. Near ties would only swap back and forth.
const MARGIN: f32 = 1.5;

#[derive(Clone)]
struct Layer {
    popularity: Popularity,
    cached: Vec<bool>,
    slots: Vec<Option<usize>>,
}

impl Layer {
    fn score(&self, expert: usize) -> f32 {
        self.popularity.score(expert)
    }

    /// Those that are not cached.
    fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.cached.len()).filter(|&expert| !self.cached[expert])
    }

    fn put(&mut self, upload: Upload) {
        if let Some(evicted) = self.slots[upload.slot].replace(upload.expert.index) {
            self.cached[evicted] = false;
        }
        self.cached[upload.expert.index] = true;
    }
}

pub struct CachePolicy {
    layers: Vec<Layer>,
}

impl CachePolicy {
    pub fn new(layers: usize, experts: usize) -> Self {
        let layer = Layer { popularity: Popularity::new(experts), cached: vec![false; experts], slots: Vec::new() };
        Self { layers: vec![layer; layers] }
    }

    pub fn shares(&self) -> impl Iterator<Item = Vec<f32>> {
        self.layers.iter().map(|layer| layer.popularity.shares.clone())
    }

    pub fn set_shares(&mut self, shares: &[Vec<f32>]) {
        for (layer, shares) in self.layers.iter_mut().zip(shares) {
            layer.popularity.set_shares(shares);
        }
    }

    /// Each layer's last slots are dropped, or empty ones added.
    pub fn resize(&mut self, slots: usize) {
        for layer in &mut self.layers {
            for &expert in layer.slots.iter().skip(slots).flatten() {
                layer.cached[expert] = false;
            }
            layer.slots.resize(slots, None);
        }
    }

    /// Counts one token's choices in one layer.
    pub fn observe(&mut self, layer: usize, experts: impl IntoIterator<Item = usize>) {
        self.layers[layer].popularity.observe(experts);
    }

    /// The best experts for all empty slots, the very best first. They count as cached from now on.
    pub fn fill(&mut self) -> Vec<Upload> {
        let mut swaps = Vec::new();
        for (number, layer) in self.layers.iter_mut().enumerate() {
            let mut best = Vec::from_iter(layer.missing());
            best.sort_by(|&a, &b| layer.score(b).total_cmp(&layer.score(a)));
            let empty = Vec::from_iter((0..layer.slots.len()).filter(|&slot| layer.slots[slot].is_none()));
            for (slot, index) in empty.into_iter().zip(best) {
                let upload = Upload { expert: ExpertId { layer: number, index }, slot };
                layer.put(upload);
                swaps.push(Swap { gain: layer.score(index), upload });
            }
        }
        swaps.sort_by(|a, b| b.gain.total_cmp(&a.gain));
        swaps.into_iter().map(|swap| swap.upload).collect()
    }

    /// Up to `max_uploads` experts that are worth uploading. They count as cached from now on.
    pub fn admit(&mut self, max_uploads: usize) -> Vec<Upload> {
        let mut uploads = Vec::new();
        let mut open = Vec::from_iter(0..self.layers.len());
        while !open.is_empty() && uploads.len() < max_uploads {
            let mut swaps: Vec<_> = open.drain(..).filter_map(|layer| self.best_swap(layer)).collect();
            swaps.sort_by(|a, b| b.gain.total_cmp(&a.gain));
            for Swap { upload, .. } in swaps.into_iter().take(max_uploads - uploads.len()) {
                self.layers[upload.expert.layer].put(upload);
                open.push(upload.expert.layer);
                uploads.push(upload);
            }
        }
        uploads
    }

    fn best_swap(&self, number: usize) -> Option<Swap> {
        let layer = &self.layers[number];
        let price = |slot: usize| layer.slots[slot].map_or(-1.0, |expert| layer.score(expert) + MARGIN);
        let slot = (0..layer.slots.len()).min_by(|&a, &b| price(a).total_cmp(&price(b)))?;
        let index = layer.missing().min_by(|&a, &b| layer.score(b).total_cmp(&layer.score(a)))?;
        let gain = layer.score(index) - price(slot);
        (gain > 0.0).then_some(Swap { gain, upload: Upload { expert: ExpertId { layer: number, index }, slot } })
    }
}

struct Swap {
    gain: f32,
    upload: Upload,
}

#[cfg(test)]
mod tests;

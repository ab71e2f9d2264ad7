//! Which experts deserve VRAM. An expert's score counts its uses, the recent ones most.

use strata_kernels::ExpertId;
use strata_kernels::gpu::Upload;

/// Scores fade by this with each token.
const DECAY: f32 = 0.97;
/// How far a score must exceed the one that it would displace. Near ties would only swap back and forth.
const MARGIN: f32 = 1.5;

#[derive(Clone)]
struct Layer {
    scores: Vec<f32>,
    cached: Vec<bool>,
    slots: Vec<Option<usize>>,
}

pub struct CachePolicy {
    layers: Vec<Layer>,
}

impl CachePolicy {
    pub fn new(layers: usize, experts: usize) -> Self {
        Self {
            layers: vec![Layer { scores: vec![0.0; experts], cached: vec![false; experts], slots: Vec::new() }; layers],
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
        let scores = &mut self.layers[layer].scores;
        // Arithmetic on subnormal numbers is slow.
        for score in scores.iter_mut() {
            *score = if *score > 1e-9 { *score * DECAY } else { 0.0 };
        }
        for expert in experts {
            scores[expert] += 1.0;
        }
    }

    /// Up to `max_uploads` experts that are worth uploading. They count as cached from now on.
    pub fn admit(&mut self, max_uploads: usize) -> Vec<Upload> {
        let mut uploads = Vec::new();
        let mut open = Vec::from_iter(0..self.layers.len());
        while !open.is_empty() && uploads.len() < max_uploads {
            let mut swaps: Vec<_> = open.drain(..).filter_map(|layer| self.best_swap(layer)).collect();
            swaps.sort_by(|a, b| b.gain.total_cmp(&a.gain));
            for Swap { upload, .. } in swaps.into_iter().take(max_uploads - uploads.len()) {
                let layer = &mut self.layers[upload.expert.layer];
                if let Some(evicted) = layer.slots[upload.slot].replace(upload.expert.index) {
                    layer.cached[evicted] = false;
                }
                layer.cached[upload.expert.index] = true;
                open.push(upload.expert.layer);
                uploads.push(upload);
            }
        }
        uploads
    }

    fn best_swap(&self, layer: usize) -> Option<Swap> {
        let Layer { scores, cached, slots } = &self.layers[layer];
        let price = |slot: usize| slots[slot].map_or(-1.0, |expert| scores[expert] + MARGIN);
        let slot = (0..slots.len()).min_by(|&a, &b| price(a).total_cmp(&price(b)))?;
        let missing = (0..scores.len()).filter(|&expert| !cached[expert]);
        let index = missing.min_by(|&a, &b| scores[b].total_cmp(&scores[a]))?;
        let gain = scores[index] - price(slot);
        (gain > 0.0).then_some(Swap { gain, upload: Upload { expert: ExpertId { layer, index }, slot } })
    }
}

struct Swap {
    gain: f32,
    upload: Upload,
}

#[cfg(test)]
mod tests;

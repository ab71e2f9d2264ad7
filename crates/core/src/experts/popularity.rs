//! The scores of a layer's experts. One counts an expert's recent uses, and its share of the tokens in the long run.

/// With each token, recent uses fade by the first of these, and shares by the second.
const DECAY: f32 = 0.97;
const SHARE_DECAY: f32 = 0.9995;
/// An expert that every token uses has 33 recent uses, and this much on top.
const SHARE_WEIGHT: f32 = 33.0;

#[derive(Clone)]
pub struct Popularity {
    recent: Vec<f32>,
    pub shares: Vec<f32>,
}

impl Popularity {
    pub fn new(experts: usize) -> Self {
        Self { recent: vec![0.0; experts], shares: vec![0.0; experts] }
    }

    pub fn score(&self, expert: usize) -> f32 {
        self.recent[expert] + SHARE_WEIGHT * self.shares[expert]
    }

    /// Those of another model's layer are ignored.
    pub fn set_shares(&mut self, shares: &[f32]) {
        if shares.len() == self.shares.len() {
            self.shares.copy_from_slice(shares);
        }
    }

    /// Counts one token's choices.
    pub fn observe(&mut self, experts: impl IntoIterator<Item = usize>) {
        fade(&mut self.recent, DECAY);
        fade(&mut self.shares, SHARE_DECAY);
        for expert in experts {
            self.recent[expert] += 1.0;
            self.shares[expert] += 1.0 - SHARE_DECAY;
        }
    }
}

fn fade(scores: &mut [f32], decay: f32) {
    // Arithmetic on subnormal numbers is slow.
    for score in scores {
        *score = if *score > 1e-9 { *score * decay } else { 0.0 };
    }
}

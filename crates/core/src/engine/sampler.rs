//! From logits to a token, without sorting the vocabulary.

use std::collections::HashMap;
use std::ops::Range;

use crate::protocol::engine::{Logprobs, Sampling, Token};

/// Tokens this many nats below the best are never drawn: a million of them add up to less than 1e-5.
const NEGLIGIBLE: f32 = 26.0;
const STRETCH: usize = 256;

#[derive(Default)]
struct Uses {
    all: u32,
    in_answer: u32,
}

pub struct Sampler {
    settings: Sampling,
    rng: fastrand::Rng,
    prompt_tokens: usize,
    /// How often each token stands in the part `counted` of the sequence.
    uses: HashMap<Token, Uses>,
    counted: Range<usize>,
    candidates: Vec<(Token, f32)>,
}

impl Sampler {
    pub fn new(settings: Sampling, prompt_tokens: usize) -> Self {
        let rng = fastrand::Rng::with_seed(settings.seed);
        Self { settings, rng, prompt_tokens, uses: HashMap::new(), counted: 0..0, candidates: Vec::new() }
    }

    /// Applies the bias and the penalties, given the sequence so far.
    pub fn adjust(&mut self, logits: &mut [f32], tokens: &[Token]) {
        self.bias(logits);
        let Sampling {
            repetition_penalty: repetition, presence_penalty: presence, frequency_penalty: frequency, ..
        } = self.settings;
        if (repetition, presence, frequency) == (1.0, 0.0, 0.0) {
            return;
        }
        self.count(tokens);
        for (&token, uses) in self.uses.iter().filter(|(_, uses)| uses.all > 0) {
            if self.settings.spares_prompt && uses.in_answer == 0 {
                continue;
            }
            let logit = &mut logits[token as usize];
            *logit = if *logit > 0.0 { *logit / repetition } else { *logit * repetition };
            if uses.in_answer > 0 {
                *logit -= presence + frequency * uses.in_answer as f32;
            }
        }
    }

    fn bias(&self, logits: &mut [f32]) {
        for &(token, bias) in &self.settings.logit_bias {
            logits[token as usize] += bias;
        }
    }

    /// The token that will most likely be drawn, judged by a draft's logits.
    pub fn guess(&self, logits: &mut [f32]) -> Token {
        self.bias(logits);
        Self::new(Sampling { temperature: 0.0, ..Sampling::default() }, 0).sample(logits)
    }

    fn count(&mut self, tokens: &[Token]) {
        let window = self.settings.penalty_last_n.map_or(0, |last| tokens.len().saturating_sub(last))..tokens.len();
        for (places, change) in [(self.counted.end..window.end, 1), (self.counted.start..window.start, -1)] {
            for at in places {
                let uses = self.uses.entry(tokens[at]).or_default();
                uses.all = uses.all.wrapping_add_signed(change);
                uses.in_answer = uses.in_answer.wrapping_add_signed(if at < self.prompt_tokens { 0 } else { change });
            }
        }
        self.counted = window;
    }

    /// Temperature, top-k, top-p and min-p, in that order.
    pub fn sample(&mut self, logits: &[f32]) -> Token {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        // Whole stretches of the vocabulary can be passed over by their highest logit.
        let peaks: Vec<f32> = logits.chunks(STRETCH).map(highest).collect();
        let best = highest(&peaks);
        let greedy = || {
            let start = peaks.iter().position(|&peak| peak >= best).unwrap_or(0) * STRETCH;
            logits[start..].iter().position(|&logit| logit >= best).map_or(0, |offset| (start + offset) as Token)
        };
        if temperature <= 0.0 || !best.is_finite() {
            return greedy();
        }
        let candidates = &mut self.candidates;
        let top_k = top_k.filter(|&k| k > 0);
        let mut floor = best - NEGLIGIBLE * temperature;
        if let Some(k) = top_k.filter(|&k| k <= peaks.len()) {
            floor = floor.max(*peaks.clone().select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1);
        }
        candidates.clear();
        for (number, stretch) in logits.chunks(STRETCH).enumerate() {
            if peaks[number] < floor {
                continue;
            }
            for (offset, &logit) in stretch.iter().enumerate() {
                if logit >= floor {
                    candidates.push(((number * STRETCH + offset) as Token, logit));
                }
            }
        }
        if let Some(k) = top_k {
            keep_best(candidates, k);
        }
        for (_, value) in candidates.iter_mut() {
            *value = ((*value - best) / temperature).exp();
        }
        if top_p < 1.0 {
            keep_nucleus(candidates, top_p);
        }
        candidates.retain(|&(_, odds)| odds >= min_p.min(1.0));
        let mut left = self.rng.f64() * total(candidates);
        let drawn = candidates.iter().find(|(_, odds)| {
            left -= f64::from(*odds);
            left < 0.0
        });
        drawn.map_or_else(greedy, |&(token, _)| token)
    }
}

fn total(candidates: &[(Token, f32)]) -> f64 {
    candidates.iter().map(|&(_, odds)| f64::from(odds)).sum()
}

fn better(a: &(Token, f32), b: &(Token, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// Leaves the best `count`, in order.
fn keep_best(candidates: &mut Vec<(Token, f32)>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, better);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(better);
}

/// Leaves the fewest tokens that together have the share `top_p`.
fn keep_nucleus(candidates: &mut Vec<(Token, f32)>, top_p: f32) {
    let all = total(candidates);
    // All tokens below this could not fill the tail together, so none of them is in the nucleus.
    let floor = (all * f64::from(1.0 - top_p) / candidates.len() as f64).min(1.0) as f32;
    candidates.retain(|&(_, odds)| odds >= floor);
    candidates.sort_unstable_by(better);
    let mut missing = all * f64::from(top_p);
    let last = candidates.iter().position(|(_, odds)| {
        missing -= f64::from(*odds);
        missing <= 0.0
    });
    candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
}

fn highest(logits: &[f32]) -> f32 {
    let (chunks, rest) = logits.as_chunks::<16>();
    let mut lanes = [f32::NEG_INFINITY; 16];
    for chunk in chunks {
        for (lane, &logit) in lanes.iter_mut().zip(chunk) {
            *lane = if logit > *lane { logit } else { *lane };
        }
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The model's own distribution, before any bias, penalty or grammar.
pub fn logprobs(logits: &[f32], chosen: Token, alternatives: usize) -> Logprobs {
    let best = highest(logits);
    let offset = best + logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
    let mut top: Vec<_> = (0..).zip(logits.iter().map(|logit| (logit - offset).max(f32::MIN))).collect();
    let chosen = top[chosen as usize].1;
    keep_best(&mut top, alternatives);
    Logprobs { chosen, top }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ODDS: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn assert_shares(settings: Sampling, expected: [f32; 5]) {
        let mut sampler = Sampler::new(settings, 0);
        let mut counts = [0.0; 5];
        for _ in 0..20_000 {
            counts[sampler.sample(&ODDS.map(f32::ln)) as usize] += 1.0 / 20_000.0;
        }
        for (share, odds) in counts.into_iter().zip(expected) {
            let wanted = odds / expected.iter().sum::<f32>();
            assert!((share - wanted).abs() < 0.015 && (share == 0.0) == (odds == 0.0), "{counts:?}, not {expected:?}");
        }
    }

    #[test]
    fn each_setting_shapes_the_distribution() {
        assert_shares(Sampling::default(), ODDS);
        assert_shares(Sampling { temperature: 0.0, ..Default::default() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_shares(Sampling { temperature: 0.5, ..Default::default() }, ODDS.map(|odds| odds * odds));
        assert_shares(Sampling { top_k: Some(2), ..Default::default() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_shares(Sampling { top_p: 0.8, ..Default::default() }, [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_shares(Sampling { top_p: 0.0, ..Default::default() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_shares(Sampling { min_p: 0.2, ..Default::default() }, [0.1, 0.4, 0.0, 0.3, 0.15]);
        assert_shares(Sampling { top_k: Some(3), top_p: 0.8, ..Default::default() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
    }

    #[test]
    fn top_k_finds_the_best_wherever_they_lie() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (size, k) in [(1, 1), (700, 2), (700, 3), (700, 9), (5000, 8)] {
            let mut logits: Vec<f32> = (0..size).map(|_| rng.f32()).collect();
            let best = std::collections::BTreeSet::from_iter(rng.choose_multiple(0..size, k));
            for &token in best.iter() {
                logits[token as usize] += 1.0;
            }
            let mut sampler = Sampler::new(Sampling { top_k: Some(k), ..Default::default() }, 0);
            assert_eq!(best, (0..300).map(|_| sampler.sample(&logits)).collect());
        }
    }

    #[test]
    fn penalties_follow_their_window_and_only_repetition_sees_the_prompt() {
        let settings = Sampling {
            repetition_penalty: 2.0,
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            penalty_last_n: Some(3),
            logit_bias: vec![(3, 1.0)],
            ..Default::default()
        };
        let mut sampler = Sampler::new(settings, 2);
        let mut adjusted = |tokens: &[Token]| {
            let mut logits = [4.0, -4.0, 4.0, 4.0];
            sampler.adjust(&mut logits, tokens);
            logits
        };
        assert_eq!(adjusted(&[0, 1]), [2.0, -8.0, 4.0, 5.0]);
        assert_eq!(adjusted(&[0, 1, 2, 2]), [4.0, -8.0, 1.0, 5.0]);
    }
}

//! Decides how long a draft should be, from how often guesses were right and what checking them took.
//!
//! Costs are counted in plain decoding steps, which give each running sequence one token.

use super::lookup::LONGEST_MATCH;
use crate::backend::MAX_DRAFT_TOKENS;

/// Each further row of a pass costs less than the last, because it shares more of its experts.
const ROWS_EXPONENT: f64 = 0.8;
/// The share of the time that drafts which fail may waste, and the most that can be saved up for them.
const ALLOWANCE: f64 = 0.015;
const MAX_CREDIT: f64 = 3.0;
/// A draft must promise this much more than a plain step.
const WORTHWHILE: f64 = 1.1;
/// The plain step is timed again after this many others.
const PASSES_PER_TIMING: usize = 64;

const FIRST_ROW_COST: f64 = 0.35;
const FIRST_MTP_COST: f64 = 0.15;
const FIRST_MTP_ODDS: f64 = 0.8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// With the length of the match.
    Lookup(usize),
    Mtp,
}

/// With its length.
pub type Draft = (Source, usize);

/// One step of all running sequences.
pub struct Outcome {
    pub drafted: usize,
    pub accepted: usize,
    /// Of the drafted tokens, those from the MTP layer, and the time that it took.
    pub mtp_tokens: usize,
    pub mtp_seconds: f64,
    pub seconds: f64,
}

/// Of a further row in a pass, and of a guess by the MTP layer.
#[derive(Clone, Copy)]
struct Costs {
    row: f64,
    mtp: f64,
}

impl Costs {
    /// A first draft must look as promising for several sequences as for one, or its real cost would never be learned.
    fn first(sequences: usize) -> Self {
        let step = sequences as f64;
        Self { row: FIRST_ROW_COST / step, mtp: FIRST_MTP_COST / step }
    }
}

pub struct Tuner {
    sequences: usize,
    plain_seconds: Option<f64>,
    passes_since_plain: usize,
    /// For one sequence, for two, and so on.
    costs: [Costs; MAX_DRAFT_TOKENS],
    /// That a guess is right, after a match of 2 or 3 tokens, of 4 to 7, and so on.
    lookup_odds: [f64; LONGEST_MATCH.ilog2() as usize],
    mtp_odds: f64,
    credit: f64,
}

fn approach(value: &mut f64, target: f64, rate: f64) {
    *value += (target - *value) * rate;
}

/// One pass that the system interrupted should not change much.
fn learn_cost(cost: &mut f64, measured: f64) {
    approach(cost, measured.clamp(*cost / 2.0, *cost * 2.0), 0.2);
}

fn bucket(match_len: usize) -> usize {
    match_len.clamp(2, LONGEST_MATCH).ilog2() as usize - 1
}

impl Tuner {
    pub fn new() -> Self {
        Self {
            sequences: 1,
            plain_seconds: None,
            passes_since_plain: PASSES_PER_TIMING,
            costs: std::array::from_fn(|others| Costs::first(1 + others)),
            lookup_odds: [0.3, 0.6, 0.8, 0.95],
            mtp_odds: FIRST_MTP_ODDS,
            credit: 1.0,
        }
    }

    /// A step costs another time at another depth.
    pub fn forget_timing(&mut self) {
        self.plain_seconds = None;
        self.passes_since_plain = PASSES_PER_TIMING;
    }

    /// The best drafts with this many rows in all, given each sequence's longest draft from each source.
    pub fn choose(&mut self, offers: &[Vec<Draft>], rows: usize) -> Vec<Option<Draft>> {
        if offers.len() != self.sequences {
            self.sequences = offers.len();
            self.forget_timing();
        }
        let mut best = vec![None; offers.len()];
        if self.credit <= 0.0 || self.passes_since_plain >= PASSES_PER_TIMING {
            return best;
        }
        // The guesses of each sequence's best source, the likeliest first.
        let mut guesses = Vec::new();
        for (sequence, offers) in offers.iter().enumerate() {
            let Some(&(source, longest)) = offers.iter().max_by(|a, b| self.promise(**a).total_cmp(&self.promise(**b)))
            else {
                continue;
            };
            for (before, chance) in self.chances(source, longest).into_iter().enumerate() {
                guesses.push((chance, sequence, (source, before + 1)));
            }
        }
        guesses.sort_by(|a, b| b.0.total_cmp(&a.0));

        let mut drafts = best.clone();
        let mut best_speed = WORTHWHILE;
        let mut accepted = 0.0;
        let mut mtp_tokens = 0;
        for (before, (chance, sequence, draft)) in guesses.into_iter().take(rows).enumerate() {
            drafts[sequence] = Some(draft);
            accepted += chance;
            mtp_tokens += usize::from(draft.0 == Source::Mtp);
            let speed = self.speed(before + 1, mtp_tokens, accepted);
            if speed > best_speed {
                best.clone_from(&drafts);
                best_speed = speed;
            }
        }
        best
    }

    /// For each guess of a draft: that it is right, and so are all before it.
    fn chances(&self, source: Source, len: usize) -> Vec<f64> {
        let mut chances = Vec::new();
        let mut all_right = 1.0;
        for before in 0..len {
            all_right *= match source {
                Source::Lookup(match_len) => self.lookup_odds[bucket(match_len + before)],
                Source::Mtp => self.mtp_odds,
            };
            chances.push(all_right);
        }
        chances
    }

    /// The highest speed that an offer could give by itself.
    fn promise(&self, (source, longest): Draft) -> f64 {
        let mut best = 0.0;
        let mut accepted = 0.0;
        for (before, chance) in self.chances(source, longest).into_iter().enumerate() {
            accepted += chance;
            best = self.speed(before + 1, if source == Source::Mtp { before + 1 } else { 0 }, accepted).max(best);
        }
        best
    }

    /// Beside that of plain steps.
    fn speed(&self, drafted: usize, mtp_tokens: usize, accepted: f64) -> f64 {
        let costs = self.costs[self.sequences - 1];
        let cost = 1.0 + costs.mtp * mtp_tokens as f64 + costs.row * (drafted as f64).powf(ROWS_EXPONENT);
        (1.0 + accepted / self.sequences as f64) / cost
    }

    /// Lookup's guesses cost nothing, so they are scored whether they were drafted or not.
    pub fn score_lookup(&mut self, match_len: usize, was_right: bool) {
        approach(&mut self.lookup_odds[bucket(match_len)], f64::from(was_right), 0.04);
    }

    pub fn score_mtp(&mut self, drafted: usize, accepted: usize) {
        for guess in 0..drafted.min(accepted + 1) {
            approach(&mut self.mtp_odds, f64::from(guess < accepted), 0.04);
        }
    }

    pub fn learn(&mut self, outcome: &Outcome) {
        let costs = &mut self.costs[self.sequences - 1];
        if outcome.drafted == 0 {
            learn_cost(self.plain_seconds.get_or_insert(outcome.seconds), outcome.seconds);
            self.passes_since_plain = 0;
            // What has not been tried for long gets another chance.
            let first = Costs::first(self.sequences);
            approach(&mut costs.row, first.row, 0.002);
            approach(&mut costs.mtp, first.mtp, 0.002);
            approach(&mut self.mtp_odds, FIRST_MTP_ODDS, 0.002);
        } else if let Some(plain) = self.plain_seconds {
            let checking = (outcome.seconds - outcome.mtp_seconds) / plain;
            let extra_rows = (outcome.drafted as f64).powf(ROWS_EXPONENT);
            learn_cost(&mut costs.row, (checking - 1.0) / extra_rows);
            let cost = (outcome.seconds / plain).min(2.0 * (1.0 + costs.row * extra_rows));
            self.credit += 1.0 + outcome.accepted as f64 / self.sequences as f64 - cost;
            self.passes_since_plain += 1;
            if outcome.mtp_tokens > 0 {
                learn_cost(&mut costs.mtp, outcome.mtp_seconds / plain / outcome.mtp_tokens as f64);
            }
        }
        self.credit = (self.credit + ALLOWANCE).min(MAX_CREDIT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Beside that of plain steps, on a machine where a row costs this much and guesses are right this often.
    fn speed(source: Source, sequences: usize, row_cost: f64, odds: f64) -> f64 {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut tuner = Tuner::new();
        let pass_seconds = |rows: usize| 1.0 + row_cost * (rows as f64 - 1.0).powf(0.85);
        let mut tokens = 0;
        let mut time = 0.0;
        while tokens < 2000 * sequences {
            let mut outcome = Outcome { drafted: 0, accepted: 0, mtp_tokens: 0, mtp_seconds: 0.0, seconds: 0.0 };
            for choice in tuner.choose(&vec![vec![(source, 15)]; sequences], 16 - sequences) {
                let drafted = choice.map_or(0, |(_, len)| len);
                let right =
                    std::iter::repeat_with(|| rng.f64() < odds).take_while(|&right| right).take(drafted + 1).count();
                let accepted = right.min(drafted);
                for guess in 0..=accepted {
                    tuner.score_lookup(LONGEST_MATCH, guess < right);
                }
                if source == Source::Mtp {
                    tuner.score_mtp(drafted, accepted);
                    outcome.mtp_tokens += drafted;
                }
                outcome.drafted += drafted;
                outcome.accepted += accepted;
            }
            assert!(sequences + outcome.drafted <= 16);
            outcome.mtp_seconds = 0.1 * outcome.mtp_tokens as f64;
            outcome.seconds = outcome.mtp_seconds + pass_seconds(sequences + outcome.drafted);
            tuner.learn(&outcome);
            tokens += sequences + outcome.accepted;
            time += outcome.seconds / pass_seconds(sequences);
        }
        tokens as f64 / sequences as f64 / time
    }

    #[test]
    fn drafts_never_cost_three_percent_and_good_ones_pay() {
        for source in [Source::Lookup(LONGEST_MATCH), Source::Mtp] {
            for (sequences, gain) in [(1, 2.0), (2, 1.5), (4, 1.2)] {
                for row_cost in [0.05, 0.3, 0.6, 1.2] {
                    for odds in [0.0, 0.3, 0.5, 0.7, 0.9, 1.0] {
                        let speed = speed(source, sequences, row_cost, odds);
                        let min_speed = if odds == 1.0 && row_cost <= 0.3 { gain } else { 0.97 };
                        assert!(speed > min_speed, "{speed}: {sequences} {source:?}, row cost {row_cost}, odds {odds}");
                    }
                }
            }
        }
    }
}

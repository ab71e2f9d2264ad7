//! Decides how long a draft should be, from how often guesses were right and what checking them took.
//!
//! Costs are counted in plain decoding steps.

use super::lookup::LONGEST_MATCH;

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

/// One step of a sequence that ran alone.
pub struct Outcome {
    pub source: Option<Source>,
    pub drafted: usize,
    pub accepted: usize,
    pub drafting_seconds: f64,
    pub seconds: f64,
}

pub struct Tuner {
    plain_seconds: Option<f64>,
    passes_since_plain: usize,
    row_cost: f64,
    mtp_cost: f64,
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
            plain_seconds: None,
            passes_since_plain: PASSES_PER_TIMING,
            row_cost: FIRST_ROW_COST,
            mtp_cost: FIRST_MTP_COST,
            lookup_odds: [0.3, 0.6, 0.8, 0.95],
            mtp_odds: FIRST_MTP_ODDS,
            credit: 1.0,
        }
    }

    /// A step costs another time at another depth.
    pub fn start_job(&mut self) {
        self.plain_seconds = None;
        self.passes_since_plain = PASSES_PER_TIMING;
    }

    /// The best source and length, given each source's longest draft.
    pub fn choose(&self, sources: impl Iterator<Item = (Source, usize)>) -> Option<(Source, usize)> {
        if self.credit <= 0.0 || self.passes_since_plain >= PASSES_PER_TIMING {
            return None;
        }
        let mut best = None;
        let mut best_speed = WORTHWHILE;
        for (source, longest) in sources {
            let mut all_right = 1.0;
            let mut tokens = 1.0;
            for len in 1..=longest {
                let (odds, drafting) = match source {
                    Source::Lookup(match_len) => (self.lookup_odds[bucket(match_len + len - 1)], 0.0),
                    Source::Mtp => (self.mtp_odds, self.mtp_cost * len as f64),
                };
                all_right *= odds;
                tokens += all_right;
                let speed = tokens / (drafting + 1.0 + self.row_cost * (len as f64).powf(ROWS_EXPONENT));
                if speed > best_speed {
                    best = Some((source, len));
                    best_speed = speed;
                }
            }
        }
        best
    }

    /// Lookup's guesses cost nothing, so they are scored whether they were drafted or not.
    pub fn score_lookup(&mut self, match_len: usize, was_right: bool) {
        approach(&mut self.lookup_odds[bucket(match_len)], f64::from(was_right), 0.04);
    }

    pub fn learn(&mut self, outcome: &Outcome) {
        if outcome.drafted == 0 {
            learn_cost(self.plain_seconds.get_or_insert(outcome.seconds), outcome.seconds);
            self.passes_since_plain = 0;
            // What has not been tried for long gets another chance.
            approach(&mut self.row_cost, FIRST_ROW_COST, 0.002);
            approach(&mut self.mtp_cost, FIRST_MTP_COST, 0.002);
            approach(&mut self.mtp_odds, FIRST_MTP_ODDS, 0.002);
        } else if let Some(plain) = self.plain_seconds {
            let checking = (outcome.seconds - outcome.drafting_seconds) / plain;
            let extra_rows = (outcome.drafted as f64).powf(ROWS_EXPONENT);
            learn_cost(&mut self.row_cost, (checking - 1.0) / extra_rows);
            let cost = (outcome.seconds / plain).min(2.0 * (1.0 + self.row_cost * extra_rows));
            self.credit += (1 + outcome.accepted) as f64 - cost;
            self.passes_since_plain += 1;
            if outcome.source == Some(Source::Mtp) {
                learn_cost(&mut self.mtp_cost, outcome.drafting_seconds / plain / outcome.drafted as f64);
                for guess in 0..outcome.drafted.min(outcome.accepted + 1) {
                    approach(&mut self.mtp_odds, f64::from(guess < outcome.accepted), 0.04);
                }
            }
        }
        self.credit = (self.credit + ALLOWANCE).min(MAX_CREDIT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens per plain step's time, on a machine where a row costs this much and guesses are right this often.
    fn speed(source: Source, row_cost: f64, odds: f64) -> f64 {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut tuner = Tuner::new();
        let mut tokens = 0;
        let mut time = 0.0;
        while tokens < 2000 {
            let drafted = tuner.choose([(source, 15)].into_iter()).map_or(0, |(_, len)| len);
            let right =
                std::iter::repeat_with(|| rng.f64() < odds).take_while(|&right| right).take(drafted + 1).count();
            let accepted = right.min(drafted);
            for guess in 0..=accepted {
                tuner.score_lookup(LONGEST_MATCH, guess < right);
            }
            let drafting_seconds = if source == Source::Mtp { 0.1 * drafted as f64 } else { 0.0 };
            let seconds = drafting_seconds + 1.0 + row_cost * (drafted as f64).powf(0.85);
            let source = (drafted > 0).then_some(source);
            tuner.learn(&Outcome { source, drafted, accepted, drafting_seconds, seconds });
            tokens += 1 + accepted;
            time += seconds;
        }
        tokens as f64 / time
    }

    #[test]
    fn drafts_never_cost_three_percent_and_good_ones_pay() {
        for source in [Source::Lookup(LONGEST_MATCH), Source::Mtp] {
            for (row_cost, odds) in
                [0.05, 0.3, 0.6, 1.2].into_iter().flat_map(|c| [0.0, 0.3, 0.5, 0.7, 0.9, 1.0].map(|o| (c, o)))
            {
                let speed = speed(source, row_cost, odds);
                let min_speed = if odds == 1.0 && row_cost <= 0.3 { 2.0 } else { 0.97 };
                assert!(speed > min_speed, "{speed} with {source:?}, row cost {row_cost}, odds {odds}");
            }
        }
    }
}

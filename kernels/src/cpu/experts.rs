//! Routing, and experts with their tokens grouped, so that each one's weights are read once.

use super::math::silu;
use super::matmul::{Input, Product, multiply};
use super::pool::Disjoint;
use super::{Cpu, Pool, Rows};
use crate::{Expert, Routing};

/// One of a token's experts.
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Choice {
    pub expert: u32,
    pub weight: f32,
}

/// With fewer, the threads work on each matrix together.
const SHARES_PER_THREAD: usize = 8;

/// An expert and some of its tokens, whose outputs are the rows from `first` on.
struct Share<'a> {
    expert: &'a Expert,
    tokens: &'a [u32],
    first: usize,
}

impl Cpu {
    /// `routing.used` choices for each row, the likeliest first. A tie goes to the lower number.
    pub fn route(&self, logits: &Rows, routing: Routing) -> Vec<Choice> {
        let mut choices = vec![Choice { expert: 0, weight: 0.0 }; logits.rows() * routing.used];
        let logits = logits.view();
        self.pool.pieces(&mut choices, 16 * routing.used, |piece, choices| {
            let mut order: Vec<u32> = (0..logits.width as u32).collect();
            for (row, choices) in choices.chunks_exact_mut(routing.used).enumerate() {
                let logits = logits.row(16 * piece + row);
                let better = |&a: &u32, &b: &u32| logits[b as usize].total_cmp(&logits[a as usize]).then(a.cmp(&b));
                order.select_nth_unstable_by(routing.used - 1, better);
                let best = &mut order[..routing.used];
                best.sort_unstable_by(better);
                let odds = |logit: &f32| (logit - logits[best[0] as usize]).exp();
                let total: f32 = match routing.normalize {
                    true => best.iter().map(|&expert| odds(&logits[expert as usize])).sum(),
                    false => logits.iter().map(odds).sum(),
                };
                for (choice, &expert) in choices.iter_mut().zip(&*best) {
                    *choice = Choice { expert, weight: odds(&logits[expert as usize]) / total };
                }
            }
        });
        choices
    }

    /// For each row of `x`, the weighted sum of those of its choices that `wanted` accepts.
    pub fn mix_experts(&self, experts: &[Expert], x: &Rows, choices: &[Choice], wanted: &dyn Fn(u32) -> bool) -> Rows {
        let used = choices.len() / x.rows();
        let mut order: Vec<usize> = (0..choices.len()).filter(|&at| wanted(choices[at].expert)).collect();
        order.sort_unstable_by_key(|&at| (choices[at].expert, at));
        if order.is_empty() {
            return self.map_rows(x.rows(), x.width(), |_, sum| sum.fill(0.0));
        }
        let tokens: Vec<u32> = order.iter().map(|at| (at / used) as u32).collect();
        let input = Input::new(self, x, &[&experts[0].gate, &experts[0].up]);
        let (mut shares, mut first) = (Vec::new(), 0);
        for group in order.chunk_by(|&a, &b| choices[a].expert == choices[b].expert) {
            let expert = &experts[choices[group[0]].expert as usize];
            expert.matrices().iter().for_each(|matrix| matrix.bytes().read_ahead(0..matrix.bytes().len()));
            for tokens in
                tokens[first..][..group.len()].chunks(group.len().div_ceil(group.len().div_ceil(input.most_tokens())))
            {
                shares.push(Share { expert, tokens, first });
                first += tokens.len();
            }
        }

        let mut outputs = Rows::new(order.len(), x.width());
        if shares.len() < SHARES_PER_THREAD * self.pool.threads() {
            self.run_experts(input, &shares, outputs.values_mut());
        } else {
            // One thread takes a share through all three matrices, so that what lies between them stays in its cache.
            let (isa, layout, width, out) = (self.isa, self.layout, x.width(), Disjoint::new(outputs.values_mut()));
            self.pool.run(shares.len(), &|task| {
                // SAFETY: each share has its own rows.
                let out = unsafe { out.part(shares[task].first * width, shares[task].tokens.len() * width) };
                Cpu::new(isa, Pool::alone(), layout, 0).run_experts(input, &shares[task..=task], out);
            });
        }

        let (outputs, mut places) = (outputs.view(), vec![None; choices.len()]);
        order.iter().enumerate().for_each(|(pair, &at)| places[at] = Some(pair));
        self.map_rows(
            x.rows(),
            x.width(),
            #[inline(always)]
            |row, sum| {
                sum.fill(0.0);
                for at in row * used..(row + 1) * used {
                    for (sum, output) in sum.iter_mut().zip(places[at].map_or(&[][..], |pair| outputs.row(pair))) {
                        *sum += choices[at].weight * output;
                    }
                }
            },
        )
    }

    /// `out` has a row for each token of each share, in order.
    fn run_experts<'a>(&self, input: Input, shares: &[Share<'a>], out: &mut [f32]) {
        let (first, width) = (shares[0].first, shares[0].expert.gate.rows());
        let pairs = shares.iter().map(|share| share.tokens.len()).sum();
        let gates = shares.iter().map(|&Share { expert, tokens, .. }| Product { matrix: &expert.gate, tokens });
        let ups = shares.iter().map(|&Share { expert, tokens, .. }| Product { matrix: &expert.up, tokens });
        let mut both = Rows::new(2 * pairs, width);
        multiply(self, input, &gates.chain(ups).collect::<Vec<_>>(), both.values_mut());
        let both = both.view();
        let hidden = self.map_rows(
            pairs,
            width,
            #[inline(always)]
            |pair, hidden| {
                for ((hidden, gate), up) in hidden.iter_mut().zip(both.row(pair)).zip(both.row(pairs + pair)) {
                    *hidden = silu(*gate) * up;
                }
            },
        );
        let rows = Vec::from_iter(0..pairs as u32);
        let down = |share: &Share<'a>| Product {
            matrix: &share.expert.down,
            tokens: &rows[share.first - first..][..share.tokens.len()],
        };
        let downs: Vec<_> = shares.iter().map(down).collect();
        multiply(self, Input::new(self, &hidden, &[downs[0].matrix]), &downs, out);
    }
}

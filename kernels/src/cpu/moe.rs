//! Routing, and experts with their tokens grouped, so that each one's weights are read once.

use super::math::silu;
use super::matmul::{Input, Product, multiply};
use super::pool::Disjoint;
use super::{Cpu, Pool, Rows};
use crate::{Expert, ExpertId, ExpertSource, RoutedExpert, Routing};

/// With fewer, the threads work on each matrix together.
const SHARES_PER_THREAD: usize = 8;

/// An expert and some of its tokens, whose outputs are the rows from `first` on.
struct Share<'a> {
    expert: &'a Expert,
    tokens: &'a [u32],
    first: usize,
}

impl Cpu {
    /// `routing.top_k` experts for each row, the likeliest first. A tie goes to the lower number.
    pub fn route(&self, logits: &Rows, routing: Routing) -> Vec<RoutedExpert> {
        let mut routed = vec![RoutedExpert { expert: 0, weight: 0.0 }; logits.rows() * routing.top_k];
        let logits = logits.view();
        self.pool.pieces(&mut routed, 16 * routing.top_k, |piece, routed| {
            let mut order: Vec<u32> = (0..logits.width as u32).collect();
            for (row, routed) in routed.chunks_exact_mut(routing.top_k).enumerate() {
                let logits = logits.row(16 * piece + row);
                let better = |&a: &u32, &b: &u32| logits[b as usize].total_cmp(&logits[a as usize]).then(a.cmp(&b));
                order.select_nth_unstable_by(routing.top_k - 1, better);
                let best = &mut order[..routing.top_k];
                best.sort_unstable_by(better);
                let odds = |logit: &f32| (logit - logits[best[0] as usize]).exp();
                let total: f32 = if routing.normalize {
                    best.iter().map(|&expert| odds(&logits[expert as usize])).sum()
                } else {
                    logits.iter().map(odds).sum()
                };
                for (routed, &expert) in routed.iter_mut().zip(&*best) {
                    *routed = RoutedExpert { expert, weight: odds(&logits[expert as usize]) / total };
                }
            }
        });
        routed
    }

    /// For each row of `x`, the weighted sum of those of its experts that `wanted` accepts.
    pub fn mix_experts(
        &self,
        source: &dyn ExpertSource,
        layer: usize,
        x: &Rows,
        routed: &[RoutedExpert],
        wanted: &dyn Fn(ExpertId) -> bool,
    ) -> Rows {
        let top_k = routed.len() / x.rows();
        let id = |at: usize| ExpertId { layer, index: routed[at].expert as usize };
        let mut order: Vec<usize> = (0..routed.len()).filter(|&at| wanted(id(at))).collect();
        order.sort_unstable_by_key(|&at| (routed[at].expert, at));
        if order.is_empty() {
            return self.map_rows(x.rows(), x.width(), |_, sum| sum.fill(0.0));
        }
        let tokens: Vec<u32> = order.iter().map(|at| (at / top_k) as u32).collect();
        let groups: Vec<_> = order.chunk_by(|&a, &b| id(a) == id(b)).collect();
        let experts = source.fetch(&Vec::from_iter(groups.iter().map(|group| id(group[0]))));
        let input = Input::new(self, x, &[&experts[0].gate, &experts[0].up]);
        let mut shares = Vec::new();
        let mut first = 0;
        for (group, expert) in groups.iter().zip(&experts) {
            for matrix in expert.matrices() {
                matrix.bytes().read_ahead(0..matrix.bytes().len());
            }
            let share_count = group.len().div_ceil(input.max_tokens());
            for tokens in tokens[first..][..group.len()].chunks(group.len().div_ceil(share_count)) {
                shares.push(Share { expert, tokens, first });
                first += tokens.len();
            }
        }

        let mut outputs = Rows::new(order.len(), x.width());
        if shares.len() < SHARES_PER_THREAD * self.pool.threads() {
            self.run_experts(input, &shares, outputs.values_mut());
        } else {
            // One thread takes a share through all three matrices, so that what lies between them stays in its cache.
            let isa = self.isa;
            let layout = self.layout;
            let width = x.width();
            let out = Disjoint::new(outputs.values_mut());
            self.pool.run(shares.len(), &|task| {
                // SAFETY: each share has its own rows.
                let out = unsafe { out.part(shares[task].first * width, shares[task].tokens.len() * width) };
                Cpu::new(isa, Pool::alone(), layout, 0).run_experts(input, &shares[task..=task], out);
            });
        }

        let outputs = outputs.view();
        let mut places = vec![None; routed.len()];
        for (pair, &at) in order.iter().enumerate() {
            places[at] = Some(pair);
        }
        self.map_rows(
            x.rows(),
            x.width(),
            #[inline(always)]
            |row, sum| {
                sum.fill(0.0);
                for at in row * top_k..(row + 1) * top_k {
                    let Some(pair) = places[at] else { continue };
                    for (sum, output) in sum.iter_mut().zip(outputs.row(pair)) {
                        *sum += routed[at].weight * output;
                    }
                }
            },
        )
    }

    /// `out` has a row for each token of each share, in order.
    fn run_experts<'a>(&self, input: Input, shares: &[Share<'a>], out: &mut [f32]) {
        let first = shares[0].first;
        let width = shares[0].expert.gate.rows();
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

//! Routing, and experts with their tokens grouped, so that each one's weights are read once.

use super::math::silu;
use super::matmul::{Product, multiply};
use super::{Cpu, Rows};
use crate::{Expert, Routing};

/// One of a token's experts.
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Choice {
    pub expert: u32,
    pub weight: f32,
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
    pub fn mix_experts(&self, experts: &[Expert], x: &Rows, choices: &[Choice], wanted: impl Fn(u32) -> bool) -> Rows {
        let used = choices.len() / x.rows();
        let mut order: Vec<usize> = (0..choices.len()).filter(|&at| wanted(choices[at].expert)).collect();
        order.sort_unstable_by_key(|&at| (choices[at].expert, at));
        if order.is_empty() {
            return self.map_rows(x.rows(), x.width(), |_, sum| sum.fill(0.0));
        }
        let tokens: Vec<u32> = order.iter().map(|at| (at / used) as u32).collect();
        let (mut groups, mut start) = (Vec::new(), 0);
        for group in order.chunk_by(|&a, &b| choices[a].expert == choices[b].expert) {
            groups.push((&experts[choices[group[0]].expert as usize], start..start + group.len()));
            start += group.len();
        }
        let products = |which: usize, tokens| {
            groups.iter().map(move |(expert, rows)| {
                let tokens: &[u32] = tokens;
                Product { matrix: expert.matrices()[which], tokens: &tokens[rows.clone()] }
            })
        };
        for matrix in (0..3).flat_map(|which| groups.iter().map(move |(expert, _)| expert.matrices()[which])) {
            matrix.bytes().read_ahead(matrix.span(0..matrix.rows()));
        }

        let gates_then_ups = multiply(self, x, &products(0, &tokens).chain(products(1, &tokens)).collect::<Vec<_>>());
        let (both, pairs) = (gates_then_ups.view(), order.len());
        let hidden = self.map_rows(
            pairs,
            both.width,
            #[inline(always)]
            |pair, hidden| {
                for ((hidden, gate), up) in hidden.iter_mut().zip(both.row(pair)).zip(both.row(pairs + pair)) {
                    *hidden = silu(*gate) * up;
                }
            },
        );
        drop(gates_then_ups);
        let own_rows: Vec<u32> = (0..pairs as u32).collect();
        let outputs = multiply(self, &hidden, &products(2, &own_rows).collect::<Vec<_>>());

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
}

//! Experts with their tokens grouped, so that each one's weights are read once.

use super::elementwise::activate;
use super::matmul::{Input, Product, multiply};
use super::pool::Disjoint;
use super::{Cpu, Pool, Rows};
use crate::{Expert, ExpertId, ExpertSource, RoutedExpert};

/// With fewer, the threads work on each matrix together.
const SHARES_PER_THREAD: usize = 8;

/// An expert and some of its tokens, whose outputs are the rows from `first` on.
struct Share<'a> {
    expert: &'a Expert,
    tokens: &'a [u32],
    first: usize,
}

impl Cpu {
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
        let groups: Vec<_> = order.chunk_by(|&a, &b| id(a) == id(b)).collect();
        let fetched = source.fetch(&Vec::from_iter(groups.iter().map(|group| id(group[0]))));
        for expert in fetched.iter().filter_map(|expert| expert.get()) {
            for matrix in expert.matrices().into_iter().flatten() {
                matrix.bytes().read_ahead(0..matrix.bytes().len());
            }
        }
        let like = source.describe(id(order[0]));
        let input = Input::new(self, x, &[like.gate.as_ref().unwrap_or(&like.up), &like.up]);

        let mut outputs = Rows::new(order.len(), x.width());
        let mut places = vec![None; routed.len()];
        let mut done = 0;
        // Those that are present are computed while the others arrive.
        let mut left = Vec::from_iter(groups.into_iter().zip(&fetched));
        while let Some((_, next)) = left.first() {
            if left.iter().all(|(_, expert)| expert.get().is_none()) {
                next.wait();
            }
            let present = Vec::from_iter(left.extract_if(.., |(_, expert)| expert.get().is_some()));
            let mut tokens = Vec::new();
            for &at in present.iter().flat_map(|(group, _)| *group) {
                places[at] = Some(done + tokens.len());
                tokens.push((at / top_k) as u32);
            }
            let mut shares = Vec::new();
            let mut first = 0;
            for (group, expert) in present {
                let share_count = group.len().div_ceil(input.max_tokens());
                for tokens in tokens[first..][..group.len()].chunks(group.len().div_ceil(share_count)) {
                    shares.push(Share { expert: expert.wait(), tokens, first });
                    first += tokens.len();
                }
            }
            self.run_shares(input, &shares, &mut outputs.values_mut()[done * x.width()..][..first * x.width()]);
            done += first;
        }

        let outputs = outputs.view();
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
    fn run_shares(&self, input: Input, shares: &[Share], out: &mut [f32]) {
        if shares.len() < SHARES_PER_THREAD * self.pool.threads() {
            return self.run_experts(input, shares, out);
        }
        // One thread takes a share through all three matrices, so that what lies between them stays in its cache.
        let isa = self.isa;
        let precision = self.precision;
        let layout = self.layout;
        let width = shares[0].expert.down.rows();
        let out = Disjoint::new(out);
        self.pool.run(shares.len(), &|task| {
            // SAFETY: each share has its own rows.
            let out = unsafe { out.part(shares[task].first * width, shares[task].tokens.len() * width) };
            let alone = Cpu::new(isa, Pool::alone(), layout, 0).with_precision(precision);
            alone.run_experts(input, &shares[task..=task], out);
        });
    }

    fn run_experts<'a>(&self, input: Input, shares: &[Share<'a>], out: &mut [f32]) {
        let first = shares[0].first;
        let width = shares[0].expert.up.rows();
        let mut experts = Vec::new();
        let mut products = Vec::new();
        for &Share { expert, tokens, .. } in shares {
            experts.extend(std::iter::repeat_n(expert, tokens.len()));
            products.push(Product { matrix: &expert.up, tokens });
        }
        for &Share { expert, tokens, .. } in shares {
            products.extend(expert.gate.as_ref().map(|matrix| Product { matrix, tokens }));
        }
        let pairs = experts.len();
        let first_gate = if products.len() > shares.len() { pairs } else { 0 };
        let mut both = Rows::new(first_gate + pairs, width);
        multiply(self, input, &products, both.values_mut());
        let (ups, gates) = both.values_mut().split_at_mut(pairs * width);
        self.add_biases(&experts, 0, gates);
        self.add_biases(&experts, 1, ups);

        let both = both.view();
        let hidden = self.map_rows(
            pairs,
            width,
            #[inline(always)]
            |pair, hidden| {
                hidden.copy_from_slice(both.row(pair));
                activate(hidden, both.row(first_gate + pair), experts[pair].activation);
            },
        );
        let rows = Vec::from_iter(0..pairs as u32);
        let down = |share: &Share<'a>| Product {
            matrix: &share.expert.down,
            tokens: &rows[share.first - first..][..share.tokens.len()],
        };
        let downs: Vec<_> = shares.iter().map(down).collect();
        multiply(self, Input::new(self, &hidden, &[downs[0].matrix]), &downs, out);
        self.add_biases(&experts, 2, out);
    }

    /// `y` has a row for each of the experts, from their matrix of this number.
    fn add_biases(&self, experts: &[&Expert], matrix: usize, y: &mut [f32]) {
        if experts[0].biases.is_none() || y.is_empty() {
            return;
        }
        self.each_row(
            y,
            y.len() / experts.len(),
            #[inline(always)]
            |row, y| {
                let biases = experts[row].biases.as_ref().expect("a layer's experts are alike");
                for (y, bias) in y.iter_mut().zip(&biases[matrix]) {
                    *y += bias;
                }
            },
        );
    }
}

//! From a router's logits to each token's experts.

use super::Cpu;
use super::math::{sigmoid, softplus};
use crate::{ChoiceBias, RoutedExpert, Router, Routing, Scoring};

const TASK_ROWS: usize = 16;

impl Cpu {
    /// `routing.top_k` experts for each row, the likeliest first. A tie goes to the lower number.
    pub fn route(&self, router: &Router<Self>, routing: Routing) -> Vec<RoutedExpert> {
        let mut routed = vec![RoutedExpert { expert: 0, weight: 0.0 }; router.logits.rows() * routing.top_k];
        let logits = router.logits.view();
        let scales = router.scales;
        let (biases, bias_stride) = match router.bias {
            Some(ChoiceBias::AllRows(bias)) => (&bias[..], 0),
            Some(ChoiceBias::EachRow(biases)) => (biases.values(), logits.width),
            None => (&[][..], 0),
        };
        self.pool.pieces(&mut routed, TASK_ROWS * routing.top_k, |piece, routed| {
            let mut order = Vec::from_iter(0..logits.width);
            let mut ranks = vec![0.0; logits.width];
            for (row, routed) in (TASK_ROWS * piece..).zip(routed.chunks_exact_mut(routing.top_k)) {
                for (rank, &logit) in ranks.iter_mut().zip(logits.row(row)) {
                    *rank = score(logit, routing.scoring);
                }
                for (rank, bias) in ranks.iter_mut().zip(&biases[row * bias_stride..]) {
                    *rank += bias;
                }
                if routing.used_groups < routing.groups {
                    drop_weak_groups(&mut ranks, routing);
                }
                let chosen = best(&ranks, routing.top_k, &mut order);
                weigh(logits.row(row), chosen, routing, routed);
                if let Some(scales) = scales {
                    for routed in routed {
                        routed.weight *= scales[routed.expert as usize];
                    }
                }
            }
        });
        routed
    }
}

/// A softmax keeps the order of its logits, so they serve for the choice.
fn score(logit: f32, scoring: Scoring) -> f32 {
    match scoring {
        Scoring::Softmax => logit,
        Scoring::Sigmoid => sigmoid(logit),
        Scoring::SqrtSoftplus => softplus(logit).sqrt(),
    }
}

/// The places of the highest ranks, in order. `order` holds every place.
fn best<'a>(ranks: &[f32], count: usize, order: &'a mut [usize]) -> &'a [usize] {
    let better = |&a: &usize, &b: &usize| ranks[b].total_cmp(&ranks[a]).then(a.cmp(&b));
    order.select_nth_unstable_by(count - 1, better);
    order[..count].sort_unstable_by(better);
    &order[..count]
}

fn drop_weak_groups(ranks: &mut [f32], routing: Routing) {
    let size = ranks.len() / routing.groups;
    let mut members = Vec::from_iter(0..size);
    let mut group_ranks = Vec::new();
    for group in ranks.chunks_exact(size) {
        group_ranks.push(best(group, 2, &mut members).iter().map(|&member| group[member]).sum());
    }
    let mut groups = Vec::from_iter(0..routing.groups);
    best(&group_ranks, routing.used_groups, &mut groups);
    for group in &groups[routing.used_groups..] {
        ranks[group * size..][..size].fill(f32::MIN);
    }
}

fn weigh(logits: &[f32], chosen: &[usize], routing: Routing, routed: &mut [RoutedExpert]) {
    let odds = |expert: usize| match routing.scoring {
        Scoring::Softmax => (logits[expert] - logits[chosen[0]]).exp(),
        scoring => score(logits[expert], scoring),
    };
    let total = if routing.normalize {
        chosen.iter().map(|&expert| odds(expert)).sum::<f32>() + 1e-20
    } else if routing.scoring == Scoring::Softmax {
        (0..logits.len()).map(odds).sum()
    } else {
        1.0
    };
    for (routed, &expert) in routed.iter_mut().zip(chosen) {
        *routed = RoutedExpert { expert: expert as u32, weight: odds(expert) / total * routing.scale };
    }
}

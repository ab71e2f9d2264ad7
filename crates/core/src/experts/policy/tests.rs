//! Replays Granite's routing. `cargo test --release --workspace replay -- --nocapture` prints the table.

use super::*;

const LAYERS: usize = 24;
const EXPERTS: usize = 32;
const TOP_K: usize = 8;

/// For each token and layer, a bit for each chosen expert.
type Trace = [[u32; LAYERS]];

fn read(name: &str) -> Vec<[u32; LAYERS]> {
    let path = format!("{}/../../tests/fixtures/traces/{name}.bin", env!("CARGO_MANIFEST_DIR"));
    std::fs::read(path).unwrap().chunks(4 * LAYERS).map(bytemuck::pod_read_unaligned).collect()
}

fn members(set: u32) -> impl Iterator<Item = usize> {
    (0..EXPERTS).filter(move |expert| set >> expert & 1 == 1)
}

/// Hits and uploads. As on a GPU, a slot is useless for the one token during which its upload runs.
fn ours(cache: &mut CachePolicy, trace: &Trace, slots: usize) -> (u32, usize) {
    let mut hits = 0;
    let mut uploads = 0;
    cache.resize(slots);
    cache.fill();
    let mut arriving = Vec::<Upload>::new();
    for token in trace {
        for (layer, &chosen) in token.iter().enumerate() {
            let late = |index| arriving.iter().any(|upload| upload.expert == ExpertId { layer, index });
            hits +=
                members(chosen).filter(|&expert| cache.layers[layer].cached[expert] && !late(expert)).count() as u32;
            cache.observe(layer, members(chosen));
        }
        arriving = cache.admit(usize::MAX);
        uploads += arriving.len();
    }
    (hits, uploads)
}

/// After each token, keeps those of the cached and the just used experts with the lowest `rank`. Uploads take no time.
fn rival(trace: &Trace, slots: usize, rank: impl Fn(usize, usize, usize) -> usize) -> (u32, usize) {
    let mut hits = 0;
    let mut uploads = 0;
    for layer in 0..LAYERS {
        let mut cached = (1u32 << slots) - 1;
        for (time, token) in trace.iter().enumerate() {
            hits += (cached & token[layer]).count_ones();
            let mut kept: Vec<_> = members(cached | token[layer]).collect();
            kept.sort_by_cached_key(|&expert| (rank(time, layer, expert), cached >> expert & 1 == 0));
            let kept: u32 = kept[..slots].iter().map(|expert| 1 << expert).sum();
            uploads += (kept & !cached).count_ones() as usize;
            cached = kept;
        }
    }
    (hits, uploads)
}

/// The experts that the whole trace uses most.
fn best_static(trace: &Trace, slots: usize) -> u32 {
    let hits = |layer: usize| {
        let mut uses: [u32; EXPERTS] = std::array::from_fn(|e| trace.iter().map(|token| token[layer] >> e & 1).sum());
        uses.sort_unstable();
        uses[EXPERTS - slots..].iter().sum::<u32>()
    };
    (0..LAYERS).map(hits).sum()
}

#[test]
fn replay_hits_as_often_as_lru_with_a_quarter_of_its_uploads() {
    let mut holds = true;
    println!("| trace | capacity | Strata | LRU | static | optimum | uploads per token: Strata | LRU |");
    for (name, slots) in ["prose", "code"].into_iter().flat_map(|name| [3, 8, 16].map(|slots| (name, slots))) {
        let trace = read(name);
        let first_use = |tokens: &mut dyn Iterator<Item = &[u32; LAYERS]>, layer: usize, expert: usize| {
            tokens.take_while(|token| token[layer] >> expert & 1 == 0).count()
        };
        let lru =
            rival(&trace, slots, |time, layer, expert| first_use(&mut trace[..=time].iter().rev(), layer, expert));
        let optimum =
            rival(&trace, slots, |time, layer, expert| first_use(&mut trace[time + 1..].iter(), layer, expert));
        let ours = ours(&mut CachePolicy::new(LAYERS, EXPERTS), &trace, slots);
        let rates = [ours.0, lru.0, best_static(&trace, slots), optimum.0]
            .map(|hits| format!("{:.1}%", 100.0 * f64::from(hits) / (trace.len() * LAYERS * TOP_K) as f64));
        let uploads = [ours.1, lru.1].map(|uploads| format!("{:.1}", uploads as f64 / trace.len() as f64));
        println!("| {name} | {slots} of {EXPERTS} | {} | {} |", rates.join(" | "), uploads.join(" | "));
        holds &= ours.0 >= lru.0 && 4 * ours.1 <= lru.1;
    }
    assert!(holds);
}

#[test]
fn replay_hits_more_from_the_start_with_the_shares_of_another_text() {
    let mut earlier = CachePolicy::new(LAYERS, EXPERTS);
    ours(&mut earlier, &read("prose"), 8);
    let mut warm = CachePolicy::new(LAYERS, EXPERTS);
    warm.set_shares(&Vec::from_iter(earlier.shares()));
    let start = &read("code")[..8];
    let [cold, warm] = [CachePolicy::new(LAYERS, EXPERTS), warm].map(|mut cache| ours(&mut cache, start, 8).0);
    println!(
        "of {} uses in the first tokens, {cold} hit a cold cache and {warm} a warm one",
        start.len() * LAYERS * TOP_K
    );
    assert!(4 * warm > 5 * cold);
}

#[test]
fn no_expert_is_ever_in_two_slots_and_no_slot_stays_empty() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut cache = CachePolicy::new(3, 12);
    for _ in 0..2000 {
        let slots = if rng.u8(..20) == 0 { rng.usize(..=12) } else { cache.layers[0].slots.len() };
        let max_uploads = rng.usize(..6);
        cache.resize(slots);
        for layer in 0..3 {
            cache.observe(layer, rng.choose_multiple(0..12, 2));
        }
        if rng.u8(..10) == 0 {
            cache.fill();
        }
        let uploads = cache.admit(max_uploads).len();
        for layer in &cache.layers {
            let mut held: Vec<_> = layer.slots.iter().flatten().copied().collect();
            held.sort_unstable();
            assert_eq!(held, Vec::from_iter((0..12).filter(|&expert| layer.cached[expert])));
            assert!(uploads == max_uploads || (uploads < max_uploads && held.len() == slots));
        }
    }
}

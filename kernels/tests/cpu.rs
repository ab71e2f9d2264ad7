//! Every instruction set of this CPU against plain sums in f64, on seeded random shapes.

use std::ops::Range;

use fastrand::Rng;
use strata_kernels::cpu::{Cpu, Pool, Rows};
use strata_kernels::{
    Arena, Batch, BlockKind, CacheId, CacheLayout, CacheSpec, Device, Expert, Format, INDEX_BLOCK, Isa, KvType,
    Latents, Matrix, PAGE_TOKENS, Packing, Precision, Router, Routing, Softmax,
};

fn cpus() -> Vec<Cpu> {
    cpus_with(CacheLayout::new(KvType::F32)).collect()
}

fn cpus_with(layout: CacheLayout) -> impl Iterator<Item = Cpu> {
    Isa::available()
        .into_iter()
        .zip([3, 1, 2].into_iter().cycle())
        .map(move |(isa, threads)| Cpu::new(isa, Pool::new(threads).unwrap(), layout, 1 << 30))
}

fn random(rows: usize, width: usize, rng: &mut Rng) -> Rows {
    let mut x = Rows::new(rows, width);
    x.values_mut().fill_with(|| 2.0 * rng.f32() - 1.0);
    x
}

fn part(x: &Rows, rows: Range<usize>) -> Rows {
    let mut part = Rows::new(rows.len(), x.width());
    part.values_mut().copy_from_slice(&x.values()[rows.start * x.width()..rows.end * x.width()]);
    part
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn times(matrix: &Matrix, x: &[f32]) -> Vec<f64> {
    let mut weights = vec![0.0; matrix.cols()];
    let row = |row| {
        matrix.decode_row(row, &mut weights);
        dot(&weights, x)
    };
    (0..matrix.rows()).map(row).collect()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f64], limit: f64, case: &str) {
    assert_eq!(found.len(), expected.len(), "{case}");
    for (at, (&found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((f64::from(found) - expected).abs() < limit, "{case}: {found} at {at}, not {expected}");
    }
}

fn packed(matrix: &Matrix, isa: Isa, widens: bool) -> Matrix {
    let format = matrix.format();
    let Some(mut packing) = Packing::new(isa, format, matrix.rows(), false) else { return matrix.clone() };
    if widens {
        packing = packing.widened(format);
    }
    let mut bytes = Arena::new(packing.bytes(format, matrix.rows() * matrix.cols())).unwrap();
    bytes[..matrix.bytes().len()].copy_from_slice(matrix.bytes());
    packing.apply(format, matrix.cols(), &mut bytes);
    Matrix::packed(format, matrix.rows(), matrix.cols(), bytes.freeze(), Some(packing))
}

#[cfg(target_arch = "aarch64")]
#[test]
fn neon_is_among_the_tested_if_the_cpu_has_dot_products() {
    assert_eq!(cpus()[0].isa().name() == "neon", std::arch::is_aarch64_feature_detected!("dotprod"));
}

#[test]
fn products_are_right_and_the_same_in_any_batch_and_layout() {
    let mut rng = Rng::with_seed(1);
    for (cpu, &format) in cpus().iter().flat_map(|cpu| Format::ALL.iter().map(move |f| (cpu, f))) {
        for (rows, tokens) in [(rng.usize(1..16), 2), (rng.usize(16..100), 21), (1061, 3)] {
            let cols = format.block().0 * rng.usize(1..=800 / format.block().0);
            let matrix = Matrix::random(format, rows, cols, &mut rng).unwrap();
            let mut x = random(tokens, cols, &mut rng);
            // Values that int8 holds exactly, so that a wrong weight cannot hide in the rounding.
            for (at, value) in x.values_mut().iter_mut().enumerate() {
                *value = if (at % cols).is_multiple_of(32) { 1.0 } else { (*value * 127.0).round() / 127.0 };
            }
            let case = format!("{} {format} {rows}x{cols}", cpu.isa().name());
            let y = cpu.linear(&matrix, &x);
            let [packed, wide] = [false, true].map(|widens| packed(&matrix, cpu.isa(), widens));
            let expected: Vec<_> = x.values().chunks(cols).flat_map(|x| times(&wide, x)).collect();
            assert_close(y.values(), &expected, 2e-5, &case);
            for matrix in [&matrix, &packed, &wide] {
                assert_eq!(cpu.linear(matrix, &x).values(), y.values(), "{case}");
                assert_eq!(cpu.linear(matrix, &part(&x, 1..2)).values(), &y.values()[rows..2 * rows], "{case}");
            }
        }
    }
}

#[test]
fn grouped_and_unrounded_products_are_right() {
    let mut rng = Rng::with_seed(7);
    for (cpu, format) in cpus().into_iter().zip([Format::Q4_K, Format::MXFP4, Format::BF16, Format::Q5_0]) {
        let matrix = packed(&Matrix::random(format, 3 * 48, 256, &mut rng).unwrap(), cpu.isa(), false);
        let x = random(rng.usize(1..40), 3 * 256, &mut rng);
        let mut expected = Vec::new();
        for (number, x) in x.values().chunks(256).enumerate() {
            expected.extend(&times(&matrix, x)[number % 3 * 48..][..48]);
        }
        assert_close(cpu.grouped_linear(&matrix, &x).values(), &expected, 2e-2, format.name());
        let exact = cpu.with_precision(Precision::F32);
        assert_close(exact.grouped_linear(&matrix, &x).values(), &expected, 2e-5, format.name());
    }
}

#[test]
fn the_largest_codes_do_not_overflow() {
    for (cpu, &format) in cpus().iter().flat_map(|cpu| Format::ALL.iter().map(move |f| (cpu, f))) {
        let matrix = Matrix::random(format, 64, 256, &mut Rng::with_seed(2)).unwrap();
        let mut x = Rows::new(64, 256);
        for (row, x) in x.values_mut().chunks_mut(256).enumerate() {
            matrix.decode_row(row, x);
            for x in x.iter_mut() {
                *x = if row < 2 { 1.0 - 2.0 * row as f32 } else { x.signum() };
            }
        }
        let expected: Vec<_> = x.values().chunks(256).flat_map(|x| times(&matrix, x)).collect();
        assert_close(cpu.linear(&matrix, &x).values(), &expected, 1e-4, &format!("{} {format}", cpu.isa().name()));
    }
}

#[test]
fn experts_are_the_weighted_sum_of_the_chosen() {
    let mut rng = Rng::with_seed(3);
    let routing = Routing::softmax(3);
    for (format, limit) in [(Format::F16, 1e-5), (Format::Q8_0, 1e-2)] {
        let mut matrix = |rows, cols| Matrix::random(format, rows, cols, &mut rng).unwrap();
        let experts: Vec<_> =
            (0..7).map(|_| Expert::swiglu([matrix(96, 64), matrix(96, 64), matrix(64, 96)])).collect();
        let x = random(40, 64, &mut rng);
        let logits = random(40, 7, &mut rng);
        let mut expected = vec![0.0; 40 * 64];
        for ((sum, x), logits) in expected.chunks_mut(64).zip(x.values().chunks(64)).zip(logits.values().chunks(7)) {
            let chosen = (0..7).filter(|&e| logits.iter().filter(|&&other| other > logits[e]).count() < 3);
            let total: f32 = chosen.clone().map(|e| logits[e].exp()).sum();
            for e in chosen.filter(|&e| e != 4) {
                let both = times(experts[e].gate.as_ref().unwrap(), x).into_iter().zip(times(&experts[e].up, x));
                let hidden: Vec<_> = both.map(|(gate, up)| (gate / (1.0 + (-gate).exp()) * up) as f32).collect();
                let weight = f64::from(logits[e].exp() / total);
                for (sum, y) in sum.iter_mut().zip(times(&experts[e].down, &hidden)) {
                    *sum += weight * y;
                }
            }
        }
        let source = vec![experts];
        for cpu in cpus() {
            let mix = |x: &Rows, logits: &Rows| {
                cpu.mix_experts(&source, 0, x, &cpu.route(&Router::new(logits), routing), &|id| id.index != 4)
            };
            let all = mix(&x, &logits);
            assert_close(all.values(), &expected, limit, cpu.isa().name());
            assert_eq!(mix(&part(&x, 9..10), &part(&logits, 9..10)).values(), part(&all, 9..10).values());
        }
    }
}

/// One sequence, pass after pass. `work` gets the rows of each.
fn in_chunks(cpu: &Cpu, chunks: &[usize], work: impl Fn(Range<usize>) -> Rows) -> Vec<f32> {
    let pages = chunks.iter().sum::<usize>().div_ceil(PAGE_TOKENS);
    let pages: Vec<_> = (0..pages).map(|_| cpu.allocate(BlockKind::Page).unwrap()).collect();
    let state = cpu.allocate(BlockKind::State);
    let mut start = 0;
    let mut out = Vec::new();
    for &tokens in chunks {
        let mut batch = Batch::default();
        batch.push(start..start + tokens, pages.iter().copied(), state, 0);
        cpu.begin(&batch);
        out.extend(work(start..start + tokens).values());
        start += tokens;
    }
    out
}

fn attend(cpu: &Cpu, cache: CacheId, qkv: &[Rows; 3], chunks: &[usize], scale: f32) -> Vec<f32> {
    in_chunks(cpu, chunks, |rows| {
        cpu.attend(cache, qkv.each_ref().map(|x| part(x, rows.clone())).each_ref(), Softmax::scaled(scale))
    })
}

/// Something else comes first in both kinds of block.
fn layout_of(kv: KvType) -> CacheLayout {
    let mut layout = CacheLayout::new(kv);
    layout.add(CacheSpec::Kv { heads: 3, dim: 128 });
    layout.add(CacheSpec::State { floats: 16 });
    layout
}

fn head(x: &Rows, row: usize, head: usize, dim: usize) -> &[f32] {
    &x.values()[row * x.width() + head * dim..][..dim]
}

fn weighted_mean(query: &[f32], keys_values: &[[&[f32]; 2]], scale: f32, sink: f32) -> Vec<f64> {
    let mut sums = vec![0.0; keys_values[0][1].len()];
    let mut total = f64::from(sink).exp();
    for [key, values] in keys_values {
        let odds = (f64::from(scale) * dot(query, key)).exp();
        total += odds;
        for (sum, &value) in sums.iter_mut().zip(*values) {
            *sum += odds * f64::from(value);
        }
    }
    sums.iter().map(|sum| sum / total).collect()
}

const CHUNKS: [usize; 11] = [1, 2, 29, 1, 222, 1, 1, 300, 40, 1, 2];

#[test]
fn attention_is_right_and_the_same_in_any_chunks() {
    let tokens = CHUNKS.iter().sum();
    let mut rng = Rng::with_seed(4);
    for (kv, limit, group, dim) in [(KvType::F32, 1e-5, 1, 32), (KvType::F16, 2e-3, 7, 64), (KvType::Int8, 2e-2, 2, 96)]
    {
        for window in [None, Some(rng.usize(1..64)), Some(rng.usize(200..300))] {
            let qkv = [2 * group, 2, 2].map(|heads| random(tokens, heads * dim, &mut rng));
            let scale = 6.0 / (dim as f32).sqrt();
            let mut expected = Vec::new();
            for (row, h) in (0..tokens).flat_map(|row| (0..2 * group).map(move |h| (row, h))) {
                let first = (row + 1).saturating_sub(window.unwrap_or(tokens));
                let seen = Vec::from_iter((first..=row).map(|t| [1, 2].map(|x| head(&qkv[x], t, h / group, dim))));
                expected.extend(weighted_mean(head(&qkv[0], row, h, dim), &seen, scale, f32::MIN));
            }
            let mut layout = layout_of(kv);
            let cache = layout.add(window.map_or(CacheSpec::Kv { heads: 2, dim }, |tokens| CacheSpec::Window {
                heads: 2,
                dim,
                tokens,
            }));
            for cpu in cpus_with(layout) {
                let whole = attend(&cpu, cache, &qkv, &[tokens], scale);
                let case = format!("{} {kv:?} {window:?}", cpu.isa().name());
                assert_close(&whole, &expected, limit, &case);
                assert!(whole == attend(&cpu, cache, &qkv, &CHUNKS, scale), "{case}");
            }
        }
    }
}

#[test]
fn latent_attention_is_right_and_the_same_in_any_chunks() {
    const DIM: usize = 96;
    const VALUES: usize = 64;
    let tokens = CHUNKS.iter().sum();
    let mut rng = Rng::with_seed(8);
    for (kv, limit, heads, window, ratio) in
        [(KvType::F32, 1e-5, 3, 0, 1), (KvType::F16, 2e-3, 11, 40, 4), (KvType::Int8, 2e-2, 1, 150, 128)]
    {
        let [queries, recent, pooled] = [heads, 1, 1].map(|heads| random(tokens, heads * DIM, &mut rng));
        let sinks = random(1, heads, &mut rng).values().to_vec();
        let mut expected = Vec::new();
        for (row, h) in (0..tokens).flat_map(|row| (0..heads).map(move |h| (row, h))) {
            let in_window = ((row + 1).saturating_sub(window)..=row).map(|t| head(&recent, t, 0, DIM));
            let in_pages = (ratio - 1..=row).step_by(ratio).map(|t| head(&pooled, t, 0, DIM));
            let seen = Vec::from_iter(in_window.chain(in_pages).map(|latent| [latent, &latent[..VALUES]]));
            expected.extend(weighted_mean(head(&queries, row, h, DIM), &seen, 0.5, sinks[h]));
        }
        let mut layout = layout_of(kv);
        let window = (window > 0).then(|| layout.add(CacheSpec::LatentWindow { dim: DIM, tokens: window }));
        let paged = layout.add(CacheSpec::Latents { dim: DIM, ratio });
        for cpu in cpus_with(layout) {
            let work = |rows: Range<usize>| {
                let [queries, recent, pooled] = [&queries, &recent, &pooled].map(|x| part(x, rows.clone()));
                let window = window.map(|cache| Latents { cache, rows: &recent });
                let softmax = Softmax { sinks: Some(&sinks), ..Softmax::scaled(0.5) };
                cpu.attend_latents(window, Some(Latents { cache: paged, rows: &pooled }), &queries, VALUES, softmax)
            };
            let whole = in_chunks(&cpu, &[tokens], work);
            let case = format!("{} {kv:?}", cpu.isa().name());
            assert_close(&whole, &expected, limit, &case);
            assert!(whole == in_chunks(&cpu, &CHUNKS, work), "{case}");
        }
    }
}

#[test]
fn a_deep_context_gives_the_same_bits_in_waves_of_spans() {
    const TOKENS: usize = 2600;
    let mut rng = Rng::with_seed(5);
    let mut layout = CacheLayout::new(KvType::F16);
    let cache = layout.add(CacheSpec::Kv { heads: 1, dim: 256 });
    let cpu = Cpu::new(Isa::available()[0], Pool::new(3).unwrap(), layout, usize::MAX);
    let pages: Vec<_> = (0..TOKENS.div_ceil(PAGE_TOKENS)).map(|_| cpu.allocate(BlockKind::Page).unwrap()).collect();
    let keys = random(TOKENS, 256, &mut rng);
    let attend = |queries: &Rows, start: usize| {
        let mut batch = Batch::default();
        batch.push(start..TOKENS, pages.iter().copied(), None, 0);
        cpu.begin(&batch);
        let keys = part(&keys, start..TOKENS);
        cpu.attend(cache, [queries, &keys, &keys], Softmax::scaled(0.1))
    };
    attend(&keys, 0);
    // The partials of 23 tokens with 32 heads fill the scratch with five spans. 24 tokens keep every thread busy.
    let queries = random(24, 32 * 256, &mut rng);
    let in_turn = attend(&queries, TOKENS - 24);
    assert!(attend(&part(&queries, 1..24), TOKENS - 23).values() == part(&in_turn, 1..24).values());
}

#[test]
fn sparse_attention_reads_only_what_it_selects() {
    const TOKENS: usize = 1203;
    const BUDGET: usize = 70;
    let mut rng = Rng::with_seed(6);
    let is_chosen = |token: usize| token / INDEX_BLOCK % 4 == 1 && token < 16 * BUDGET || token >= TOKENS - 3;
    for kv in [KvType::F32, KvType::F16, KvType::Int8] {
        let mut layout = layout_of(kv);
        let cache = layout.add(CacheSpec::Kv { heads: 2, dim: 32 });
        let index = layout.add(CacheSpec::IndexKeys { dim: 16 });
        let mut qkv = [6, 2, 2].map(|heads| random(TOKENS, heads * 32, &mut rng));
        let mut index_keys = Rows::new(TOKENS, 16);
        let mut chosen = [Vec::new(), Vec::new(), Vec::new()];
        for token in 0..TOKENS {
            index_keys.values_mut()[16 * token..][..16].fill(f32::from(is_chosen(token)));
            for (rows, chosen) in qkv.iter_mut().zip(&mut chosen) {
                let width = rows.width();
                let row = &mut rows.values_mut()[token * width..][..width];
                if is_chosen(token) { chosen.extend_from_slice(row) } else { row.fill(f32::NAN) }
            }
        }
        let count = BUDGET * INDEX_BLOCK + 3;
        let chosen = chosen.map(|values| {
            let mut rows = Rows::new(count, values.len() / count);
            rows.values_mut().copy_from_slice(&values);
            rows
        });
        for cpu in cpus_with(layout) {
            let dense = attend(&cpu, cache, &chosen, &[count], 0.5);
            let mut batch = Batch::default();
            batch.push(0..TOKENS, std::iter::repeat_with(|| cpu.allocate(BlockKind::Page).unwrap()), None, 0);
            cpu.begin(&batch);
            let selection = cpu.select(index, [&index_keys; 2], None, BUDGET);
            let sparse =
                cpu.attend(cache, qkv.each_ref(), Softmax { selection: selection.as_ref(), ..Softmax::scaled(0.5) });
            assert_eq!(part(&sparse, TOKENS - 3..TOKENS).values(), &dense[(count - 3) * 6 * 32..], "{kv:?}");
        }
    }
}

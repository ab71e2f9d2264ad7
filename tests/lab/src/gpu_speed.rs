//! The experts of one Qwen3.8-Flash-Next layer, with routing, gating and summing included in the time.

use std::rc::Rc;
use std::time::Instant;

use strata_kernels::cpu::{Cpu, Pool};
use strata_kernels::cuda::{Allotment, Cuda, Experts, Gpu, Residence};
use strata_kernels::{Batch, BlockKind, Device, Expert, Format, Isa, Matrix, Routing};

use crate::Result;
use crate::kernels::LAYOUT;

const HIDDEN: usize = 2560;
const WIDTH: usize = 640;
const EXPERTS: usize = 512;
const ROUTING: Routing = Routing { used: 10, normalize: true };
/// More than a cache holds, even for one token.
const ROUNDS: usize = 32;

pub fn run() -> Result {
    use Format::*;
    let gpu = Gpu::open(0)?;
    println!(
        "| gate and up | down | 32 tokens, GB/s | share of {:.0} | 1 token, µs | upload, GB/s |",
        gpu.bandwidth() / 1e9
    );
    for (wide, narrow) in [(Q8_0, Q8_0), (Q4_K, Q5_1), (IQ4_XS, IQ4_NL), (IQ3_S, IQ4_NL), (IQ2_XXS, Q2_0), (Q2_0, Q2_0)]
    {
        measure(&gpu, wide, narrow)?;
    }
    Ok(())
}

fn measure(gpu: &Rc<Gpu>, wide: Format, narrow: Format) -> Result {
    let allotment = Allotment { weights: 0, workspace: 64 << 20, blocks: 64 << 20 };
    let cuda = Cuda::new(gpu, Cpu::new(Isa::available()[0], Pool::new(1)?, LAYOUT, 0), allotment)?;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut matrix =
        |format, rows, cols| Matrix::random(format, rows, cols, &mut rng).inspect(|m| _ = gpu.pin(m.bytes()));
    let expert = Expert {
        gate: matrix(wide, WIDTH, HIDDEN)?,
        up: matrix(wide, WIDTH, HIDDEN)?,
        down: matrix(narrow, HIDDEN, WIDTH)?,
    };
    let gigabytes = expert.matrices().iter().map(|matrix| matrix.bytes().len()).sum::<usize>() as f64 / 1e9;

    let mut residence = Residence::new(&cuda, vec![vec![expert; EXPERTS]])?;
    (0..EXPERTS).all(|_| residence.grow()).then_some(()).ok_or("no room for one layer's experts")?;
    let start = Instant::now();
    (0..EXPERTS).for_each(|slot| residence.upload(0, slot, slot));
    residence.settle(true);
    let upload = EXPERTS as f64 * gigabytes / start.elapsed().as_secs_f64();

    let (mut experts, page) = (Experts::new(&cuda, residence, ROUTING.used)?, cuda.allocate(BlockKind::Page));
    let mut seconds = |tokens: usize, rounds: usize| -> Result<f64> {
        let (mut batch, mut best) = (Batch::default(), f64::MAX);
        batch.push(0..tokens, page, None, 0);
        for _ in 0..6 {
            experts.residence.start_pass(&cuda, false);
            cuda.begin(&batch);
            let x = cuda.input(HIDDEN, &|_, values| values.fill(0.5));
            // No two tokens share an expert.
            let choose = |round: usize| {
                cuda.input(EXPERTS, &|row, logits| {
                    logits.fill(0.0);
                    (0..ROUTING.used).for_each(|i| logits[((round * tokens + row) * ROUTING.used + i) % EXPERTS] = 1.0);
                })
            };
            let logits: Vec<_> = (0..ROUNDS).map(choose).collect();
            let start = Instant::now();
            for logits in logits.iter().cycle().take(rounds) {
                let pending = experts.begin(&cuda, 0, &x, logits, ROUTING);
                experts.finish(&cuda, pending);
            }
            cuda.read(None, &mut Vec::new())?;
            best = best.min(start.elapsed().as_secs_f64());
        }
        Ok(best / rounds as f64)
    };
    let (speed, micros) =
        ((32 * ROUTING.used) as f64 * gigabytes / seconds(32, ROUNDS)?, 1e6 * seconds(1, 16 * ROUNDS)?);
    println!("| {wide} | {narrow} | {speed:.0} | {:.0}% | {micros:.1} | {upload:.1} |", 1e11 * speed / gpu.bandwidth());
    Ok(())
}

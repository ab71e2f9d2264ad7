use strata_kernels::cuda::{Case, Gpu};
use strata_kernels::{DeltaRule, Format, KvType, Layout};

use crate::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// Add the sizes of real models, which the stand-in driver is too slow for
    #[arg(long)]
    large: bool,
}

pub const LAYOUT: Layout =
    Layout { kv: KvType::F16, attention_layers: 1, kv_heads: 2, head_dim: 32, index_dim: 32, state_floats: 0 };

pub fn run(arguments: &Arguments) -> Result {
    let (gpu, mut failures) = (Gpu::open(0)?, 0);
    let cases = cases(arguments.large);
    for (case, layout) in &cases {
        if let Err(error) = case.check(&gpu, *layout) {
            gpu.fault().map_err(|fault| format!("{fault}, in {case:?}"))?;
            println!("{error}, with {layout:?}");
            failures += 1;
        }
    }
    println!("kernels: {} of {} cases match the CPU on {}", cases.len() - failures, cases.len(), gpu.name());
    if failures > 0 { Err("some kernels are wrong".into()) } else { Ok(()) }
}

/// Sizes are ragged wherever the operation allows it.
fn cases(large: bool) -> Vec<(Case, Layout)> {
    let mut cases = Vec::new();
    for &format in Format::ALL {
        let cols = if format.is_float() { 70 } else { 3 * format.block().0 };
        let mut shapes = vec![(37, cols, 1), (3, 2304, 1), (70, cols, 7), (37, cols, 33), (130, 256, 130)];
        shapes.extend([(2560, 2560, 1), (640, 2560, 5), (320, 10240, 4), (1000, 2560, 300)].iter().filter(|_| large));
        cases.extend(
            shapes.into_iter().map(|(rows, cols, tokens)| (Case::Linear { format, rows, cols, tokens }, LAYOUT)),
        );
    }
    for kv in [KvType::F32, KvType::F16, KvType::Int8] {
        let mut shapes = vec![(32, 1, 70, None), (96, 3, 70, Some(5)), (256, 12, 35, None), (160, 2, 35, Some(3))];
        shapes
            .extend([(256, 12, 250, Some(100)), (64, 2, 700, None), (128, 4, 400, Some(512))].iter().filter(|_| large));
        for (head_dim, group, tokens, budget) in shapes {
            let mut passes = vec![[tokens, 3]; if tokens > 100 { 12 } else { 1 }];
            passes.extend([[1, 33], [1, 1], [1, 0], [5, 2]]);
            cases.push((Case::Attention { group, passes, budget }, Layout { kv, head_dim, ..LAYOUT }));
        }
    }
    for (key_dim, value_dim) in [(24, 8), (128, 128)] {
        let rule = DeltaRule { key_heads: 2, value_heads: 4, key_dim, value_dim, state_offset: 0 };
        cases
            .push((Case::Recurrent { rule, passes: vec![[if large { 300 } else { 12 }, 2], [1, 10], [1, 1]] }, LAYOUT));
    }
    cases.extend([(1, 2560), (40, 96)].map(|(tokens, width)| (Case::Rows { tokens, width }, LAYOUT)));
    for (kv, patches, head_dim) in [(KvType::F32, 70, 72usize), (KvType::F16, 290, 16), (KvType::F16, 4, 64)] {
        cases.push((
            Case::Image { patches, head_dim },
            Layout { kv, head_dim: head_dim.next_multiple_of(32), ..LAYOUT },
        ));
    }
    cases
}

//! Runs the same operations on the GPU and on the CPU, and compares.

use std::rc::Rc;

use fastrand::Rng;

use super::{Allotment, Cuda, Gpu};
use crate::cpu::{Cpu, Pool};
use crate::{
    Activation, Batch, BlockId, BlockKind, Convolution, DeltaRule, Device, DeviceError, Format, Gelu, Isa, Layout,
    Matrix, PAGE_TOKENS, Rotation,
};

const MEMORY_BYTES: usize = 64 << 20;

#[derive(Debug, Clone)]
pub enum Case {
    Linear {
        format: Format,
        rows: usize,
        cols: usize,
        tokens: usize,
    },
    /// Two sequences grow by these numbers of tokens, pass after pass. With a budget, attention is sparse.
    Attention {
        group: usize,
        passes: Vec<[usize; 2]>,
        budget: Option<usize>,
    },
    Recurrent {
        rule: DeltaRule,
        passes: Vec<[usize; 2]>,
    },
    /// Norms, gates, rope and residual streams.
    Rows {
        tokens: usize,
        width: usize,
    },
    /// What a vision encoder does, on an even number of patches with heads of `head_dim` before they are padded.
    Image {
        patches: usize,
        head_dim: usize,
    },
}

impl Case {
    /// Fails if the results' distance, as a share of their length, is more than rounding explains.
    pub fn check(&self, gpu: &Rc<Gpu>, layout: Layout) -> Result<f32, DeviceError> {
        let layout = Layout { attention_layers: 1, state_floats: 1 << 18, ..layout };
        let pool = Pool::new(1).map_err(|error| DeviceError(error.to_string()))?;
        let allotment = Allotment { weights: MEMORY_BYTES / 8, workspace: MEMORY_BYTES / 2, blocks: MEMORY_BYTES };
        let cuda = Cuda::new(gpu, Cpu::new(Isa::available()[0], pool, layout, MEMORY_BYTES), allotment)?;
        let (found, expected) = (self.run(&cuda, layout)?, self.run(cuda.cpu(), layout)?);
        let length = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
        let distance = length(&mut found.iter().zip(&expected).map(|(found, expected)| found - expected));
        let share = distance / length(&mut expected.iter().copied());
        let limit = match self {
            // The CPU rounds activations to int8, and tensor cores to f16.
            Self::Linear { format, .. } if !format.is_float() => 1e-2,
            Self::Attention { .. } | Self::Image { .. } if layout.kv != crate::KvType::F32 => 3e-3,
            _ => 2e-5,
        };
        if share <= limit && found.len() == expected.len() {
            return Ok(share);
        }
        Err(DeviceError(format!("the GPU's result differs from the CPU's by {share:.1e} in {self:?}")))
    }

    fn run<D: Device>(&self, device: &D, layout: Layout) -> Result<Vec<f32>, DeviceError> {
        let mut trial = Trial { device, rng: Rng::with_seed(1), results: Vec::new() };
        match *self {
            Self::Linear { format, rows, cols, tokens } => {
                let matrix = Matrix::random(format, rows, cols, &mut trial.rng);
                let matrix = device.matrix(matrix.map_err(|error| DeviceError(error.to_string()))?)?;
                trial.grow(&[[tokens, 0]], |trial| device.linear(&matrix, &trial.input(cols)))?;
            }
            Self::Attention { group, ref passes, budget } => trial.grow(passes, |trial| {
                let index =
                    budget.map(|budget| (trial.input(2 * layout.index_dim), trial.input(layout.index_dim), budget));
                let selection = index.and_then(|(queries, keys, budget)| device.select(0, &queries, &keys, budget));
                let [q, k, v] = [group, 1, 1].map(|heads| trial.input(heads * layout.kv_heads * layout.head_dim));
                device.attend(0, [&q, &k, &v], 4.0 / (layout.head_dim as f32).sqrt(), selection.as_ref())
            })?,
            Self::Recurrent { rule, ref passes } => {
                let (heads, inner) = (rule.value_heads, rule.value_heads * rule.value_dim);
                let (width, state_offset) = (2 * rule.key_heads * rule.key_dim + inner, inner * rule.key_dim);
                let (taps, rate, bias) =
                    (trial.vector(4 * width)?, device.vector(vec![-0.3; heads])?, trial.vector(heads)?);
                trial.grow(passes, |trial| {
                    let convolution = Convolution { kernel: 4, dilation: 3, silu: true, state_offset };
                    let qkv = device.convolve(&trial.input(width), &taps, convolution);
                    device.delta_rule(&qkv, [&trial.input(heads), &trial.input(heads)], [&rate, &bias], rule)
                })?;
            }
            Self::Rows { tokens, width } => {
                let weights = trial.vector(4 * width)?;
                trial.grow(&[[tokens, 1]], |trial| {
                    let mut x = device.repeat(&trial.input(width), 4);
                    device.inject(&mut x, &trial.input(width), &trial.input(4));
                    x = device.norm(&x, &weights, width, 1e-6);
                    let found = device.match_streams(&x, &trial.input(4 * width), &trial.input(width));
                    device.add(&mut x, &found, 0.5);
                    x = device.mix_streams(&x, &trial.input(4 * width), 4);
                    device.gate(&mut x, &trial.input(width), Activation::Silu);
                    device.gate(&mut x, &trial.input(1), Activation::Sigmoid);
                    device.silu(&mut x, 2.0);
                    for adjacent in [false, true] {
                        device.rotate(&mut x, &trial.input(16), Rotation { head_dim: 32, adjacent });
                    }
                    device.outputs(&x)
                })?;
            }
            Self::Image { patches, head_dim } => {
                let width = layout.kv_heads * head_dim;
                let (weights, bias, joined_bias) =
                    (trial.vector(width)?, trial.vector(width)?, trial.vector(2 * width)?);
                let pages = (0..patches.div_ceil(PAGE_TOKENS)).map(|_| allocate(device, BlockKind::Page));
                device.begin(&Batch::image(patches, &pages.collect::<Result<Vec<_>, _>>()?));
                let [q, k, v] = [None, Some(Gelu::Tanh), Some(Gelu::Erf)].map(|gelu| {
                    let mut x = device.layer_norm(&trial.input(width), [&weights, &bias], 1e-6);
                    device.bias(&mut x, &bias, gelu);
                    device.resize_heads(&x, head_dim, layout.head_dim)
                });
                let heads = device.attend(0, [&q, &k, &v], 4.0 / (head_dim as f32).sqrt(), None);
                let mut x = device.reshape(device.resize_heads(&heads, layout.head_dim, head_dim), 2 * width);
                device.bias(&mut x, &joined_bias, None);
                device.read(Some(&x), &mut trial.results)?;
            }
        }
        Ok(trial.results)
    }
}

struct Trial<'a, D> {
    device: &'a D,
    rng: Rng,
    results: Vec<f32>,
}

fn allocate(device: &impl Device, kind: BlockKind) -> Result<BlockId, DeviceError> {
    device.allocate(kind).ok_or_else(|| DeviceError("no room for the GPU's check".into()))
}

fn randomize(values: &mut [f32], mut rng: Rng) {
    values.fill_with(|| 2.0 * rng.f32() - 1.0);
}

impl<D: Device> Trial<'_, D> {
    fn input(&mut self, width: usize) -> D::Buffer {
        let seed = self.rng.u64(..);
        self.device.input(width, &|row, values| randomize(values, Rng::with_seed(seed ^ (row as u64) << 32)))
    }

    fn vector(&mut self, len: usize) -> Result<D::Vector, DeviceError> {
        let mut values = vec![0.0; len];
        randomize(&mut values, self.rng.fork());
        self.device.vector(values)
    }

    fn grow(&mut self, passes: &[[usize; 2]], work: impl Fn(&mut Self) -> D::Buffer) -> Result<(), DeviceError> {
        let device = self.device;
        let allocate = |kind| allocate(device, kind);
        let mut sequences =
            [(0, Vec::new(), allocate(BlockKind::State)?), (0, Vec::new(), allocate(BlockKind::State)?)];
        for pass in passes {
            let (mut batch, mut values) = (Batch::default(), Vec::new());
            for ((len, pages, state), &tokens) in sequences.iter_mut().zip(pass).filter(|&(_, &tokens)| tokens > 0) {
                *len += tokens;
                while pages.len() * PAGE_TOKENS < *len {
                    pages.push(allocate(BlockKind::Page)?);
                }
                batch.push(*len - tokens..*len, pages.iter().copied(), Some(*state), tokens.min(2));
            }
            device.begin(&batch);
            device.read(Some(&work(self)), &mut values)?;
            self.results.extend(values);
        }
        Ok(())
    }
}

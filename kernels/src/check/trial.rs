//! One case on one device, with inputs that are the same on every device.

use fastrand::Rng;

use super::experts::MoeDevice;
use super::{Case, Mixture, Operation};
use crate::{
    Activation, Batch, BlockId, BlockKind, CacheId, ChoiceBias, Convolution, DeviceError, Format, Function, Heads,
    MIXED_STREAMS, Matrix, Norm, PAGE_TOKENS, Pooling, Recurrence, RecurrenceInputs, Rope, Router, Rule,
    STREAM_WEIGHTS, Scoring, Sinkhorn,
};

/// Of a convolution: more than one block of threads takes.
pub(super) const CHANNELS: usize = 272;
const STREAMS: usize = 4;
/// Whole blocks of every format.
pub(super) const FUSED_WIDTH: usize = 256;
pub(super) const FUSED_CONVOLUTION: Convolution = Convolution { kernel: 4, dilation: 1, silu: true };

/// Each pass's results.
pub(super) type Results = Result<Vec<Vec<f32>>, DeviceError>;

pub(super) struct Trial<'a, D> {
    pub device: &'a D,
    pub case: &'a Case,
    pub caches: &'a [CacheId],
    state_bytes: usize,
    rng: Rng,
    /// Of the running pass: the later half of each sequence's rows.
    output_rows: usize,
}

struct Sequence {
    len: usize,
    pages: Vec<BlockId>,
    state: Option<BlockId>,
}

impl<'a, D: MoeDevice> Trial<'a, D> {
    pub fn new(device: &'a D, case: &'a Case, caches: &'a [CacheId], state_bytes: usize) -> Self {
        Self { device, case, caches, state_bytes, rng: Rng::with_seed(1), output_rows: 0 }
    }

    pub fn run(mut self) -> Results {
        let device = self.device;
        match self.case.operation {
            Operation::Linear { format, rows, cols } => {
                let matrix = device.matrix(random_matrix(format, rows, cols, &mut self.rng)?)?;
                self.each_pass(|trial| device.linear(&matrix, &trial.product_input(cols, format)))
            }
            Operation::Rows { width } => self.rows(width),
            Operation::HyperConnection { width } => self.hyper_connection(width),
            Operation::Fused { format } => self.fused(format),
            Operation::Attention(attention) => self.attention(attention),
            Operation::Convolution(convolution) => self.convolution(convolution),
            Operation::GroupedLinear { format, rows, cols, groups } => {
                let matrix = device.matrix(random_matrix(format, groups * rows, cols, &mut self.rng)?)?;
                self.each_pass(|trial| device.grouped_linear(&matrix, &trial.product_input(groups * cols, format)))
            }
            Operation::MixedStreams { width, sinkhorn } => self.mixed_streams(width, sinkhorn),
            Operation::LatentAttention(attention) => self.latent_attention(attention),
            Operation::Pooling(pooling) => self.pooling(pooling),
            Operation::Recurrence(recurrence) => self.recurrence(recurrence),
            Operation::Experts(mixture) => self.experts(mixture),
            Operation::Image { heads, head_dim } => self.image(heads, head_dim),
        }
    }

    fn rows(&mut self, width: usize) -> Results {
        let device = self.device;
        let weights = self.vector(width)?;
        let head_weights = self.vector(32)?;
        self.each_pass(|trial| {
            let mut x = device.rms_norm(&trial.input(width, 1.0), norm(&weights, width));
            device.add(&mut x, &device.rms_norm(&trial.input(width, 1.0), norm(&head_weights, 32)), 0.5);
            device.add(&mut x, &device.layer_norm(&trial.input(width, 1.0), [&weights, &weights], 1e-6), 0.5);
            let clamped = [Activation::ClampedSilu { limit: 0.5 }, Activation::OffsetSilu { limit: 0.5 }];
            for activation in [Activation::Silu, Activation::Gelu, Activation::Relu].into_iter().chain(clamped) {
                let mut y = trial.input(width, 1.0);
                device.gate(&mut y, &trial.input(width, 2.0), activation);
                device.add(&mut x, &y, 1.0);
            }
            for function in [Function::Scale(0.7), Function::SoftCap(0.5), Function::ReluSquared] {
                let mut y =
                    device.concat(&[&trial.input(width / 4, 1.0), &trial.input(width / 4 * 3, 1.0)], width / 32);
                device.apply(&mut y, function);
                device.add(&mut x, &y, 1.0);
            }
            device.bias(&mut x, &weights, None);
            device.gate(&mut x, &trial.input(1, 1.0), Activation::Sigmoid);
            for (offset, interleaved) in [(0, false), (16, true)] {
                let rope = Rope { head_dim: 32, offset, interleaved };
                device.rope(&mut x, &trial.input(16, 1.0), rope);
                let keys = trial.input(width, 1.0);
                let angles = [trial.input(16, 1.0), trial.input(8, 1.0)];
                let heads = |x, angles| Heads { x, norm: norm(&head_weights, 32), angles };
                for turned in device.norm_rope([heads(&x, &angles[0]), heads(&keys, &angles[1])], rope) {
                    device.add(&mut x, &turned, 0.5);
                }
            }
            let mut picked = device.outputs(&x);
            device.add(&mut picked, &device.tail(&x, trial.output_rows), 0.5);
            picked
        })
    }

    fn hyper_connection(&mut self, width: usize) -> Results {
        let device = self.device;
        let weights = self.vector(STREAMS * width)?;
        self.each_pass(|trial| {
            let mut x = device.repeat(&trial.input(width, 1.0), STREAMS);
            device.inject(&mut x, &trial.input(width, 1.0), &trial.input(STREAMS, 4.0));
            x = device.rms_norm(&x, norm(&weights, width));
            let found = device.match_streams(&x, &trial.input(STREAMS * width, 1.0), &trial.input(width, 1.0));
            device.add(&mut x, &found, 0.5);
            x = device.mix_streams(&x, &trial.input(STREAMS * width, 1.0), STREAMS);
            device.apply(&mut x, Function::Silu(2.0));
            x
        })
    }

    fn mixed_streams(&mut self, width: usize, sinkhorn: Sinkhorn) -> Results {
        let device = self.device;
        let scales = self.vector(3)?;
        let bases = self.vector(STREAM_WEIGHTS)?;
        let head_bases = self.vector(MIXED_STREAMS)?;
        self.each_pass(|trial| {
            let mut x = device.repeat(&trial.input(width, 1.0), MIXED_STREAMS);
            device.add(&mut x, &trial.input(MIXED_STREAMS * width, 1.0), 1.0);
            let mut weights = trial.input(STREAM_WEIGHTS, 4.0);
            device.weigh_streams(&mut weights, [&scales, &bases], sinkhorn);
            let y = device.read_streams(&x, &weights);
            device.write_streams(&mut x, &y, &weights);
            weights = trial.input(MIXED_STREAMS, 4.0);
            device.weigh_streams(&mut weights, [&scales, &head_bases], sinkhorn);
            device.read_streams(&x, &weights)
        })
    }

    /// Much like a layer of Flash-Next.
    fn fused(&mut self, format: Format) -> Results {
        let device = self.device;
        let width = FUSED_WIDTH;
        let mut matrix = |format, rows, cols| device.matrix(random_matrix(format, rows, cols, &mut self.rng)?);
        let down = matrix(format, width, STREAMS * width)?;
        let up = matrix(format, STREAMS * width, width)?;
        let inject = matrix(Format::BF16, 1, width)?;
        let square = matrix(format, width, width)?;
        let stream_weights = self.vector(STREAMS * width)?;
        let head_weights = self.vector(32)?;
        let taps = self.vector(FUSED_CONVOLUTION.kernel * width)?;
        self.each_pass(|trial| {
            let streams = trial.input(STREAMS * width, 1.0);
            let stream_gates = trial.input(STREAMS, 4.0);
            let [normed, mut low] = device.normed_linear(&down, &streams, norm(&stream_weights, width));
            device.apply(&mut low, Function::Silu(2.0));
            let input = device.mix_streams(&normed, &device.linear(&up, &low), STREAMS);
            let mixed =
                device.causal_conv1d(trial.caches[0], &device.linear(&square, &input), &taps, FUSED_CONVOLUTION);
            let row_gates = device.linear(&inject, &input);
            let mut y = device.gated_linear(&square, mixed, Some(norm(&head_weights, 32)), &low, Activation::Silu);
            device.gate(&mut y, &row_gates, Activation::Sigmoid);
            device.add(&mut y, &device.linear(&square, &input), 0.5);
            let mut x = device.repeat(&y, STREAMS);
            device.inject(&mut x, &device.gated_linear(&square, y, None, &low, Activation::Sigmoid), &stream_gates);
            x
        })
    }

    fn convolution(&mut self, convolution: Convolution) -> Results {
        let device = self.device;
        let taps = self.vector(convolution.kernel * CHANNELS)?;
        self.each_pass(|trial| device.causal_conv1d(trial.caches[0], &trial.input(CHANNELS, 1.0), &taps, convolution))
    }

    fn pooling(&mut self, pooling: Pooling) -> Results {
        let device = self.device;
        let bias = self.vector(pooling.ratio * pooling.channels())?;
        self.each_pass(|trial| {
            // So that a pass which ends no block has a result too.
            let mut y = trial.input(pooling.dim, 0.1);
            let x = trial.input(2 * pooling.channels(), 2.0);
            device.add(&mut y, &device.pool_blocks(trial.caches[0], &x, &bias, pooling), 1.0);
            y
        })
    }

    fn recurrence(&mut self, recurrence: Recurrence) -> Results {
        let device = self.device;
        let heads = recurrence.value_heads;
        let rate = &device.vector(Vec::from_iter((0..heads).map(|head| -0.3 / (1 + head % 3) as f32)))?;
        let bias = &self.vector(heads * recurrence.decays())?;
        let skip = (recurrence.rule == Rule::Mamba).then(|| self.vector(heads)).transpose()?;
        self.each_pass(|trial| {
            let qkv = &trial.input(recurrence.channels(), 1.0);
            let alpha = &trial.input(heads * recurrence.decays(), 1.0);
            let beta = skip.is_none().then(|| trial.input(heads, 1.0));
            let inputs = RecurrenceInputs { qkv, alpha, beta: beta.as_ref(), rate, bias, skip: skip.as_ref() };
            device.recur(trial.caches[0], inputs, recurrence)
        })
    }

    fn experts(&mut self, mixture: Mixture) -> Results {
        let device = self.device;
        let count = mixture.count;
        let mut layers = device.load_experts(mixture, &mixture.stacks(&mut self.rng)?)?;
        let scales = self.vector(count)?;
        let bias = device.vector(Vec::from_iter((0..count).map(|expert| (expert % 4) as f32 / 8.0)))?;
        // The devices round scores apart, so those must be equal or far from it. Sums of two with biases need not be.
        let is_softmax = mixture.routing.scoring == Scoring::Softmax;
        let is_biased = !is_softmax && mixture.routing.groups == 1;
        self.each_pass(|trial| {
            let x = trial.product_input(mixture.width(), mixture.formats[0]);
            let logits =
                trial.input_with(
                    count,
                    |_, rng| {
                        if is_softmax { 4.0 * rng.f32() - 2.0 } else { f32::from(rng.u8(1..9)) / 4.0 }
                    },
                );
            let biases = trial.exact_input(count);
            let first = Router { bias: is_biased.then_some(ChoiceBias::AllRows(&bias)), ..Router::new(&logits) };
            let bias = is_biased.then_some(ChoiceBias::EachRow(&biases));
            device.mix(&mut layers, mixture, &x, [first, Router { logits: &logits, bias, scales: Some(&scales) }])
        })
    }

    pub fn each_pass(&mut self, mut work: impl FnMut(&mut Self) -> D::Buffer) -> Results {
        let mut sequences = [(); 2].map(|()| Sequence { len: 0, pages: Vec::new(), state: None });
        let mut results = Vec::new();
        for pass in &self.case.passes {
            let mut batch = Batch::default();
            let goes_back = pass[0] > 1 && self.case.operation.goes_back();
            let is_tentative = goes_back && pass[1] == 0;
            for (sequence, &tokens) in sequences.iter_mut().zip(pass) {
                if tokens > 0 {
                    self.grow(sequence, tokens)?;
                    let positions = sequence.len - tokens..sequence.len;
                    batch.push(positions, sequence.pages.iter().copied(), sequence.state, tokens.div_ceil(2));
                    if is_tentative {
                        batch.make_tentative();
                    } else if goes_back && batch.runs.len() == 1 {
                        batch.save_state(
                            sequence.len - tokens / 2,
                            *sequence.state.insert(self.allocate(BlockKind::State)?),
                        );
                    }
                    if goes_back && batch.runs.len() == 1 {
                        sequence.len -= tokens / 2;
                    }
                }
            }
            if let Operation::Image { .. } = self.case.operation {
                batch = Batch::image(pass[0], &sequences[0].pages);
            }
            self.device.begin(&batch);
            self.output_rows = batch.outputs.len();
            let mut values = Vec::new();
            self.device.read(&mut [(&work(self), &mut values)])?;
            if is_tentative {
                self.device.replay(0, pass[0].div_ceil(2));
            }
            results.push(values);
        }
        Ok(results)
    }

    fn allocate(&self, kind: BlockKind) -> Result<BlockId, DeviceError> {
        self.device.allocate(kind).ok_or_else(|| DeviceError("no room for the GPU's check".into()))
    }

    fn grow(&self, sequence: &mut Sequence, tokens: usize) -> Result<(), DeviceError> {
        let device = self.device;
        sequence.len += tokens;
        while sequence.pages.len() * PAGE_TOKENS < sequence.len {
            sequence.pages.push(self.allocate(BlockKind::Page)?);
        }
        if self.state_bytes == 0 {
            return Ok(());
        }
        // Between passes the state moves, as it does through the prefix cache.
        let next = self.allocate(BlockKind::State)?;
        if let Some(previous) = sequence.state.replace(next) {
            let copy = self.allocate(BlockKind::State)?;
            device.copy(previous, copy);
            let mut bytes = vec![0; self.state_bytes];
            device.save(copy, &mut bytes)?;
            device.load(next, &bytes);
        }
        Ok(())
    }

    fn input_with(&mut self, width: usize, value: impl Fn(usize, &mut Rng) -> f32 + Sync) -> D::Buffer {
        let seed = self.rng.u64(..);
        self.device.input(width, &|row, values| {
            let mut rng = Rng::with_seed(seed ^ (row as u64) << 32);
            for (col, to) in values.iter_mut().enumerate() {
                *to = value(col, &mut rng);
            }
        })
    }

    pub fn input(&mut self, width: usize, magnitude: f32) -> D::Buffer {
        self.input_with(width, |_, rng| magnitude * (2.0 * rng.f32() - 1.0))
    }

    /// Sums of their products are exact, so both devices make the same choices, and meet ties.
    pub fn exact_input(&mut self, width: usize) -> D::Buffer {
        self.input_with(width, |_, rng| f32::from(rng.i8(-4..=4)) / 4.0)
    }

    /// For quantized weights, values that lose nothing as int8, so that the CPU's rounding hides no fault.
    fn product_input(&mut self, width: usize, format: Format) -> D::Buffer {
        let magnitude = self.case.magnitude;
        if format.is_float() {
            return self.input(width, magnitude);
        }
        self.input_with(width, |col, rng| {
            let group = col / 32;
            let code = if col % 32 == group % 32 { 127 } else { rng.i8(-127..=127) };
            magnitude * f32::from(code) / 127.0 / (1 + group % 3) as f32
        })
    }

    pub fn vector(&mut self, len: usize) -> Result<D::Vector, DeviceError> {
        self.device.vector((0..len).map(|_| 2.0 * self.rng.f32() - 1.0).collect())
    }
}

fn norm<D: MoeDevice>(weights: &D::Vector, size: usize) -> Norm<'_, D> {
    Norm { weights, size, epsilon: 1e-6 }
}

pub(super) fn random_matrix(format: Format, rows: usize, cols: usize, rng: &mut Rng) -> Result<Matrix, DeviceError> {
    Matrix::random(format, rows, cols, rng).map_err(|error| DeviceError(format!("no memory for a check: {error}")))
}

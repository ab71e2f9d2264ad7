//! Launches for the layers that carry a state, and the replay of a tentative pass.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use super::fusion::Access;
use super::launch::{Shape, Struct, arguments, word};
use super::ops::Vector;
use super::step::{Gating, Step, StepKind};
use super::{Buffer, Gpu};
use crate::{Activation, BlockId, CacheId, Convolution, Pooling, Recurrence, RecurrenceInputs, Rule};

/// As in recurrent.cu.
const MAX_KEY_DIM: usize = 128;
const BLOCK_COLUMNS: usize = 8;
const COLUMN_THREADS: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RecurrenceArguments {
    qkv_alpha_beta: [Address; 3],
    rate_bias_skip: [Address; 3],
    rule: u32,
    lower_bound: f32,
    key_heads: u32,
    value_heads: u32,
    key_dim: u32,
    value_dim: u32,
    state_offset: u32,
    group: u32,
}

/// Of an operation whose state is its latest inputs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct History {
    x: Address,
    width: u32,
    history: u32,
    state_offset: u32,
    unused: u32,
}

impl History {
    fn new(state: CacheId, x: &Buffer, tokens: usize) -> Self {
        let state_offset = word(state.state(tokens * x.width).start);
        Self { x: x.address, width: word(x.width), history: word(tokens), state_offset, unused: 0 }
    }
}

/// What the recurrent operations were given for a tentative sequence.
#[derive(Default)]
pub(super) struct Journal {
    state: BlockId,
    histories: Vec<History>,
    recurrences: Vec<RecurrenceArguments>,
    /// Where those lie.
    buffers: Vec<Buffer>,
}

impl Gpu {
    pub(super) fn convolve(&self, state: CacheId, x: &Buffer, weights: &Vector, convolution: Convolution) -> Buffer {
        assert!(weights.len == convolution.kernel * x.width);
        let inputs = History::new(state, x, convolution.history());
        let y = self.buffer(x.rows, x.width);
        let step = Step {
            out: y.address,
            operand: weights.address,
            rows: self.batch().rows,
            activation: if convolution.silu { Activation::Silu.into() } else { Gating::default() },
            state_offset: inputs.state_offset,
            taps: word(convolution.kernel),
            dilation: word(convolution.dilation),
            ..Step::of(StepKind::Convolve)
        };
        self.step(x, step, Access { reads: &[], writes: &[&y] });
        self.note_history(x, inputs);
        y
    }

    pub(super) fn pool(&self, state: CacheId, x: &Buffer, bias: &Vector, pooling: Pooling) -> Buffer {
        assert!(x.width == 2 * pooling.channels() && bias.len == pooling.ratio * pooling.channels());
        let inputs = History::new(state, x, pooling.history());
        let y = self.buffer(x.rows, pooling.dim);
        let batch = self.batch();
        let arguments = arguments![Struct(&inputs), &y, bias.address, batch.rows, pooling.ratio, pooling.dim];
        self.queue.launch(("recurrent", "pool_blocks"), Shape::columns(y.rows, y.width), arguments);
        let shape = Shape::columns(batch.host.runs.len(), x.width);
        self.queue.launch(("recurrent", "remember"), shape, arguments![Struct(&inputs), batch.rows, batch.runs]);
        self.note_history(x, inputs);
        y
    }

    pub(super) fn recall(&self, state: CacheId, inputs: RecurrenceInputs<Self>, recurrence: Recurrence) -> Buffer {
        let Recurrence { rule, key_heads, value_heads, group, key_dim, value_dim } = recurrence;
        let RecurrenceInputs { qkv, alpha, beta, rate, bias, skip } = inputs;
        let y = self.buffer(qkv.rows, value_heads * value_dim);
        assert!(qkv.width == recurrence.channels() && alpha.width == value_heads * recurrence.decays());
        assert!(key_dim.is_multiple_of(8) && value_dim.is_multiple_of(BLOCK_COLUMNS));
        if key_dim > MAX_KEY_DIM {
            self.card.fail(format!("the GPU kernels take recurrent keys of up to {MAX_KEY_DIM}, not {key_dim}"));
        }
        let (rule, lower_bound) = match rule {
            Rule::Delta => (0, 0.0),
            Rule::ChannelDelta { lower_bound } => (1, lower_bound),
            Rule::Mamba => (2, 0.0),
        };
        let given = [qkv, alpha, beta.unwrap_or(alpha)];
        let inputs = RecurrenceArguments {
            qkv_alpha_beta: given.map(|buffer| buffer.address),
            rate_bias_skip: [rate.address, bias.address, skip.map_or(0, |skip| skip.address)],
            rule,
            lower_bound,
            key_heads: word(key_heads),
            value_heads: word(value_heads),
            key_dim: word(key_dim),
            value_dim: word(value_dim),
            state_offset: word(state.state(recurrence.state_floats()).start),
            group: word(group),
        };
        let batch = self.batch();
        let shape = Shape::new([y.width / BLOCK_COLUMNS, batch.host.runs.len(), 1], COLUMN_THREADS);
        self.queue.launch(("recurrent", "recur"), shape, arguments![Struct(&inputs), &y, batch.rows, batch.runs]);
        self.note(&given, |journal, row| {
            let qkv_alpha_beta = given.map(|buffer| row_address(buffer, row));
            journal.recurrences.push(RecurrenceArguments { qkv_alpha_beta, ..inputs });
        });
        y
    }

    fn note_history(&self, x: &Buffer, inputs: History) {
        self.note(&[x], |journal, row| journal.histories.push(History { x: row_address(x, row), ..inputs }));
    }

    /// `add` is given the journal of each tentative sequence, and its first row.
    fn note(&self, buffers: &[&Buffer], add: impl Fn(&mut Journal, usize)) {
        let runs = &self.batch().host.runs;
        let journals = &mut *self.journal.borrow_mut();
        journals.resize_with(runs.len(), Journal::default);
        for (run, journal) in runs.iter().zip(journals) {
            if run.is_tentative {
                journal.state = run.state();
                journal.buffers.extend(buffers.iter().copied().cloned());
                add(journal, run.rows.start);
            }
        }
    }

    /// One launch takes all layers of a kind.
    pub(super) fn replay_journal(&self, sequence: usize, tokens: usize) {
        let journal = self.journal.borrow_mut().get_mut(sequence).map(std::mem::take);
        let Journal { state, histories, recurrences, buffers } = journal.unwrap_or_default();
        if buffers.is_empty() {
            return;
        }
        let state = self.address(state);
        let bytes = [bytemuck::cast_slice::<_, u8>(&histories), bytemuck::cast_slice(&recurrences)].concat();
        let lists = self.buffer(1, bytes.len() / 4);
        self.send(lists.address, &bytes);

        let channels = histories.iter().map(|inputs| inputs.width as usize).max().unwrap_or(0);
        let shape = Shape::columns(histories.len(), channels);
        self.queue.launch(("recurrent", "replay_histories"), shape, arguments![&lists, state, tokens]);

        let columns = recurrences.iter().map(|rule| (rule.value_heads * rule.value_dim) as usize).max().unwrap_or(0);
        let shape = Shape::new([columns / BLOCK_COLUMNS, recurrences.len(), 1], COLUMN_THREADS);
        let list = lists.address + size_of_val(&histories[..]) as Address;
        self.queue.launch(("recurrent", "replay_recurrences"), shape, arguments![list, state, tokens]);
        self.queue.flush();
    }
}

fn row_address(x: &Buffer, row: usize) -> Address {
    x.address + (4 * row * x.width) as Address
}

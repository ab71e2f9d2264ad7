//! Launches for the layers that carry a state, and the replay of a tentative pass.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use super::fusion::Access;
use super::launch::{Shape, Struct, arguments, word};
use super::ops::Vector;
use super::step::{Step, StepKind};
use super::{Buffer, Gpu};
use crate::{BlockId, CacheId, Convolution, DeltaRule};

/// As in recurrent.cu.
const MAX_KEY_DIM: usize = 128;
const BLOCK_COLUMNS: usize = 8;
const COLUMN_THREADS: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeltaInputs {
    qkv_alpha_beta: [Address; 3],
    rate_bias: [Address; 2],
    key_heads: u32,
    value_heads: u32,
    key_dim: u32,
    value_dim: u32,
    state_offset: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ConvolutionInputs {
    x: Address,
    width: u32,
    history: u32,
    state_offset: u32,
    unused: u32,
}

/// What the recurrent operations of a tentative pass were given.
#[derive(Default)]
pub(super) struct Journal {
    state: BlockId,
    convolutions: Vec<ConvolutionInputs>,
    delta_rules: Vec<DeltaInputs>,
    /// Where those lie.
    buffers: Vec<Buffer>,
}

impl Gpu {
    pub(super) fn convolve(&self, state: CacheId, x: &Buffer, weights: &Vector, convolution: Convolution) -> Buffer {
        assert!(weights.len == convolution.kernel * x.width);
        let state_offset = word(state.state(convolution.history() * x.width).start);
        let y = self.buffer(x.rows, x.width);
        let step = Step {
            out: y.address,
            operand: weights.address,
            rows: self.batch().rows,
            is_silu: convolution.silu.into(),
            state_offset,
            taps: word(convolution.kernel),
            dilation: word(convolution.dilation),
            ..Step::of(StepKind::Convolve)
        };
        self.step(x, step, Access { reads: &[], writes: &[&y] });
        let history = word(convolution.history());
        let inputs = ConvolutionInputs { x: x.address, width: word(x.width), history, state_offset, unused: 0 };
        self.note(&[x], |journal| journal.convolutions.push(inputs));
        y
    }

    pub(super) fn recall(
        &self,
        state: CacheId,
        given: [&Buffer; 3],
        rate_bias: [&Vector; 2],
        rule: DeltaRule,
    ) -> Buffer {
        let DeltaRule { key_heads, value_heads, key_dim, value_dim } = rule;
        let [qkv, _, _] = given;
        let y = self.buffer(qkv.rows, value_heads * value_dim);
        assert_eq!(qkv.width, 2 * key_heads * key_dim + y.width);
        assert!(key_dim.is_multiple_of(8) && value_dim.is_multiple_of(BLOCK_COLUMNS));
        if key_dim > MAX_KEY_DIM {
            self.card.fail(format!("the GPU kernels take DeltaNet keys of up to {MAX_KEY_DIM}, not {key_dim}"));
        }
        let inputs = DeltaInputs {
            qkv_alpha_beta: given.map(|buffer| buffer.address),
            rate_bias: rate_bias.map(|vector| vector.address),
            key_heads: word(key_heads),
            value_heads: word(value_heads),
            key_dim: word(key_dim),
            value_dim: word(value_dim),
            state_offset: word(state.state(rule.state_floats()).start),
            unused: 0,
        };
        let batch = self.batch();
        let shape = Shape::new([y.width / BLOCK_COLUMNS, batch.host.runs.len(), 1], COLUMN_THREADS);
        self.queue.launch(("recurrent", "delta_rule"), shape, arguments![Struct(&inputs), &y, batch.rows, batch.runs]);
        self.note(&given, |journal| journal.delta_rules.push(inputs));
        y
    }

    fn note(&self, buffers: &[&Buffer], add: impl FnOnce(&mut Journal)) {
        let batch = &self.batch().host;
        if batch.is_tentative {
            let journal = &mut *self.journal.borrow_mut();
            journal.state = batch.tentative_state();
            journal.buffers.extend(buffers.iter().copied().cloned());
            add(journal);
        }
    }

    /// One launch takes all layers of a kind.
    pub(super) fn replay_journal(&self, tokens: usize) {
        let Journal { state, convolutions, delta_rules, buffers } = self.journal.take();
        if buffers.is_empty() {
            return;
        }
        let state = self.address(state);
        let bytes = [bytemuck::cast_slice::<_, u8>(&convolutions), bytemuck::cast_slice(&delta_rules)].concat();
        let lists = self.buffer(1, bytes.len() / 4);
        self.send(lists.address, &bytes);

        let channels = convolutions.iter().map(|inputs| inputs.width as usize).max().unwrap_or(0);
        let shape = Shape::columns(convolutions.len(), channels);
        self.queue.launch(("recurrent", "replay_convolutions"), shape, arguments![&lists, state, tokens]);

        let columns = delta_rules.iter().map(|rule| (rule.value_heads * rule.value_dim) as usize).max().unwrap_or(0);
        let shape = Shape::new([columns / BLOCK_COLUMNS, delta_rules.len(), 1], COLUMN_THREADS);
        let list = lists.address + size_of_val(&convolutions[..]) as Address;
        self.queue.launch(("recurrent", "replay_delta_rules"), shape, arguments![list, state, tokens]);
        self.queue.flush();
    }
}

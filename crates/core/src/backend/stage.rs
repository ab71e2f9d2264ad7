//! A stage is a range of a model's layers on one device, with their weights and caches.

use std::cell::RefCell;
use std::rc::Rc;

use strata_kernels::{Batch, BlockId, BlockKind, Device, DeviceError};

use crate::experts::ExpertStore;
use crate::layers::{BatchTokens, Experts, ForwardContext, Weights};
use crate::model::{AnyLayer, Layer, Model, Part};
use crate::protocol::engine::GpuStats;

pub trait Stage {
    /// The batch has the stage's own blocks.
    fn begin<'a>(
        &'a self,
        batch: &Batch,
        tokens: &'a BatchTokens,
        input: Input,
    ) -> Result<Box<dyn Pass + 'a>, DeviceError>;
    /// Call after a pass of this many rows has finished.
    fn learn(&self, rows: usize);
    /// After a pass, advances the state of its tentative sequence with this number by so many of its tokens.
    fn replay(&self, sequence: usize, tokens: usize);
    fn blocks(&self) -> &dyn Blocks;
    /// Gives up some cached experts to make room for pages. False if there are none.
    fn make_room(&self) -> bool;
    /// The best length for a pass of prompts, with room for the blocks that it will need.
    fn chunk_tokens(&self, beside_answers: bool) -> usize;
    /// The most rows that a pass can have, now that it has its blocks.
    fn max_rows(&self) -> usize;
    /// The most rows of a pass that can give their logits.
    fn logit_rows(&self) -> usize;
    /// The bytes per second that the device's memory can deliver.
    fn bandwidth(&self) -> std::io::Result<f64>;
    fn gpu_stats(&self) -> Option<GpuStats>;
}

/// A stage's forward pass. It goes layer by layer, so that it can be broken off, and take turns with another stage's.
pub trait Pass {
    /// False if no layer was left.
    fn advance(&mut self) -> bool;
    fn finish(self: Box<Self>, output: Output) -> Result<(), DeviceError>;
}

/// Pages and states.
pub trait Blocks {
    /// 0 for a kind that these layers do not have, which is then never asked for.
    fn bytes(&self, kind: BlockKind) -> usize;
    /// Zeroed memory, or `None` if there is no room for it.
    fn allocate(&self, kind: BlockKind) -> Option<BlockId>;
    fn free(&self, block: BlockId);
    fn copy(&self, from: BlockId, to: BlockId);
    /// To and from host memory of the block's size.
    fn save(&self, block: BlockId, kind: BlockKind, bytes: &mut [u8]) -> Result<(), DeviceError>;
    fn load(&self, block: BlockId, kind: BlockKind, bytes: &[u8]);
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// For the first stage.
    Tokens,
    /// The output of the stage before.
    Hidden(&'a [f32]),
    /// For the last stage, to run the MTP layer instead of its own: the hidden state before each row's token.
    Mtp(&'a [f32]),
}

pub enum Output<'a> {
    /// The pass is broken off, and the batch's states are useless.
    Nothing,
    /// Every row, for the next stage.
    Hidden(&'a mut Vec<f32>),
    /// From the last stage. So many of the last rows also give their hidden states.
    Logits { outputs: &'a mut Outputs, hidden_rows: usize },
}

#[derive(Default)]
pub struct Outputs {
    pub logits: Vec<f32>,
    pub hidden: Vec<f32>,
}

/// The part of a stage that is the same on every device.
pub struct Layers<D: Device> {
    pub model: Rc<Model>,
    pub part: Part,
    pub experts: Rc<RefCell<ExpertStore>>,
    pub weights: Weights<D>,
    pub device: D,
}

struct LayersPass<'a, D: Device> {
    model: &'a Model,
    left: std::slice::Iter<'a, Box<dyn AnyLayer>>,
    cx: ForwardContext<'a, D>,
    x: D::Buffer,
    is_mtp: bool,
    has_outputs: bool,
}

impl<D: Device> Layers<D>
where
    dyn AnyLayer: Layer<D>,
    RefCell<ExpertStore>: Experts<D>,
{
    pub fn begin<'a>(&'a self, batch: &Batch, tokens: &'a BatchTokens, input: Input) -> Box<dyn Pass + 'a> {
        let device = &self.device;
        let model = &*self.model;
        device.begin(batch);
        let cx = ForwardContext::new(device, &self.weights, &*self.experts, tokens, &model.ropes);
        let upload = |values: &[f32]| {
            let width = values.len() / batch.rows();
            device.input(width, &|row, to| to.copy_from_slice(&values[row * width..][..width]))
        };
        let x = match input {
            Input::Tokens => model.embed(&cx),
            Input::Hidden(hidden) => upload(hidden),
            Input::Mtp(hidden) => model.run_mtp(&cx, &upload(hidden)),
        };
        let is_mtp = matches!(input, Input::Mtp(_));
        let left = if is_mtp { &[] } else { &model.layers[self.part.layers.clone()] }.iter();
        Box::new(LayersPass { model, left, cx, x, is_mtp, has_outputs: batch.has_outputs() })
    }
}

impl<D: Device> Pass for LayersPass<'_, D>
where
    dyn AnyLayer: Layer<D>,
{
    fn advance(&mut self) -> bool {
        let Some(layer) = self.left.next() else { return false };
        layer.forward(&self.cx, &mut self.x);
        true
    }

    fn finish(self: Box<Self>, output: Output) -> Result<(), DeviceError> {
        let Self { model, cx, x, .. } = &*self;
        match output {
            Output::Nothing => cx.device.read(&mut []),
            Output::Hidden(values) => cx.device.read(&mut [(x, values)]),
            Output::Logits { outputs, hidden_rows } => {
                let logits = self.has_outputs.then(|| model.logits(cx, self.is_mtp, x));
                let hidden =
                    (hidden_rows > 0).then(|| model.hidden_state(cx, self.is_mtp, cx.device.tail(x, hidden_rows)));
                let mut wanted = Vec::new();
                for (buffer, values) in [(&logits, &mut outputs.logits), (&hidden, &mut outputs.hidden)] {
                    values.clear();
                    wanted.extend(buffer.as_ref().map(|buffer| (buffer, values)));
                }
                cx.device.read(&mut wanted)
            }
        }
    }
}

impl<D: Device> Blocks for Layers<D> {
    fn bytes(&self, kind: BlockKind) -> usize {
        self.part.layout.bytes(kind)
    }

    fn allocate(&self, kind: BlockKind) -> Option<BlockId> {
        self.device.allocate(kind)
    }

    fn free(&self, block: BlockId) {
        self.device.free(block);
    }

    fn copy(&self, from: BlockId, to: BlockId) {
        self.device.copy(from, to);
    }

    fn save(&self, block: BlockId, _: BlockKind, bytes: &mut [u8]) -> Result<(), DeviceError> {
        self.device.save(block, bytes)
    }

    fn load(&self, block: BlockId, _: BlockKind, bytes: &[u8]) {
        self.device.load(block, bytes);
    }
}

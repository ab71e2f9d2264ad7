//! A stage is a range of a model's layers on one device, with their weights and caches.

use std::cell::RefCell;
use std::ops::{ControlFlow, Range};
use std::rc::Rc;

use strata_kernels::{Batch, BlockId, BlockKind, Device, DeviceError};

use crate::experts::ExpertStore;
use crate::layers::{BatchTokens, Experts, ForwardContext, Weights};
use crate::model::{AnyLayer, Layer, Model};
use crate::protocol::engine::GpuStats;

pub trait Stage {
    /// If `pass.should_continue` breaks off the pass, the batch's states are useless.
    fn forward(&self, pass: Pass, input: Input, output: Output) -> Result<ControlFlow<()>, DeviceError>;
    fn blocks(&self) -> &dyn Blocks;
    /// Gives up some cached experts to make room for pages. False if there are none.
    fn make_room(&self) -> bool;
    /// The most tokens in one pass.
    fn chunk_tokens(&self) -> usize;
    /// The bytes per second that the device's memory can deliver.
    fn bandwidth(&self) -> std::io::Result<f64>;
    fn gpu_stats(&self) -> Option<GpuStats>;
}

/// Pages and states.
pub trait Blocks {
    /// 0 for the state of a model that has none.
    fn bytes(&self, kind: BlockKind) -> usize;
    /// Zeroed memory, or `None` if there is no room for it.
    fn allocate(&self, kind: BlockKind) -> Option<BlockId>;
    fn free(&self, block: BlockId);
    fn copy(&self, from: BlockId, to: BlockId);
    /// To and from host memory of the block's size.
    fn save(&self, block: BlockId, kind: BlockKind, bytes: &mut [u8]) -> Result<(), DeviceError>;
    fn load(&self, block: BlockId, kind: BlockKind, bytes: &[u8]);
}

pub struct Pass<'a> {
    /// With the stage's own blocks.
    pub batch: &'a Batch,
    pub tokens: &'a BatchTokens<'a>,
    /// Is asked after each layer.
    pub should_continue: &'a mut dyn FnMut() -> ControlFlow<()>,
}

pub enum Input<'a> {
    /// For the first stage.
    Tokens,
    /// The output of the stage before.
    Hidden(&'a [f32]),
    /// For the last stage, to run the MTP layer instead of its own: the hidden state before each row's token.
    Mtp(&'a [f32]),
}

pub enum Output<'a> {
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
    pub range: Range<usize>,
    pub experts: Rc<RefCell<ExpertStore>>,
    pub weights: Weights<D>,
    pub device: D,
}

impl<D: Device> Layers<D>
where
    dyn AnyLayer: Layer<D>,
    RefCell<ExpertStore>: Experts<D>,
{
    pub fn forward(&self, pass: Pass, input: Input, output: Output) -> Result<ControlFlow<()>, DeviceError> {
        let device = &self.device;
        device.begin(pass.batch);
        let cx = ForwardContext::new(device, &self.weights, &*self.experts, pass.tokens, &self.model.ropes);
        let upload = |values: &[f32]| {
            let width = values.len() / pass.batch.rows();
            device.input(width, &|row, to| to.copy_from_slice(&values[row * width..][..width]))
        };
        let mut x = match input {
            Input::Tokens => self.model.embed(&cx),
            Input::Hidden(hidden) => upload(hidden),
            Input::Mtp(hidden) => self.model.run_mtp(&cx, &upload(hidden)),
        };
        let is_mtp = matches!(input, Input::Mtp(_));
        if !is_mtp {
            for layer in &self.model.layers[self.range.clone()] {
                layer.forward(&cx, &mut x);
                if (pass.should_continue)().is_break() {
                    device.read(None, &mut Vec::new())?;
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
        match output {
            Output::Hidden(values) => device.read(Some(&x), values)?,
            Output::Logits { outputs, hidden_rows } => {
                let head = self.model.head(is_mtp);
                let logits = pass.batch.has_outputs().then(|| self.model.logits(&cx, head, &x));
                let hidden = (hidden_rows > 0).then(|| head.hidden_state(&cx, device.tail(&x, hidden_rows)));
                device.read(logits.as_ref(), &mut outputs.logits)?;
                outputs.hidden.clear();
                if let Some(hidden) = &hidden {
                    device.read(Some(hidden), &mut outputs.hidden)?;
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

impl<D: Device> Blocks for Layers<D> {
    fn bytes(&self, kind: BlockKind) -> usize {
        self.model.layout.bytes(kind)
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

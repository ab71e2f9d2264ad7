//! A loaded model as the scheduler sees it: tokens in, logits out, and no tensors.

use std::cell::RefCell;
use std::ops::ControlFlow;

use strata_kernels::{Batch, BlockId, BlockKind, Device, DeviceError};

use super::Backend;
use crate::layers::Weights;
use crate::model::Spec;
use crate::protocol::engine::{ExpertUse, GpuStats, Token};

/// One sequence's part in a pass.
pub struct Step<'a> {
    /// Those from `computed` on are new.
    pub tokens: &'a [Token],
    pub computed: usize,
    pub pages: &'a [BlockId],
    pub state: Option<BlockId>,
    pub wants_logits: bool,
}

pub trait Runner {
    fn vocab_size(&self) -> usize;
    fn chunk_tokens(&self) -> usize;
    fn bandwidth(&self) -> std::io::Result<f64>;
    /// 0 for the state of a model that has none.
    fn block_bytes(&self, kind: BlockKind) -> usize;
    fn allocate(&self, kind: BlockKind) -> Option<BlockId>;
    fn free(&self, block: BlockId);
    fn copy(&self, from: BlockId, to: BlockId);
    /// Gives up some cached experts. False if there are none.
    fn make_room(&self) -> bool;
    fn expert_use(&self) -> ExpertUse;
    fn gpu_stats(&self) -> Option<GpuStats>;

    /// Leaves a row in `logits` for each step that wants one. `proceed` is asked after each layer; if it breaks off
    /// the pass, the steps' states are useless.
    fn forward(
        &self,
        steps: &[Step],
        logits: &mut Vec<f32>,
        proceed: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, DeviceError>;

    fn try_one_token(&self) -> Result<(), DeviceError> {
        let block = |kind| self.allocate(kind).ok_or_else(|| DeviceError("no memory for one token".into()));
        let page = block(BlockKind::Page)?;
        let state = (self.block_bytes(BlockKind::State) > 0).then(|| block(BlockKind::State)).transpose()?;
        let step = Step { tokens: &[0], computed: 0, pages: &[page], state, wants_logits: true };
        let ended = self.forward(&[step], &mut Vec::new(), &mut || ControlFlow::Continue(()));
        state.into_iter().chain([page]).for_each(|block| self.free(block));
        ended.map(drop)
    }
}

pub struct Model<B: Backend> {
    pub spec: Spec,
    pub weights: Weights<B::Device>,
    pub backend: B,
    pub batch: RefCell<Batch>,
}

impl<B: Backend> Runner for Model<B> {
    fn vocab_size(&self) -> usize {
        self.spec.vocab_size
    }

    fn chunk_tokens(&self) -> usize {
        self.backend.chunk_tokens()
    }

    fn bandwidth(&self) -> std::io::Result<f64> {
        self.backend.bandwidth()
    }

    fn block_bytes(&self, kind: BlockKind) -> usize {
        self.spec.layout.bytes(kind)
    }

    fn allocate(&self, kind: BlockKind) -> Option<BlockId> {
        self.backend.device().allocate(kind)
    }

    fn free(&self, block: BlockId) {
        self.backend.device().free(block);
    }

    fn copy(&self, from: BlockId, to: BlockId) {
        self.backend.device().copy(from, to);
    }

    fn make_room(&self) -> bool {
        self.backend.make_room()
    }

    fn expert_use(&self) -> ExpertUse {
        self.backend.expert_use()
    }

    fn gpu_stats(&self) -> Option<GpuStats> {
        self.backend.gpu_stats()
    }

    fn forward(
        &self,
        steps: &[Step],
        logits: &mut Vec<f32>,
        proceed: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, DeviceError> {
        let (device, mut batch, mut histories) = (self.backend.device(), self.batch.borrow_mut(), Vec::new());
        batch.clear();
        for step in steps {
            let positions = step.computed..step.tokens.len();
            batch.push(positions.clone(), step.pages.iter().copied(), step.state, step.wants_logits.into());
            histories.extend(positions.map(|position| &step.tokens[..=position]));
        }
        self.backend.prepare(batch.rows())?;
        device.begin(&batch);
        let ended = self.spec.forward(&self.backend, &self.weights, &histories, batch.has_outputs(), proceed);
        let ControlFlow::Continue(output) = ended else {
            return device.read(None, logits).map(ControlFlow::Break);
        };
        device.read(output.as_ref(), logits)?;
        self.backend.review(batch.rows());
        if self.spec.logit_scale != 1.0 {
            let factor = self.spec.logit_scale.recip();
            logits.iter_mut().for_each(|logit| *logit *= factor);
        }
        Ok(ControlFlow::Continue(()))
    }
}

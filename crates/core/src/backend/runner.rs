//! A loaded model as the scheduler sees it: tokens in, logits out, and no tensors.

use std::cell::RefCell;
use std::ops::ControlFlow;

use strata_kernels::{Batch, BlockId, BlockKind, Device, DeviceError};

use super::Backend;
use super::encoder::Encoder;
use crate::layers::{Sight, Weights};
use crate::model::{Inputs, Results, Spec};
use crate::protocol::engine::{ExpertUse, GpuStats, Image, Token};
use crate::store::Sources;

/// One sequence's part in a pass.
#[derive(Clone, Copy, Default)]
pub struct Step<'a> {
    /// Those from `computed` on are new.
    pub tokens: &'a [Token],
    pub computed: usize,
    pub images: &'a [Image],
    pub pages: &'a [BlockId],
    pub state: Option<BlockId>,
    /// So many of the last tokens give their logits. A pass's last step can also ask for hidden states.
    pub logit_rows: usize,
    pub hidden_rows: usize,
}

#[derive(Default)]
pub struct Outputs {
    pub logits: Vec<f32>,
    pub hidden: Vec<f32>,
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

    /// The width of a hidden state, if there is an MTP layer to take it.
    fn mtp_width(&self) -> Option<usize>;

    /// Runs the model or, given the hidden state before each new token, its MTP layer. `proceed` is asked after each
    /// layer; if it breaks off the pass, the steps' states are useless.
    fn forward(
        &self,
        steps: &[Step],
        hidden: Option<&[f32]>,
        outputs: &mut Outputs,
        proceed: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, DeviceError>;

    fn try_one_token(&self) -> Result<(), DeviceError> {
        let block = |kind| self.allocate(kind).ok_or_else(|| DeviceError("no memory for one token".into()));
        let page = block(BlockKind::Page)?;
        let state = (self.block_bytes(BlockKind::State) > 0).then(|| block(BlockKind::State)).transpose()?;
        let step = Step { tokens: &[0], pages: &[page], state, logit_rows: 1, ..Step::default() };
        let ended = self.forward(&[step], None, &mut Outputs::default(), &mut || ControlFlow::Continue(()));
        state.into_iter().chain([page]).for_each(|block| self.free(block));
        ended.map(drop)
    }
}

pub struct Model<B: Backend> {
    pub spec: Spec,
    pub mapped: Sources,
    pub weights: Weights<B::Device>,
    pub encoder: Option<Encoder<B::Device>>,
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

    fn mtp_width(&self) -> Option<usize> {
        self.spec.mtp_width()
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
        hidden: Option<&[f32]>,
        outputs: &mut Outputs,
        proceed: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, DeviceError> {
        // Before the pass, because a shortened file ends the process. After it, because it may have read two versions.
        let verify = || self.mapped.verify().map_err(|error| DeviceError(error.to_string()));
        verify()?;
        let (device, mut batch, mut histories) = (self.backend.device(), self.batch.borrow_mut(), Vec::new());
        let mut sights = Vec::new();
        batch.clear();
        for step in steps {
            sights.extend((step.computed..step.tokens.len()).map(|_| Sight { images: step.images, embedding: None }));
            if let Some(encoder) = &self.encoder
                && encoder.show(step, &mut sights[batch.rows()..], proceed)?.is_break()
            {
                return Ok(ControlFlow::Break(()));
            }
            let positions = step.computed..step.tokens.len();
            batch.push(positions.clone(), step.pages.iter().copied(), step.state, step.logit_rows);
            histories.extend(positions.map(|position| &step.tokens[..=position]));
        }
        self.backend.prepare(batch.rows())?;
        device.begin(&batch);
        let hidden_rows = steps.last().map_or(0, |step| step.hidden_rows);
        let inputs =
            Inputs { histories: &histories, sights: &sights, hidden, wants_logits: batch.has_outputs(), hidden_rows };
        let ControlFlow::Continue(Results { logits, hidden: states }) =
            self.spec.forward(&self.backend, &self.weights, inputs, proceed)
        else {
            return device.read(None, &mut outputs.logits).map(ControlFlow::Break);
        };
        device.read(logits.as_ref(), &mut outputs.logits)?;
        outputs.hidden.clear();
        states.as_ref().map_or(Ok(()), |states| device.read(Some(states), &mut outputs.hidden))?;
        drop((logits, states));
        verify()?;
        let own = self.spec.own_expert_layers;
        self.backend
            .review(batch.rows(), if hidden.is_some() { own..self.spec.manifest.experts.len() } else { 0..own });
        if self.spec.logit_scale != 1.0 {
            let factor = self.spec.logit_scale.recip();
            outputs.logits.iter_mut().for_each(|logit| *logit *= factor);
        }
        Ok(ControlFlow::Continue(()))
    }
}

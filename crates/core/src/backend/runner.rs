//! A loaded model as the scheduler sees it: tokens in, logits out, and no tensors.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::rc::Rc;

use strata_kernels::{Batch, BlockId, BlockKind, DeviceError};

use super::block_map::BlockMap;
use super::encoder::Encoder;
use super::stage::{Blocks, Input, Output, Outputs, Pass, Stage};
use crate::experts::ExpertStore;
use crate::layers::{BatchTokens, ImageInput};
use crate::model::Model;
use crate::protocol::engine::{ExpertUse, GpuStats, Image, Token};
use crate::store::Sources;

/// One sequence's part in a pass.
#[derive(Clone, Copy, Default)]
pub struct SequenceInput<'a> {
    /// Those from `computed` on are new.
    pub tokens: &'a [Token],
    pub computed: usize,
    pub images: &'a [Image],
    pub pages: &'a [BlockId],
    pub state: Option<BlockId>,
    /// So many of the last tokens give their logits. A pass's last sequence can also ask for hidden states.
    pub logit_rows: usize,
    pub hidden_rows: usize,
}

pub trait Runner {
    fn vocab_size(&self) -> usize;
    /// The most tokens in one pass.
    fn chunk_tokens(&self) -> usize;
    fn blocks(&self) -> &dyn Blocks;
    /// Gives up some cached experts. False if there are none.
    fn make_room(&self) -> bool;
    fn gpu_stats(&self) -> Option<GpuStats>;
    /// The width of a hidden state, if there is an MTP layer to take it.
    fn mtp_width(&self) -> Option<usize>;

    /// Runs the model or, given the hidden state before each new token, its MTP layer. `should_continue` is asked after
    /// each layer; if it breaks off the pass, the sequences' states are useless.
    fn forward(
        &self,
        sequences: &[SequenceInput],
        mtp_hidden: Option<&[f32]>,
        outputs: &mut Outputs,
        should_continue: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, DeviceError>;
}

/// Chains a model's stages through host memory. The last has the head and the MTP layer.
pub struct ModelRunner {
    pub(super) model: Rc<Model>,
    /// The files that passes still read from.
    pub(super) mapped: Sources,
    pub(super) encoder: Option<Encoder>,
    pub(super) experts: Rc<RefCell<ExpertStore>>,
    pub(super) blocks: BlockMap,
}

impl ModelRunner {
    pub fn expert_use(&self) -> ExpertUse {
        self.experts.borrow().usage().clone()
    }

    /// The bytes per second that the first stage's memory can deliver.
    pub fn bandwidth(&self) -> std::io::Result<f64> {
        self.stages()[0].bandwidth()
    }

    pub(super) fn try_one_token(&self) -> Result<(), DeviceError> {
        let allocate = |kind| self.blocks.allocate(kind).ok_or_else(|| DeviceError("no memory for one token".into()));
        let page = allocate(BlockKind::Page)?;
        let state = if self.blocks.bytes(BlockKind::State) > 0 { Some(allocate(BlockKind::State)?) } else { None };
        let sequence = SequenceInput { tokens: &[0], pages: &[page], state, logit_rows: 1, ..SequenceInput::default() };
        let ended = self.forward(&[sequence], None, &mut Outputs::default(), &mut || ControlFlow::Continue(()));
        if let Some(state) = state {
            self.blocks.free(state);
        }
        self.blocks.free(page);
        ended.map(drop)
    }

    fn stages(&self) -> &[Box<dyn Stage>] {
        &self.blocks.stages
    }

    fn verify_files(&self) -> Result<(), DeviceError> {
        self.mapped.verify().map_err(|error| DeviceError(error.to_string()))
    }

    /// `None` if `should_continue` broke off the encoding of an image.
    fn tokens<'a>(
        &self,
        sequences: &[SequenceInput<'a>],
        should_continue: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<Option<BatchTokens<'a>>, DeviceError> {
        let mut tokens = BatchTokens::default();
        for sequence in sequences {
            let first_row = tokens.images.len();
            for position in sequence.computed..sequence.tokens.len() {
                tokens.histories.push(&sequence.tokens[..=position]);
                tokens.images.push(ImageInput { images: sequence.images, embedding: None });
            }
            if let Some(encoder) = &self.encoder
                && encoder.encode_images(sequence, &mut tokens.images[first_row..], should_continue)?.is_break()
            {
                return Ok(None);
            }
        }
        Ok(Some(tokens))
    }

    fn batch(&self, sequences: &[SequenceInput], stage: usize) -> Batch {
        let own = |block: BlockId| self.blocks.in_stage(block, stage);
        let mut batch = Batch::default();
        for sequence in sequences {
            let positions = sequence.computed..sequence.tokens.len();
            batch.push(
                positions,
                sequence.pages.iter().copied().map(own),
                sequence.state.map(own),
                sequence.logit_rows,
            );
        }
        batch
    }
}

impl Runner for ModelRunner {
    fn vocab_size(&self) -> usize {
        self.model.vocab_size
    }

    fn chunk_tokens(&self) -> usize {
        self.stages().iter().map(|stage| stage.chunk_tokens()).min().expect("a model has a stage")
    }

    fn blocks(&self) -> &dyn Blocks {
        &self.blocks
    }

    fn make_room(&self) -> bool {
        self.stages().iter().any(|stage| stage.make_room())
    }

    fn gpu_stats(&self) -> Option<GpuStats> {
        self.stages().iter().find_map(|stage| stage.gpu_stats())
    }

    fn mtp_width(&self) -> Option<usize> {
        self.model.mtp_width()
    }

    fn forward(
        &self,
        sequences: &[SequenceInput],
        mtp_hidden: Option<&[f32]>,
        outputs: &mut Outputs,
        should_continue: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, DeviceError> {
        // Before the pass, because a shortened file ends the process. After it, because it may have read two versions.
        self.verify_files()?;
        let Some(tokens) = self.tokens(sequences, should_continue)? else { return Ok(ControlFlow::Break(())) };
        let hidden_rows = sequences.last().map_or(0, |sequence| sequence.hidden_rows);
        let last = self.stages().len() - 1;
        let first = if mtp_hidden.is_some() { last } else { 0 };
        let mut hidden = Vec::new();
        for index in first..=last {
            let input = match mtp_hidden {
                Some(hidden) => Input::Mtp(hidden),
                None if index == 0 => Input::Tokens,
                None => Input::Hidden(&hidden),
            };
            let mut next = Vec::new();
            let output =
                if index == last { Output::Logits { outputs, hidden_rows } } else { Output::Hidden(&mut next) };
            let pass = Pass { batch: &self.batch(sequences, index), tokens: &tokens, should_continue };
            if self.stages()[index].forward(pass, input, output)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
            hidden = next;
        }
        self.verify_files()?;
        if self.model.logit_scale != 1.0 {
            let factor = self.model.logit_scale.recip();
            for logit in &mut outputs.logits {
                *logit *= factor;
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

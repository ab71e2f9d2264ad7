//! A loaded model as the scheduler sees it: tokens in, logits out, and no tensors.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::rc::Rc;

use strata_kernels::gpu::SHARED_ROWS;
use strata_kernels::{BlockId, BlockKind, DeviceError};

use super::block_map::BlockMap;
use super::encoder::Encoder;
use super::pipeline::{self, Chunk};
use super::stage::{Blocks, Outputs, Stage};
use crate::experts::{ExpertStore, ScoreFile};
use crate::layers::{BatchTokens, ImageInput};
use crate::model::Model;
use crate::protocol::engine::{ExpertUse, GpuStats, HostTiers, Image, Token};
use crate::store::Sources;

/// Several cards work on successive chunks at the same time. With this many for each, they are idle for under a third
/// of a pass.
const CHUNKS_PER_STAGE: usize = 2;

/// One sequence's part in a pass.
#[derive(Clone, Copy, Default)]
pub struct SequenceInput<'a> {
    /// Those from `computed` on are new.
    pub tokens: &'a [Token],
    pub computed: usize,
    pub images: &'a [Image],
    pub pages: &'a [BlockId],
    pub state: Option<BlockId>,
    /// In order: lengths, and blocks that get the state as it is then.
    pub saves: &'a [(usize, BlockId)],
    /// The state stays as it is until [`Runner::replay`]. Only for a pass of few rows.
    pub is_tentative: bool,
    /// Each token also sees those after it. The pass must then be no longer than [`Runner::pass_tokens`].
    pub is_bidirectional: bool,
    pub document_start: Option<usize>,
    /// So many of the last tokens give their logits.
    pub logit_rows: usize,
    /// And so many their hidden states. Together, those must be the last rows of the pass.
    pub hidden_rows: usize,
}

pub trait Runner {
    fn vocab_size(&self) -> usize;
    /// The best length for a pass of prompts, which depends on the memory that is left.
    fn pass_tokens(&self, beside_answers: bool) -> usize;
    /// The most rows of a pass that can give their logits, unless there are more sequences than that.
    fn logit_rows(&self) -> usize;
    fn blocks(&self) -> &dyn Blocks;
    /// After an allocation has failed, gives up some cached experts. False if there are none.
    fn make_room(&self) -> bool;
    /// Lets a cache of experts in RAM yield to conversations that take this much of it.
    fn leave_ram(&self, bytes: usize);
    fn gpu_stats(&self) -> Option<GpuStats>;
    fn host_tiers(&self) -> Option<HostTiers>;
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

    /// After a pass, advances the state of its tentative sequence with this number by so many of its tokens.
    /// Only the recurrence is computed again.
    fn replay(&self, sequence: usize, tokens: usize);
}

/// Chains a model's stages through host memory. The last has the head and the MTP layer.
pub struct ModelRunner {
    pub model: Rc<Model>,
    /// The files that passes still read from.
    pub(super) mapped: Sources,
    pub(super) encoder: Option<Encoder>,
    pub(super) experts: Rc<RefCell<ExpertStore>>,
    pub(super) scores: Option<ScoreFile>,
    pub(super) blocks: BlockMap,
}

impl ModelRunner {
    pub fn expert_use(&self) -> ExpertUse {
        self.experts.borrow().usage().clone()
    }

    /// Keeps for the next run what the caches of experts have learned.
    pub fn save_scores(&self) {
        if let Some(file) = &self.scores {
            file.write(&self.experts.borrow().shares());
        }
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
        self.mapped.verify().map_err(|error| DeviceError(error.to_string()))?;
        self.experts.borrow().verify()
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
                tokens.in_document.push(sequence.document_start.is_some_and(|start| position >= start));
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
}

impl Runner for ModelRunner {
    fn vocab_size(&self) -> usize {
        self.model.vocab_size
    }

    fn pass_tokens(&self, beside_answers: bool) -> usize {
        let stages = self.stages();
        let chunk = stages.iter().map(|stage| stage.chunk_tokens(beside_answers)).min().expect("a model has a stage");
        if beside_answers || stages.len() == 1 { chunk } else { chunk * CHUNKS_PER_STAGE * stages.len() }
    }

    fn logit_rows(&self) -> usize {
        self.stages().last().expect("a model has a stage").logit_rows()
    }

    fn blocks(&self) -> &dyn Blocks {
        &self.blocks
    }

    fn make_room(&self) -> bool {
        self.blocks.make_room()
    }

    fn gpu_stats(&self) -> Option<GpuStats> {
        self.stages().iter().filter_map(|stage| stage.gpu_stats()).reduce(GpuStats::merge)
    }

    fn leave_ram(&self, bytes: usize) {
        self.experts.borrow().leave_ram(bytes);
    }

    fn host_tiers(&self) -> Option<HostTiers> {
        self.experts.borrow().host_tiers()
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
        let rows: usize = sequences.iter().map(|sequence| sequence.tokens.len() - sequence.computed).sum();
        self.experts.borrow_mut().start_pass(rows);
        let mut max_rows = rows;
        if rows > SHARED_ROWS {
            max_rows = self.stages().iter().map(|stage| stage.max_rows()).min().expect("a model has a stage");
        }
        let mut chunks = Vec::new();
        for sequences in pipeline::cut(sequences, rows.div_ceil(rows.div_ceil(max_rows))) {
            let Some(tokens) = self.tokens(&sequences, should_continue)? else { return Ok(ControlFlow::Break(())) };
            chunks.push(Chunk { sequences, tokens });
        }
        if pipeline::run(&self.blocks, &chunks, mtp_hidden, outputs, should_continue)?.is_break() {
            return Ok(ControlFlow::Break(()));
        }
        self.verify_files()?;
        Ok(ControlFlow::Continue(()))
    }

    fn replay(&self, sequence: usize, tokens: usize) {
        for stage in self.stages() {
            stage.replay(sequence, tokens);
        }
    }
}

//! A model wired from its header, and its forward pass.

use std::ops::ControlFlow;

use strata_kernels::{Device, INDEX_BLOCK, Layout};

use super::mtp::Mtp;
use super::{Architecture, Layer};
use crate::backend::{Backend, Buffer};
use crate::layers::{Manifest, MatrixId, Pass, Residual, Rope, Sight, TableId, Weights, Wiring};
use crate::protocol::engine::{EngineConfig, Speculation, Token};
use crate::store::{Error, Header};

const MAX_LAYERS: usize = 1 << 10;

/// A model that Strata can run, checked against its tensors but not loaded.
pub struct Spec {
    pub vocab_size: usize,
    pub context_length: usize,
    pub hidden: usize,
    pub(crate) manifest: Manifest,
    pub(crate) layout: Layout,
    pub(crate) embedding: TableId,
    /// The head's matrix, if it is the embedding table again.
    pub(crate) tied_output: Option<MatrixId>,
    /// The logits are to be divided by this.
    pub(crate) logit_scale: f32,
    embedding_scale: f32,
    rope: Rope,
    layers: Vec<Layer>,
    head: (Residual, MatrixId),
    mtp: Option<Mtp>,
    /// How many of the manifest's expert layers are the model's own, and not the MTP layer's.
    pub(crate) own_expert_layers: usize,
}

pub(crate) struct Inputs<'a> {
    /// For each row, its sequence up to and including its own token.
    pub histories: &'a [&'a [Token]],
    pub sights: &'a [Sight<'a>],
    /// With the hidden state before each row's token, the MTP layer runs in the model's place.
    pub hidden: Option<&'a [f32]>,
    pub wants_logits: bool,
    /// So many of the last rows give their hidden states.
    pub hidden_rows: usize,
}

pub(crate) struct Results<B: Backend> {
    pub logits: Option<Buffer<B>>,
    pub hidden: Option<Buffer<B>>,
}

impl Spec {
    pub fn read(header: &Header) -> Result<Self, Error> {
        Self::wire(header, false)?.whole()
    }

    /// With the MTP layer, if the engine is to draft with one.
    pub(crate) fn for_engine(header: &Header, config: &EngineConfig) -> Result<Self, Error> {
        let wanted = matches!(config.speculation, Speculation::Auto | Speculation::Mtp) && config.mtp_tokens != Some(0);
        match config.mtp_file.as_ref().filter(|_| wanted) {
            Some(file) => Self::wire(&header.with_mtp_from(file)?, true)?.whole(),
            None if header.mtp_layer().is_some() => Self::wire(header, wanted)?.whole(),
            None if wanted && config.speculation == Speculation::Mtp => Err(Error::Unsupported(
                "--speculate mtp: the model has no MTP layer; name a file that holds it with --mtp, or use --speculate auto".into(),
            )),
            None => Self::read(header),
        }
    }

    fn whole(self) -> Result<Self, Error> {
        match self.manifest.missing.first() {
            Some((name, _)) => Err(Error::MissingTensor(name.clone())),
            None => Ok(self),
        }
    }

    /// The names and shapes of the tensors that the header's settings ask for and that it lacks.
    pub fn missing_tensors(header: &Header) -> Result<Vec<(String, Vec<usize>)>, Error> {
        Ok(Self::wire(header, false)?.manifest.missing)
    }

    fn wire(header: &Header, with_mtp: bool) -> Result<Self, Error> {
        let architecture = Architecture::find(header.metadata.require("general.architecture")?, |known| known.name)?;
        let mut w = Wiring::new(header, architecture.name)?;
        let vocab_size = w.find("token_embd").map_or_else(|| w.size("vocab_size"), |table| Ok(table.rows()))?;
        let embedding = w.table("token_embd", vocab_size, w.hidden)?;

        // Layers for drafting tokens come last, and the model's own answer does not depend on them.
        let drafting = w.get("nextn_predict_layers")?.unwrap_or(0usize);
        let depth = w.size_where("block_count", "between 1 and 1024", |n| n > drafting && n <= MAX_LAYERS)? - drafting;
        let mut layer = |index| {
            w.layer = Some(index);
            (architecture.layer)(&mut w)
        };
        let layers = (0..depth).map(&mut layer).collect::<Result<_, _>>()?;
        if w.layout.attention_layers == 0 {
            return Err(w.wrong("block_count", depth, "large enough to include an attention layer"));
        }
        let own_expert_layers = w.manifest.experts.len();
        w.layer = Some(depth);
        let mtp = with_mtp.then(|| Mtp::new(&mut w, architecture)).transpose()?;
        w.layer = None;

        let tied = w.find("output").is_none() && w.find("token_embd").is_some();
        let output = w.matrix(if tied { "token_embd" } else { "output" }, vocab_size, w.hidden)?;
        let (head, rope) = (((architecture.head)(&mut w)?, output), Rope::new(&mut w)?);
        if let Some(name) = w.leftover(depth) {
            return Err(Error::unknown_tensor(name));
        }
        Ok(Self {
            vocab_size,
            context_length: (w.require::<u32>("context_length")? as usize).max(rope.scaled_context.unwrap_or(1)),
            hidden: w.hidden,
            embedding,
            tied_output: tied.then_some(output),
            logit_scale: w.get("logit_scale")?.unwrap_or(1.0),
            embedding_scale: w.get("embedding_scale")?.unwrap_or(1.0),
            rope,
            layers,
            head,
            mtp,
            own_expert_layers,
            layout: w.layout,
            manifest: w.manifest,
        })
    }

    /// At least as many floats as a pass holds in buffers at one time for each token, logits aside.
    pub(crate) fn activation_floats(&self) -> usize {
        self.manifest.scratch_floats + (self.head.0.stream_count() + 3) * self.hidden + 2 * self.rope.width()
    }

    /// The width of the hidden states that the MTP layer takes, if there is one.
    pub(crate) fn mtp_width(&self) -> Option<usize> {
        self.mtp.as_ref().map(|mtp| mtp.head.stream_count() * self.hidden)
    }

    /// Runs the batch that the device has begun. `proceed` is asked after each layer.
    pub(crate) fn forward<B: Backend>(
        &self,
        backend: &B,
        weights: &Weights<B::Device>,
        Inputs { histories, sights, hidden, wants_logits, hidden_rows }: Inputs,
        proceed: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> ControlFlow<(), Results<B>> {
        let (device, rope, scale) = (backend.device(), &self.rope, self.embedding_scale);
        let angles = |block: usize| {
            device.input(rope.width(), &|row, angles| {
                rope.angles((histories[row].len() - 1) / block * block, &sights[row], angles)
            })
        };
        let block_angles = (self.layout.index_dim > 0).then(|| angles(INDEX_BLOCK));
        let pass = &Pass { backend, device, weights, histories, angles: angles(1), block_angles };

        let embedding = pass.table(self.embedding);
        let mut x = device.input(self.hidden, &|row, values| {
            if !sights[row].embed(values) {
                embedding.decode(histories[row][histories[row].len() - 1] as usize, values);
            }
            values.iter_mut().for_each(|value| *value *= scale);
        });
        let head = if let Some((mtp, hidden)) = self.mtp.as_ref().zip(hidden) {
            let width = hidden.len() / histories.len();
            x = mtp.forward(
                pass,
                &x,
                &device.input(width, &|row, values| values.copy_from_slice(&hidden[row * width..][..width])),
            );
            &mtp.head
        } else {
            if let streams @ 2.. = self.head.0.stream_count() {
                x = device.repeat(&x, streams);
            }
            for layer in &self.layers {
                layer.forward(pass, &mut x);
                proceed()?;
            }
            &self.head.0
        };
        ControlFlow::Continue(Results {
            logits: wants_logits.then(|| pass.linear(self.head.1, &head.read(pass, &device.outputs(&x)).0)),
            hidden: (hidden_rows > 0).then(|| head.hidden_state(pass, device.tail(&x, hidden_rows))),
        })
    }
}

//! A model wired from its header, and its forward pass.

use std::ops::ControlFlow;

use strata_kernels::{Device, INDEX_BLOCK, Layout};

use super::{Architecture, Layer, Mixer};
use crate::backend::{Backend, Buffer};
use crate::layers::{Manifest, MatrixId, Pass, Residual, Rope, TableId, Weights, Wiring};
use crate::protocol::engine::Token;
use crate::store::{Error, Header};

const MAX_LAYERS: usize = 1 << 10;

/// A model that Strata can run, checked against its tensors but not loaded.
pub struct Spec {
    pub vocab_size: usize,
    pub context_length: usize,
    pub(crate) hidden: usize,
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
}

impl Spec {
    pub fn read(header: &Header) -> Result<Self, Error> {
        let spec = Self::wire(header)?;
        match spec.manifest.missing.first() {
            Some((name, _)) => Err(Error::MissingTensor(name.clone())),
            None => Ok(spec),
        }
    }

    /// The names and shapes of the tensors that the header's settings ask for and that it lacks.
    pub fn missing_tensors(header: &Header) -> Result<Vec<(String, Vec<usize>)>, Error> {
        Ok(Self::wire(header)?.manifest.missing)
    }

    fn wire(header: &Header) -> Result<Self, Error> {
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
        w.layer = None;
        if w.layout.attention_layers == 0 {
            return Err(w.wrong("block_count", depth, "large enough to include an attention layer"));
        }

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
            layout: w.layout,
            manifest: w.manifest,
        })
    }

    /// At least as many floats as a pass holds in buffers at one time for each token, logits aside.
    pub(crate) fn activation_floats(&self) -> usize {
        self.manifest.scratch_floats + (self.head.0.stream_count() + 3) * self.hidden + 2 * self.rope.width()
    }

    /// Runs the batch that the device has begun, and returns its output rows' logits if `wants_logits`.
    /// `proceed` is asked after each layer.
    pub(crate) fn forward<B: Backend>(
        &self,
        backend: &B,
        weights: &Weights<B::Device>,
        histories: &[&[Token]],
        wants_logits: bool,
        proceed: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> ControlFlow<(), Option<Buffer<B>>> {
        let (device, rope, scale) = (backend.device(), &self.rope, self.embedding_scale);
        let angles = |block: usize| {
            device.input(rope.width(), &|row, angles| rope.angles((histories[row].len() - 1) / block * block, angles))
        };
        let block_angles = (self.layout.index_dim > 0).then(|| angles(INDEX_BLOCK));
        let pass = &Pass { backend, device, weights, histories, angles: angles(1), block_angles };

        let embedding = pass.table(self.embedding);
        let mut x = device.input(self.hidden, &|row, values| {
            embedding.decode(histories[row][histories[row].len() - 1] as usize, values);
            values.iter_mut().for_each(|value| *value *= scale);
        });
        if let streams @ 2.. = self.head.0.stream_count() {
            x = device.repeat(&x, streams);
        }
        for Layer { ngrams, mixer, feed_forward } in &self.layers {
            if let Some(ngrams) = ngrams {
                ngrams.forward(pass, &mut x);
            }
            mixer.0.apply(pass, &mut x, |x| match &mixer.1 {
                Mixer::Attention(attention) => attention.forward(pass, x),
                Mixer::DeltaNet(deltanet) => deltanet.forward(pass, x),
            });
            feed_forward.0.apply(pass, &mut x, |x| feed_forward.1.forward(pass, x));
            proceed()?;
        }
        let logits = || pass.linear(self.head.1, &self.head.0.read(pass, &device.outputs(&x)).0);
        ControlFlow::Continue(wants_logits.then(logits))
    }
}

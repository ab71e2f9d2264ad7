//! A model built from its header, and the parts of its forward pass.

use std::ops::Range;

use strata_kernels::{BlockKind, CacheLayout, CacheSpec, Device, Function, KvType};

use super::mtp::Mtp;
use super::mtp_file::{mtp_layer, with_mtp_from};
use super::output::{Output, Pooling};
use super::unread::refuse_unread;
use super::{AnyLayer, Family, Layer, Scales, narrowed};
use crate::layers::{Builder, ForwardContext, Manifest, MatrixId, Residual, RopeSpec, TableId};
use crate::protocol::admin::Purpose;
use crate::protocol::engine::{EngineConfig, KvFormat, Speculation};
use crate::store::{Error, Header};

const MAX_LAYERS: usize = 1 << 10;

/// A model that Strata can run, checked against its tensors but not loaded.
pub struct Model {
    pub vocab_size: usize,
    pub context_length: usize,
    pub hidden: usize,
    pub(crate) manifest: Manifest,
    pub(crate) layout: CacheLayout,
    pub(crate) ropes: Vec<RopeSpec>,
    pub(crate) embedding: TableId,
    scales: Scales,
    pub(crate) layers: Vec<Box<dyn AnyLayer>>,
    /// Before each layer, after the last, and after the head.
    marks: Vec<Mark>,
    head: Option<Residual>,
    output: Output,
    mtp: Option<Mtp>,
}

/// How much had been built at some point.
#[derive(Clone, Copy)]
struct Mark {
    matrices: usize,
    vectors: usize,
    experts: usize,
    layout: CacheLayout,
}

impl Mark {
    fn of(Builder { manifest, layout, .. }: &Builder) -> Self {
        let Manifest { matrices, vectors, experts, .. } = manifest;
        Self { matrices: matrices.len(), vectors: vectors.len(), experts: experts.len(), layout: *layout }
    }
}

/// Some layers with their entries in the manifest. The last part also has the MTP layer and the head.
#[derive(Debug, Clone)]
pub(crate) struct Part {
    pub layers: Range<usize>,
    pub is_last: bool,
    pub matrices: Range<usize>,
    pub vectors: Range<usize>,
    pub experts: Range<usize>,
    /// How many of those a pass over the layers runs.
    pub run_experts: usize,
    pub layout: CacheLayout,
}

impl Model {
    /// Without an MTP layer, and with the default type for keys and values.
    pub fn read(header: &Header) -> Result<Self, Error> {
        Self::with_kv(header, KvFormat::F16)
    }

    pub fn is_recurrent(&self) -> bool {
        self.layout.bytes(BlockKind::State) > 0
    }

    pub fn purpose(&self) -> Purpose {
        match self.output {
            Output::Logits { .. } => Purpose::Generation,
            Output::States(_) => Purpose::Embedding,
            Output::Score { .. } => Purpose::Reranking,
        }
    }

    /// `None` for a model that generates.
    pub(crate) fn pooling(&self) -> Option<Pooling> {
        match self.output {
            Output::Logits { .. } => None,
            Output::States(pooling) => Some(pooling),
            Output::Score { .. } => Some(Pooling::First),
        }
    }

    pub(crate) fn is_encoder(&self) -> bool {
        self.head.is_none()
    }

    /// The output matrix, if it is the embedding table again.
    pub(crate) fn tied_output(&self) -> Option<MatrixId> {
        if let Output::Logits { matrix, is_tied: true } = self.output { Some(matrix) } else { None }
    }

    /// What each layer keeps of a sequence.
    pub fn caches(&self) -> &[CacheSpec] {
        &self.manifest.caches
    }

    pub fn with_kv(header: &Header, kv: KvFormat) -> Result<Self, Error> {
        Self::build(header, kv, false)?.whole()
    }

    /// With the MTP layer, if the engine is to draft with one.
    pub(crate) fn for_engine(header: &Header, config: &EngineConfig) -> Result<Self, Error> {
        let header = if config.exact_activations { header } else { &narrowed(header) };
        let wanted = config.wants_mtp();
        if wanted && let Some(file) = &config.mtp_file {
            return Self::build(&with_mtp_from(header, file)?, config.kv, true)?.whole();
        }
        let has_mtp = mtp_layer(header).is_some();
        // An MTP layer that Strata cannot run is left alone, unless it was asked for.
        let wanted = wanted && (Family::of(header)?.mtp_head.is_some() || config.speculation == Speculation::Mtp);
        if wanted && !has_mtp && config.speculation == Speculation::Mtp {
            let advice = "name a file that holds it with --mtp, or use --speculate auto";
            return Err(Error::Unsupported(format!("--speculate mtp: the model has no MTP layer; {advice}")));
        }
        Self::build(header, config.kv, wanted && has_mtp)?.whole()
    }

    /// The names and shapes of the tensors that the header's settings ask for and that it lacks.
    pub fn missing_tensors(header: &Header, with_mtp: bool) -> Result<Vec<(String, Vec<usize>)>, Error> {
        Ok(Self::build(header, KvFormat::F16, with_mtp)?.manifest.missing)
    }

    fn whole(self) -> Result<Self, Error> {
        match self.manifest.missing.first() {
            Some((name, _)) => Err(Error::MissingTensor(name.clone())),
            None => Ok(self),
        }
    }

    fn build(header: &Header, kv: KvFormat, with_mtp: bool) -> Result<Self, Error> {
        let family = Family::of(header)?;
        let kv_type = match kv {
            KvFormat::F32 => KvType::F32,
            KvFormat::F16 => KvType::F16,
            KvFormat::Int8 => KvType::Int8,
        };
        let mut builder = Builder::new(header, family.gguf_name, kv_type)?;
        let vocab_size = match builder.find("token_embd") {
            Some(table) => table.rows(),
            None => builder.size("vocab_size")?,
        };
        let embedding = builder.table("token_embd", vocab_size, builder.hidden)?;

        // MTP layers come last, and the model's own answer does not depend on them.
        let mtp_layers = builder.get("nextn_predict_layers")?.unwrap_or(0usize);
        let blocks = builder.size_where("block_count", "between 1 and 1024", |n| n > mtp_layers && n <= MAX_LAYERS)?;
        let depth = blocks - mtp_layers;
        let mut layers = Vec::new();
        let mut marks = vec![Mark::of(&builder)];
        for index in 0..depth {
            builder.layer = Some(index);
            layers.push((family.layer)(&mut builder)?);
            // Sequences are counted in pages, so there are some even if every layer keeps all it needs in the state.
            if index + 1 == depth && builder.layout.bytes(BlockKind::Page) == 0 {
                builder.layout.add(CacheSpec::IndexKeys { dim: 8 });
            }
            marks.push(Mark::of(&builder));
        }
        builder.layer = Some(depth);
        let mtp = if with_mtp { Some(Mtp::new(&mut builder, family)?) } else { None };
        builder.layer = None;

        let (output, head) = match family.head {
            Some(head) => (Output::of_decoder(&mut builder, vocab_size)?, Some(head(&mut builder)?)),
            None => (Output::of_encoder(&mut builder)?, None),
        };
        marks.push(Mark::of(&builder));
        if let Some(name) = builder.leftover(depth) {
            return Err(Error::unknown_tensor(name));
        }
        let scaled_context = builder.ropes.iter().filter_map(|rope| rope.scaled_context).max().unwrap_or(1);
        let context_length = scaled_context.max(builder.require::<u32>("context_length")? as usize);
        let scales = (family.scales)(&builder)?;
        refuse_unread(&builder, context_length)?;
        Ok(Self {
            vocab_size,
            context_length,
            hidden: builder.hidden,
            embedding,
            scales,
            layers,
            marks,
            head,
            output,
            mtp,
            layout: builder.layout,
            ropes: builder.ropes,
            manifest: builder.manifest,
        })
    }

    pub(crate) fn part(&self, layers: Range<usize>) -> Part {
        let is_last = layers.end == self.layers.len();
        let start = self.marks[layers.start];
        let end = self.marks[layers.end + usize::from(is_last)];
        Part {
            is_last,
            matrices: start.matrices..end.matrices,
            vectors: start.vectors..end.vectors,
            experts: start.experts..end.experts,
            run_experts: self.marks[layers.end].experts - start.experts,
            layout: end.layout.since(start.layout),
            layers,
        }
    }

    pub(crate) fn all(&self) -> Part {
        self.part(0..self.layers.len())
    }

    /// At least as many floats as a pass holds in buffers at one time for each token, logits aside.
    pub(crate) fn activation_floats(&self) -> usize {
        let widest_rope = self.ropes.iter().map(|rope| rope.dim).max().unwrap_or(0);
        let angles = self.ropes.len().max(2) * widest_rope;
        self.manifest.scratch_floats + (self.stream_count() + 3) * self.hidden + angles
    }

    /// The width of the hidden states that the MTP layer takes, if there is one.
    pub(crate) fn mtp_width(&self) -> Option<usize> {
        self.mtp.as_ref().map(|mtp| mtp.head.stream_count() * self.hidden)
    }

    /// The first layer's input.
    pub(crate) fn embed<D: Device>(&self, cx: &ForwardContext<D>) -> D::Buffer {
        let x = self.embeddings(cx);
        match self.stream_count() {
            1 => x,
            streams => cx.device.repeat(&x, streams),
        }
    }

    /// Runs the MTP layer in the place of all others, given the hidden state before each row's token.
    pub(crate) fn run_mtp<D: Device>(&self, cx: &ForwardContext<D>, hidden: &D::Buffer) -> D::Buffer
    where
        dyn AnyLayer: Layer<D>,
    {
        self.mtp().forward(cx, &self.embeddings(cx), hidden)
    }

    /// What the MTP layer takes of the last layer's output, or of its own.
    pub(crate) fn hidden_state<D: Device>(&self, cx: &ForwardContext<D>, of_mtp: bool, x: D::Buffer) -> D::Buffer {
        self.head(of_mtp).expect("a model with an MTP layer has a head").hidden_state(cx, x)
    }

    /// For the rows that the batch wants them of. A model that embeds gives their states instead.
    pub(crate) fn logits<D: Device>(&self, cx: &ForwardContext<D>, of_mtp: bool, x: &D::Buffer) -> D::Buffer {
        let mut states = cx.device.outputs(x);
        if let Some(head) = self.head(of_mtp) {
            states = head.read(cx, &states).0;
        }
        let mut logits = self.output.forward(cx, states);
        if self.purpose() != Purpose::Generation {
            return logits;
        }
        if self.scales.logit_divisor != 1.0 {
            cx.device.apply(&mut logits, Function::Scale(self.scales.logit_divisor.recip()));
        }
        if let Some(cap) = self.scales.logit_cap {
            cx.device.apply(&mut logits, Function::SoftCap(cap));
        }
        logits
    }

    fn head(&self, of_mtp: bool) -> Option<&Residual> {
        if of_mtp { Some(&self.mtp().head) } else { self.head.as_ref() }
    }

    fn stream_count(&self) -> usize {
        self.head.as_ref().map_or(1, Residual::stream_count)
    }

    fn mtp(&self) -> &Mtp {
        self.mtp.as_ref().expect("only a model with an MTP layer is asked to draft")
    }

    fn embeddings<D: Device>(&self, cx: &ForwardContext<D>) -> D::Buffer {
        let table = cx.table(self.embedding);
        let tokens = cx.tokens;
        let scale = self.scales.embedding;
        cx.device.input(self.hidden, &|row, values| {
            if !tokens.images[row].embed(values) {
                let history = tokens.histories[row];
                table.decode(history[history.len() - 1] as usize, values);
            }
            for value in values {
                *value *= scale;
            }
        })
    }
}

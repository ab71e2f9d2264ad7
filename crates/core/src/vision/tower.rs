//! The vision transformer of SmolVLM (SigLIP) and of Qwen, with the projection to the text model's embeddings.

use std::ops::ControlFlow;

use image::RgbImage;
use strata_kernels::check::{self, Attention, Operation};
use strata_kernels::{CacheId, CacheLayout, CacheSpec, Device, Format, Gelu, KvType, Rope, Softmax};

use super::patches::Patches;
use super::processor::Kind;
use super::{Processor, locate};
use crate::layers::{Builder, LayerNorm, Linear, Manifest, MatrixId, VectorId, Weights};
use crate::protocol::engine::VisionConfig;
use crate::store::{Error, Tensor};

/// Qwen's is fixed. Its mmproj files state the text model's instead.
const QWEN_EPSILON: f32 = 1e-6;

/// An encoder, checked against its tensors but not loaded.
pub struct Tower {
    pub processor: Processor,
    pub manifest: Manifest,
    pub layout: CacheLayout,
    /// A square of embeddings, which is stretched over a view's patches.
    pub positions: Tensor,
    /// At least as many floats as a pass holds for each patch.
    pub patch_floats: usize,
    /// One layer's keys and values, which every block uses in turn.
    cache: CacheId,
    hidden: usize,
    head_dim: usize,
    /// Heads are padded to a size that pages take.
    padded_dim: usize,
    /// A matrix for each frame that a patch spans. A still image is every frame.
    frames: Vec<MatrixId>,
    patch_bias: VectorId,
    blocks: Vec<Block>,
    norm: LayerNorm,
    projector: Projector,
}

struct Block {
    attention_norm: LayerNorm,
    ffn_norm: LayerNorm,
    qkv: [Linear; 3],
    output: Linear,
    up: Linear,
    down: Linear,
}

enum Projector {
    Matrix(MatrixId),
    Mlp { up: Linear, down: Linear },
}

impl Tower {
    /// `text_hidden` is the width of the text model's embeddings.
    pub fn read(config: &VisionConfig, text_hidden: usize, kv_type: KvType) -> Result<Self, Error> {
        let header = locate::open(&config.encoder)?;
        let processor = Processor::read(&header, config.image_tokens)?;
        let builder = &mut Builder::new(&header, "clip.vision", kv_type)?;
        let is_qwen = matches!(processor.kind, Kind::Qwen { .. });
        let hidden = builder.hidden;
        let patch = processor.patch;
        let merged = hidden * processor.merge.pow(2);
        let belongs = format!("{text_hidden} to belong to this model");
        builder.size_where("projection_dim", &belongs, |dim| dim == text_hidden)?;
        let divides = |heads| hidden % (4 * heads) == 0;
        let heads = builder.size_where("attention.head_count", "a divisor of a quarter of the width", divides)?;
        let head_dim = hidden / heads;
        let padded_dim = head_dim.next_multiple_of(32);

        let mut frames = Vec::new();
        for stem in &["patch_embd", "patch_embd.1"][..1 + usize::from(is_qwen)] {
            let mut frame = builder.tensor(stem, &[hidden, 3, patch, patch])?;
            frame.shape = vec![hidden, 3 * patch * patch];
            frames.push(builder.add_matrix(frame));
        }
        let side = builder.size_where("image_size", "at least a patch", |size| size >= patch)? / patch;
        let positions = builder.tensor("position_embd", &[side * side, hidden])?;
        let patch_bias = builder.vector("patch_embd.bias", &[hidden])?;
        let epsilon = if is_qwen { QWEN_EPSILON } else { builder.require("attention.layer_norm_epsilon")? };
        let mut blocks = Vec::new();
        for layer in 0..builder.size_where("block_count", "between 1 and 1024", |count| count <= 1024)? {
            builder.layer = Some(layer);
            blocks.push(Block::new(builder, epsilon)?);
        }
        builder.layer = None;
        let norm = LayerNorm::new(builder, "post_ln", epsilon)?;
        let projector = if is_qwen {
            let up = Linear::new(builder, "mm.0", merged, merged)?;
            Projector::Mlp { up, down: Linear::new(builder, "mm.2", text_hidden, merged)? }
        } else {
            Projector::Matrix(builder.matrix("mm.model.fc", text_hidden, merged)?)
        };
        if let Some((name, _)) = builder.manifest.missing.first() {
            return Err(Error::MissingTensor(format!("{name} in its vision encoder")));
        }
        if let Some(name) = builder.leftover(blocks.len()) {
            return Err(Error::unknown_tensor(name));
        }
        let attention = Attention {
            kv_heads: heads,
            head_dim: padded_dim,
            group: 1,
            context: check::Context { split: true, ..Default::default() },
        };
        builder.uses(Operation::Image { heads, head_dim });
        builder.uses(Operation::Attention(attention));
        builder.scratch((4 * heads * padded_dim).max(3 * patch * patch).max(text_hidden));
        Ok(Self {
            cache: builder.cache(CacheSpec::Kv { heads, dim: padded_dim }),
            layout: builder.layout,
            patch_floats: builder.manifest.scratch_floats + 3 * hidden + head_dim,
            manifest: std::mem::take(&mut builder.manifest),
            processor,
            positions,
            hidden,
            head_dim,
            padded_dim,
            frames,
            patch_bias,
            blocks,
            norm,
            projector,
        })
    }

    /// Turns the matrices into Q8_0, but for those that read pixels.
    pub fn quantize(&mut self) {
        for matrix in &mut self.manifest.matrices[self.frames.len()..] {
            if matrix.format.is_float() && matrix.cols().is_multiple_of(Format::Q8_0.block().0) {
                *matrix = matrix.encoded(Format::Q8_0);
            }
        }
    }

    pub fn max_patches(&self) -> usize {
        self.processor.max_view_tokens() * self.processor.merge.pow(2)
    }

    pub fn patch_count(&self, view: &RgbImage) -> usize {
        Patches::new(&self.processor, view).count()
    }

    /// An embedding for each token of the view, whose batch the device has begun. `positions` holds the values of
    /// [`Tower::positions`], and `should_continue` is asked after each block.
    pub fn forward<D: Device>(
        &self,
        device: &D,
        weights: &Weights<D>,
        positions: &[f32],
        view: &RgbImage,
        should_continue: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> ControlFlow<(), D::Buffer> {
        let cx = Context { tower: self, device, weights };
        let patches = Patches::new(&self.processor, view);
        let mut x = device.input(self.hidden, &|row, values| patches.position(row, positions, values));
        let pixels = device.input(3 * self.processor.patch.pow(2), &|row, values| patches.pixels(row, values));
        for &frame in &self.frames {
            device.add(&mut x, &cx.product(frame, &pixels), 1.0);
        }
        device.bias(&mut x, &weights.vectors[self.patch_bias.0], None);
        drop(pixels);

        let mut angles = None;
        if let Kind::Qwen { .. } = self.processor.kind {
            angles = Some(device.input(self.head_dim, &|row, values| patches.angles(row, values)));
        }
        for block in &self.blocks {
            let heads = cx.attention(block, cx.layer_norm(block.attention_norm, &x), angles.as_ref());
            let heads = cx.resize_heads(heads, self.padded_dim, self.head_dim);
            device.add(&mut x, &cx.linear(block.output, &heads, None), 1.0);
            let inner = cx.linear(block.up, &cx.layer_norm(block.ffn_norm, &x), Some(Gelu::Tanh));
            device.add(&mut x, &cx.linear(block.down, &inner, None), 1.0);
            should_continue()?;
        }
        let tokens = device.reshape(cx.layer_norm(self.norm, &x), self.processor.merge.pow(2) * self.hidden);
        ControlFlow::Continue(match self.projector {
            Projector::Matrix(matrix) => cx.product(matrix, &tokens),
            Projector::Mlp { up, down } => cx.linear(down, &cx.linear(up, &tokens, Some(Gelu::Erf)), None),
        })
    }
}

struct Context<'a, D: Device> {
    tower: &'a Tower,
    device: &'a D,
    weights: &'a Weights<D>,
}

impl<D: Device> Context<'_, D> {
    fn product(&self, matrix: MatrixId, x: &D::Buffer) -> D::Buffer {
        self.device.linear(&self.weights.matrices[matrix.0], x)
    }

    fn linear(&self, linear: Linear, x: &D::Buffer, gelu: Option<Gelu>) -> D::Buffer {
        linear.forward(self.device, self.weights, x, gelu)
    }

    fn layer_norm(&self, norm: LayerNorm, x: &D::Buffer) -> D::Buffer {
        norm.forward(self.device, self.weights, x)
    }

    fn resize_heads(&self, x: D::Buffer, from: usize, to: usize) -> D::Buffer {
        if from == to { x } else { self.device.resize_heads(&x, from, to) }
    }

    /// The heads stay padded.
    fn attention(&self, block: &Block, x: D::Buffer, angles: Option<&D::Buffer>) -> D::Buffer {
        let head_dim = self.tower.head_dim;
        let project = |linear: Linear, angles: Option<&D::Buffer>| {
            let mut heads = self.linear(linear, &x, None);
            if let Some(angles) = angles {
                self.device.rope(&mut heads, angles, Rope { head_dim, offset: 0, interleaved: false });
            }
            self.resize_heads(heads, head_dim, self.tower.padded_dim)
        };
        let [query, key, value] = block.qkv;
        let q = project(query, angles);
        let k = project(key, angles);
        let v = project(value, None);
        self.device.attend(self.tower.cache, [&q, &k, &v], Softmax::scaled((head_dim as f32).sqrt().recip()))
    }
}

impl Block {
    fn new(builder: &mut Builder, epsilon: f32) -> Result<Self, Error> {
        let hidden = builder.hidden;
        let qkv = if builder.find("attn_qkv").is_some() {
            let weights = builder.tensor("attn_qkv", &[3 * hidden, hidden])?;
            let bias = builder.tensor("attn_qkv.bias", &[3 * hidden, 1])?;
            [0..hidden, hidden..2 * hidden, 2 * hidden..3 * hidden].map(|rows| Linear {
                weights: builder.add_matrix(weights.select([rows.clone()])),
                bias: builder.add_vector(bias.select([rows])),
            })
        } else {
            let mut part = |stem| Linear::new(builder, stem, hidden, hidden);
            [part("attn_q")?, part("attn_k")?, part("attn_v")?]
        };
        // Early mmproj files have the two names the wrong way round.
        let is_swapped = builder.find("ffn_up").is_some_and(|up| up.cols() != hidden);
        let [up, down] = if is_swapped { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] };
        let inner = builder.find(up).map_or(hidden, Tensor::rows);
        builder.scratch(inner);
        Ok(Self {
            attention_norm: LayerNorm::new(builder, "ln1", epsilon)?,
            ffn_norm: LayerNorm::new(builder, "ln2", epsilon)?,
            qkv,
            output: Linear::new(builder, "attn_out", hidden, hidden)?,
            up: Linear::new(builder, up, inner, hidden)?,
            down: Linear::new(builder, down, hidden, inner)?,
        })
    }
}

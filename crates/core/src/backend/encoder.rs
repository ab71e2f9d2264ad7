//! A loaded vision encoder. It has a device of its own, on the model's threads or card, because its pages differ.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use image::RgbImage;
use strata_kernels::cpu::Cpu;
use strata_kernels::gpu::{Card, Gpu, VramBudget, padded};
use strata_kernels::{Batch, BlockId, BlockKind, Device, DeviceError, PAGE_TOKENS};

use super::load::Loader;
use super::{LoadError, SequenceInput};
use crate::layers::{ImageInput, Weights};
use crate::protocol::engine::Image;
use crate::vision::{self, Processor, Tower};

/// Embeddings are kept for an image that comes again after another beginning.
const KEPT_BYTES: usize = 128 << 20;
/// A large photograph while it is decoded and resized.
const PIXEL_BYTES: usize = 256 << 20;
const STAGING_BYTES: usize = 8 << 20;

/// `None` if the work was broken off.
type Embeddings = Result<Option<Arc<[f32]>>, DeviceError>;

pub struct Encoder {
    processor: Processor,
    tower: Box<dyn EncodeView>,
    /// The latest image, until its last view is encoded.
    decoded: RefCell<Option<DecodedImage>>,
    /// The least recently used first.
    kept: RefCell<VecDeque<KeptView>>,
}

struct DecodedImage {
    digest: [u8; 32],
    views: Vec<RgbImage>,
}

struct KeptView {
    digest: [u8; 32],
    view: usize,
    embeddings: Arc<[f32]>,
}

/// The RAM that an encoder needs.
pub fn host_bytes(tower: &Tower, on_gpu: bool) -> usize {
    let pages = page_count(tower) * tower.layout.bytes(BlockKind::Page);
    KEPT_BYTES + PIXEL_BYTES + if on_gpu { 0 } else { tower.manifest.dense_bytes() + buffer_bytes(tower) + pages }
}

pub fn vram_bytes(tower: &Tower) -> usize {
    vram_budget(tower).fixed_bytes() + Gpu::slab_bytes(page_count(tower), tower.layout.bytes(BlockKind::Page))
}

fn vram_budget(tower: &Tower) -> VramBudget {
    let patches = tower.max_patches();
    VramBudget {
        weights: tower.manifest.dense_bytes() + tower.manifest.dense_tensors() * padded(4),
        workspace: buffer_bytes(tower) + Gpu::own_workspace_bytes(patches, 1, patches, 0),
        graphs: 0,
        staging: STAGING_BYTES,
    }
}

fn page_count(tower: &Tower) -> usize {
    tower.max_patches().div_ceil(PAGE_TOKENS)
}

/// With a half more, for the gaps between buffers.
fn buffer_bytes(tower: &Tower) -> usize {
    6 * tower.max_patches() * tower.patch_floats
}

impl Encoder {
    pub fn on_cpu(tower: Tower, cpu: &Cpu, loader: &mut Loader) -> Result<Self, LoadError> {
        let device = cpu.sibling(tower.layout, usize::MAX);
        Self::new(tower, device, loader)
    }

    /// Takes all the VRAM that the largest view needs, so that no image can fail for want of it.
    pub fn on_gpu(tower: Tower, card: &Arc<Card>, cpu: &Cpu, loader: &mut Loader) -> Result<Self, LoadError> {
        let device = Gpu::new(card, cpu.sibling(tower.layout, 0), vram_budget(&tower))
            .map_err(|error| DeviceError(format!("{error}, for the vision encoder")))?;
        Self::new(tower, device, loader)
    }

    fn new<D: Device + 'static>(tower: Tower, device: D, loader: &mut Loader) -> Result<Self, LoadError> {
        let pages: Option<_> = (0..page_count(&tower)).map(|_| device.allocate(BlockKind::Page)).collect();
        let processor = tower.processor.clone();
        let loaded = LoadedTower {
            pages: pages.ok_or_else(|| DeviceError("no memory for the vision encoder; lower --image-tokens".into()))?,
            weights: loader.encoder(&tower, &device)?,
            positions: tower.positions.floats(0..tower.positions.rows())?,
            tower,
            device,
        };
        Ok(Self { processor, tower: Box::new(loaded), decoded: RefCell::default(), kept: RefCell::default() })
    }

    /// Encodes the views that the sequence's new tokens belong to, and gives each of its rows its embedding.
    pub fn encode_images(
        &self,
        sequence: &SequenceInput,
        rows: &mut [ImageInput],
        should_continue: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, DeviceError> {
        for image in sequence.images {
            for (view, tokens) in image.views().enumerate() {
                let new = tokens.start.max(sequence.computed)..tokens.end.min(sequence.tokens.len());
                if new.is_empty() {
                    continue;
                }
                let Some(embeddings) = self.embeddings(image, view, should_continue)? else {
                    return Ok(ControlFlow::Break(()));
                };
                for position in new {
                    rows[position - sequence.computed].embedding = Some((embeddings.clone(), position - tokens.start));
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn embeddings(
        &self,
        image: &Image,
        view: usize,
        should_continue: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Embeddings {
        let mut kept = self.kept.borrow_mut();
        let place = kept.iter().position(|known| known.digest == image.digest && known.view == view);
        let embeddings = match place.and_then(|place| kept.remove(place)) {
            Some(known) => Some(known.embeddings),
            None => self.encode(image, view, should_continue)?,
        };
        if let Some(embeddings) = embeddings.clone() {
            kept.push_back(KeptView { digest: image.digest, view, embeddings });
        }
        while kept.iter().map(|known| size_of_val(&*known.embeddings)).sum::<usize>() > KEPT_BYTES {
            kept.pop_front();
        }
        Ok(embeddings)
    }

    fn encode(&self, image: &Image, view: usize, should_continue: &mut dyn FnMut() -> ControlFlow<()>) -> Embeddings {
        let decoded = match self.decoded.take() {
            Some(decoded) if decoded.digest == image.digest => decoded,
            _ => {
                let pixels =
                    vision::decode(&image.file).map_err(|error| DeviceError(format!("a job's file {error}")))?;
                DecodedImage { digest: image.digest, views: self.processor.views(&pixels) }
            }
        };
        let embeddings = self.tower.encode(&decoded.views[view], should_continue)?;
        if view + 1 < decoded.views.len() {
            self.decoded.replace(Some(decoded));
        }
        Ok(embeddings)
    }
}

/// A tower on any device.
trait EncodeView {
    fn encode(&self, view: &RgbImage, should_continue: &mut dyn FnMut() -> ControlFlow<()>) -> Embeddings;
}

struct LoadedTower<D: Device> {
    tower: Tower,
    weights: Weights<D>,
    device: D,
    positions: Vec<f32>,
    pages: Vec<BlockId>,
}

impl<D: Device> EncodeView for LoadedTower<D> {
    fn encode(&self, view: &RgbImage, should_continue: &mut dyn FnMut() -> ControlFlow<()>) -> Embeddings {
        self.device.begin(&Batch::image(self.tower.patch_count(view), &self.pages));
        let output = self.tower.forward(&self.device, &self.weights, &self.positions, view, should_continue);
        let ControlFlow::Continue(output) = output else { return self.device.read(&mut []).map(|()| None) };
        let mut values = Vec::new();
        self.device.read(&mut [(&output, &mut values)])?;
        Ok(Some(values.into()))
    }
}

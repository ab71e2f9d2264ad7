//! How each kind of encoder cuts an image into views, and writes it into a prompt. The rules are those of its
//! processor in transformers.

use image::{RgbImage, imageops};
use strata_kernels::KvType;

use super::resample::Filter;
use crate::layers::Builder;
use crate::store::{Error, Header};

/// Qwen's published processors have these bounds, which an mmproj file need not state.
const QWEN_PIXELS: [usize; 2] = [256 * 256, 4096 * 4096];
/// SmolVLM's vocabulary names this many rows and columns of tiles.
const MAX_TILES: usize = 6;

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    /// Square tiles of the image scaled to `longest_edge`, then all of it squeezed into one more.
    Idefics3 { tile: usize, longest_edge: usize, splits: bool },
    /// One view, near the image's own size.
    Qwen { min_pixels: usize, max_pixels: usize },
}

#[derive(Debug, Clone)]
pub struct Processor {
    pub(crate) kind: Kind,
    /// A patch is this many pixels square, and a token `merge` patches square.
    pub(crate) patch: usize,
    pub(crate) merge: usize,
    pub(crate) mean: [f32; 3],
    pub(crate) deviation: [f32; 3],
}

/// The views of one image.
#[derive(Debug, Clone, Copy)]
pub struct Views {
    /// The columns and rows of tiles that come before the view of the whole.
    tiles: [usize; 2],
    /// Each view's columns and rows of tokens.
    pub grid: [usize; 2],
}

impl Views {
    pub fn count(&self) -> usize {
        self.tiles[0] * self.tiles[1] + 1
    }

    pub fn view_tokens(&self) -> usize {
        self.grid[0] * self.grid[1]
    }
}

impl Processor {
    /// An image that would take more than `max_tokens` is scaled down.
    pub(crate) fn read(header: &Header, max_tokens: usize) -> Result<Self, Error> {
        let builder = Builder::new(header, "clip.vision", KvType::F32)?;
        let small = |key, max| builder.size_where(key, &format!("from 1 to {max}"), |size| size <= max);
        let patch = small("patch_size", 64)?;
        let projector =
            builder.get("projector_type")?.map_or_else(|| header.metadata.require("clip.projector_type"), Ok)?;
        let (kind, merge) = match projector {
            "idefics3" => {
                let merge = small("projector.scale_factor", 8)?;
                let tile = small("image_size", 2048)?;
                if tile < patch || !(tile / patch).is_multiple_of(merge) {
                    return Err(builder.invalid("image_size", tile, "a whole number of tokens"));
                }
                let fits = |side: &usize| (side * side + 1) * (tile / patch / merge).pow(2) <= max_tokens;
                let max_edge = tile * (2..=MAX_TILES).rfind(fits).unwrap_or(1);
                let longest_edge = builder.size_or("preproc_image_size", 4 * tile)?.min(max_edge);
                let splits = builder.get("preproc_max_tiles")? != Some(1usize);
                (Kind::Idefics3 { tile, longest_edge, splits }, merge)
            }
            "qwen3vl_merger" => {
                let merge = small("spatial_merge_size", 8)?;
                let file_max_pixels = builder.get("image_max_pixels")?.unwrap_or(QWEN_PIXELS[1]);
                let token = (patch * merge).pow(2);
                let max_pixels = file_max_pixels.min(max_tokens * token).max(token);
                let min_pixels = builder.get("image_min_pixels")?.unwrap_or(QWEN_PIXELS[0]).clamp(1, max_pixels);
                (Kind::Qwen { min_pixels, max_pixels }, merge)
            }
            other => {
                let known = "Strata runs idefics3 and qwen3vl_merger";
                return Err(Error::Unsupported(format!("the vision encoder {other:?} is not supported; {known}")));
            }
        };
        let colours = |key| {
            <[f32; 3]>::try_from(builder.require::<Vec<f32>>(key)?)
                .map_err(|found| builder.invalid(key, found, "three numbers"))
        };
        Ok(Self { kind, patch, merge, mean: colours("image_mean")?, deviation: colours("image_std")? })
    }

    /// The most tokens in one view.
    pub(crate) fn max_view_tokens(&self) -> usize {
        match self.kind {
            Kind::Idefics3 { tile, .. } => (tile / self.patch / self.merge).pow(2),
            Kind::Qwen { max_pixels, .. } => max_pixels / (self.patch * self.merge).pow(2),
        }
    }

    pub(crate) fn layout(&self, size: [usize; 2]) -> Views {
        match self.kind {
            Kind::Idefics3 { tile, longest_edge, splits } => {
                let tiles = Some(tile_counts(scaled(size, longest_edge), tile)).filter(|&n| splits && n != [1, 1]);
                Views { tiles: tiles.unwrap_or_default(), grid: [tile / self.patch / self.merge; 2] }
            }
            Kind::Qwen { min_pixels, max_pixels } => {
                let size = size.map(|side| side as f64);
                let side = (self.patch * self.merge) as f64;
                let area = size[0] * size[1];
                let min = min_pixels as f64;
                let max = max_pixels as f64;
                let nearest = size.map(|length| (length / side).round_ties_even());
                let grid = match nearest[0] * nearest[1] * side * side {
                    pixels if pixels > max => size.map(|length| (length / (area / max).sqrt() / side).floor()),
                    pixels if pixels < min => size.map(|length| (length * (min / area).sqrt() / side).ceil()),
                    _ => nearest,
                };
                // Rounding up, or a strip that is thinner than a token, may still be over the bound.
                let mut grid = grid.map(|tokens| (tokens as usize).max(1));
                let max_tokens = self.max_view_tokens();
                let long = usize::from(grid[1] > grid[0]);
                grid[long] = grid[long].min(max_tokens / grid[1 - long]);
                Views { tiles: [0, 0], grid }
            }
        }
    }

    /// In the order in which the prompt has them.
    pub(crate) fn views(&self, image: &RgbImage) -> Vec<RgbImage> {
        let size = [image.width(), image.height()].map(|side| side as usize);
        let Views { tiles: [columns, rows], grid } = self.layout(size);
        let Kind::Idefics3 { tile, longest_edge, .. } = self.kind else {
            return vec![Filter::Bicubic.resize(image, grid.map(|tokens| tokens * self.patch * self.merge))];
        };
        let image = Filter::Lanczos.resize(image, scaled(size, longest_edge));
        let image = Filter::Lanczos.resize(&image, [columns, rows].map(|tiles| tiles.max(1) * tile));
        let crop = |number: usize| {
            let x = number % columns * tile;
            let y = number / columns * tile;
            imageops::crop_imm(&image, x as u32, y as u32, tile as u32, tile as u32).to_image()
        };
        (0..columns * rows).map(crop).chain([Filter::Lanczos.resize(&image, [tile; 2])]).collect()
    }

    /// The token whose embedding the encoder replaces.
    pub(crate) fn pad(&self) -> &'static str {
        match self.kind {
            Kind::Idefics3 { .. } => "<image>",
            Kind::Qwen { .. } => "<|image_pad|>",
        }
    }

    /// What a chat template writes for an image.
    pub(crate) fn placeholder(&self) -> &'static str {
        match self.kind {
            Kind::Idefics3 { .. } => self.pad(),
            Kind::Qwen { .. } => "<|vision_start|><|image_pad|><|vision_end|>",
        }
    }

    /// What replaces the placeholder.
    pub(crate) fn text(&self, layout: Views) -> String {
        const AROUND: &str = "<fake_token_around_image>";
        let view = self.pad().repeat(layout.view_tokens());
        let [columns, rows] = layout.tiles;
        if let Kind::Qwen { .. } = self.kind {
            return self.placeholder().replace(self.pad(), &view);
        }
        let tile = |row, column| format!("{AROUND}<row_{row}_col_{column}>{view}");
        let tiles = (1..=rows).map(|row| (1..=columns).map(|column| tile(row, column)).collect::<String>() + "\n");
        let gap = if rows > 0 { "\n" } else { "" };
        format!("{}{gap}{AROUND}<global-img>{view}{AROUND}", tiles.collect::<String>())
    }
}

/// The longer side at `edge`, and the other in proportion, rounded down as the reference's floats round it.
fn proportional([width, height]: [usize; 2], edge: usize) -> [usize; 2] {
    let ratio = width as f64 / height as f64;
    if width >= height { [edge, (edge as f64 / ratio) as usize] } else { [(edge as f64 * ratio) as usize, edge] }
}

fn scaled(size: [usize; 2], edge: usize) -> [usize; 2] {
    proportional(size, edge).map(|side| side.next_multiple_of(2).clamp(1, edge))
}

fn tile_counts(size: [usize; 2], tile: usize) -> [usize; 2] {
    proportional(size, size[0].max(size[1]).next_multiple_of(tile)).map(|side| side.div_ceil(tile).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_shape_gives_an_empty_view_or_one_over_the_bound() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let max_tokens = random.usize(1..2000);
            let size = [(); 2].map(|()| 2f64.powf(15.0 * random.f64()) as usize);
            let kind = Kind::Qwen { min_pixels: QWEN_PIXELS[0].min(max_tokens * 1024), max_pixels: max_tokens * 1024 };
            let qwen = Processor { kind, patch: 16, merge: 2, mean: [0.5; 3], deviation: [0.5; 3] };
            assert!((1..=max_tokens).contains(&qwen.layout(size).view_tokens()), "{size:?} in {max_tokens}");
            assert!(tile_counts(scaled(size, 2048), 512).iter().all(|tiles| (1..=4).contains(tiles)), "{size:?}");
        }
    }
}
